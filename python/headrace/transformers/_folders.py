"""The `checkpoint-N` folders of a run, whichever Trainer wrote them."""

import json
import re
from pathlib import Path
from typing import Any, Self

from transformers.trainer import TRAINER_STATE_NAME

from headrace import _native
from headrace._renamed import is_checkpoint, reader_of


def folder_of(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def folders_in(run: Path) -> list[Path]:
    """Lowest step first."""
    found = (
        (int(match[1]), folder)
        for folder in run.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-([0-9]+)", folder.name)) and folder.is_dir()
    )
    return [folder for _, folder in sorted(found)]


def is_finished(folder: Path) -> bool:
    """The stock Trainer writes in place, and its state last."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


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
