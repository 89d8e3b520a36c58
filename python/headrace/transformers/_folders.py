"""The `checkpoint-N` folders of a run, whichever Trainer wrote them."""

import json
import re
from pathlib import Path
from typing import Any, Self

from transformers.trainer import TRAINER_STATE_NAME

from headrace import _native
from headrace._errors import warn_caller
from headrace._history import Commits, order_of, summaries_of
from headrace._renamed import is_checkpoint, reader_of

_NAME = re.compile(r"checkpoint-[0-9]+")


def folder_of(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def folders_in(run: Path) -> list[Path]:
    """Lowest step first."""
    found = (each for each in run.glob("checkpoint-*") if _NAME.fullmatch(each.name))
    return sorted(filter(Path.is_dir, found), key=lambda each: (step_of(each), each))


def is_finished(folder: Path) -> bool:
    """The stock Trainer writes in place, and its state last."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def commits_in(run: Path) -> Commits:
    """Our checkpoints whose manifest is whole, and the stock Trainer's that are finished."""
    folders = folders_in(run)
    summaries = summaries_of(filter(is_checkpoint, folders))
    newest = max(summaries.values(), key=order_of, default=None)
    for folder in folders:
        if folder not in summaries and not is_checkpoint(folder) and is_finished(folder):
            summaries[folder] = _stock_summary(folder, newest)
    return Commits(run, summaries)


def _stock_summary(folder: Path, newest: _native.Summary | None) -> _native.Summary:
    """Places a stock checkpoint, which records no history, beside the newest of ours."""
    step = step_of(folder)
    written = (folder / TRAINER_STATE_NAME).stat().st_mtime_ns // 1000
    if newest and step > newest.step and 1 < newest.sequence < written:
        return _native.Summary(step, newest.sequence + 1, newest.sequence + 1)  # a later run
    return _native.Summary(step, 1, 0)  # as those of ours that record no history: by step


def resumable_in(run: Path) -> list[Path]:
    """The checkpoints that a resume tries, the first choice last. Warns of higher steps."""
    commits = commits_in(run)
    order = {k: order_of(v) for k, v in commits.summaries.items() if k not in commits.abandoned}
    # One with a damaged manifest is tried, and so reported, in the place that its step suggests.
    for folder in folders_in(run):
        if folder not in commits.summaries and is_checkpoint(folder):
            step = step_of(folder)
            order[folder] = max((s for s, at in order.values() if at < step), default=0), step
    if not order:
        return []
    resumable = sorted(order, key=order.__getitem__)

    higher = (
        each
        for each in sorted(run.glob("checkpoint-*"))
        if _NAME.fullmatch(each.name) and step_of(each) > step_of(resumable[-1])
    )
    skipped = [
        f"{each.name} is {'of an earlier run' if each in order else 'unfinished or missing'}"
        for each in higher
        if each not in commits.abandoned
    ]
    if skipped:
        warn_caller(f"resuming from {resumable[-1]}, the newest checkpoint: {', '.join(skipped)}")
    return resumable


def history_of(folder: Path) -> list[tuple[int, int, int]]:
    """What a checkpoint that continues this one records. It may be the stock Trainer's."""
    if is_checkpoint(folder):
        return _native.summary_of(folder).history
    summary = commits_in(folder.parent).summaries.get(folder)
    return summary.history if summary else []


class Saved:
    """One of our checkpoints, under any name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        inspection = _native.Inspection(self.folder)
        self.ranks = inspection.summary.ranks
        self.entries = {name for name, _, _ in inspection.entries()}

    @classmethod
    def found_in(cls, folder: str | None) -> Self | None:
        """None for a checkpoint of the stock Trainer's."""
        return cls(Path(folder)) if folder is not None and is_checkpoint(Path(folder)) else None

    def restore(self, state: dict[str, Any], *, together: bool) -> None:
        with reader_of(self.folder, distributed=together) as (reader, step):
            reader.restore(state, step)
