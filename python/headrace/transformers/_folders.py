"""Finds the `checkpoint-N` folders of a run, whether our Trainer or the stock one wrote them."""

from pathlib import Path
from typing import Any, Self

from headrace import _native
from headrace._base._errors import warn_caller
from headrace._checkpoint._step_folder import is_checkpoint, reader_of
from headrace.transformers._object_store import location_of

FORMAT = _native.DirectoryFormat.hugging_face


def folder_of(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def is_finished(folder: Path) -> bool:
    steps = _native.list_steps(folder.parent, FORMAT)
    return any(each.folder == folder and not each.problem for each in steps)


def recover_set_aside(run: Path) -> None:
    """Brings back a checkpoint that an earlier release was replacing when it was killed."""
    for folder in run.glob("_headrace/replaced/checkpoint-*"):
        if not (run / folder.name).exists():
            folder.rename(run / folder.name)


def resumable_in(run: Path) -> list[Path]:
    """Returns the checkpoints that a resume tries, first choice last, and warns of skipped ones."""
    steps = [each for each in _native.list_steps(run, FORMAT) if not each.abandoned]
    # Those with a damaged manifest are tried last, so that one of them is raised if all else fails.
    resumable = [each for each in steps if not (each.is_stock and each.problem)]
    if not resumable or (newest := resumable[-1]).problem:
        return [each.folder for each in resumable]

    skipped = [problem for kind, _, _, problem in _native.unlisted(run) if kind == "incomplete"]
    for each in steps:
        if each.problem and not each.is_stock:
            skipped.append(each.problem)
        elif each.step > newest.step:
            skipped.append(
                f"{each.folder} is {'unfinished' if each.problem else 'of an earlier run'}"
            )
    if skipped:
        warn_caller("\n  ".join([f"took {newest.folder}, the newest, and skipped:", *skipped]))
    return [each.folder for each in resumable]


class SavedCheckpoint:
    """A checkpoint that headrace wrote, in a folder of any name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        source = _native.CheckpointSource(self.folder)
        self.ranks = source.summary.ranks
        self.entries = set(source.entry_names())

    @property
    def has_adapters(self) -> bool:
        return any(self.folder.rglob("adapter_config.json"))

    @staticmethod
    def is_ours(folder: str | None) -> bool:
        return folder is not None and is_checkpoint(location_of(str(folder)))

    @classmethod
    def found_in(cls, folder: str | None) -> Self | None:
        """Opens the checkpoint in `folder`. Returns None if the stock Trainer wrote it."""
        return cls(location_of(str(folder))) if folder is not None and cls.is_ours(folder) else None

    def restore(self, state: dict[str, Any], *, together: bool) -> None:
        with reader_of(self.folder, distributed=together) as reader:
            reader.restore(state, per_rank={"buffers": "first"})
