"""The order and history of checkpoints whose folders may have any name. The rules are in C++."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from headrace import _native
from headrace._errors import DamageError


class Resume(NamedTuple):
    """What a trainer's next checkpoint in a directory continues."""

    history: list[tuple[int, int, int]]  # empty for a new run
    newest: int  # the sequence of the newest commit that the job knows of in that directory


def summaries_of(folders: Iterable[Path]) -> dict[Path, _native.Summary]:
    """Reads each folder's manifest, and leaves out those where it is damaged or missing."""
    summaries = {}
    for folder in folders:
        try:
            summaries[folder] = _native.summary_of(folder)
        except DamageError:
            continue
    return summaries


class Commits:
    """The checkpoints of one directory."""

    def __init__(self, directory: Path, summaries: Mapping[Path, _native.Summary]) -> None:
        self._directory = directory
        # Oldest commit first.
        self.summaries = dict(sorted(summaries.items(), key=lambda each: order_of(each[1])))
        self._listed = list(self.summaries.values())
        flags = _native.abandoned(directory, self._listed)
        self.abandoned = {each for each, flag in zip(self.summaries, flags, strict=True) if flag}

    @property
    def newest(self) -> int:
        """The sequence of the newest commit, or 0 if there is none."""
        return self._listed[-1].sequence if self._listed else 0

    def last_good(self) -> Path | None:
        """The newest checkpoint in the newest one's history whose parameters have no NaN."""
        index = _native.last_good(self._directory, self._listed)
        return None if index is None else list(self.summaries)[index]

    def record_rollback(self, private_folder: Path) -> None:
        """Makes it last, if the newest commit has begun a rollback."""
        _native.record_rollback(private_folder, self._listed)


def order_of(summary: _native.Summary) -> tuple[int, int]:
    return summary.sequence, summary.step
