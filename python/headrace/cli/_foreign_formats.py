"""Recognizes the checkpoints of stock trainers, which the command reports but cannot read."""

from collections.abc import Iterable
from pathlib import Path

from headrace._checkpoint._step_folder import is_checkpoint


def notes_on_stock(runs: Iterable[Path]) -> list[str]:
    """Returns a warning for each run that has stock checkpoints, since one may be the newest."""
    return [
        f"{run} has stock checkpoints, which this command cannot read: {', '.join(names)}"
        for run in runs
        if (names := sorted(_stock_names(run), key=lambda name: (len(name), name)))
    ]


def is_stock(path: Path) -> bool:
    try:
        if path.suffix == ".ckpt":
            return path.is_file()
        return not is_checkpoint(path) and (path / "trainer_state.json").is_file()
    except OSError:  # the search reports what it cannot open
        return False


def _stock_names(run: Path) -> list[str]:
    return [
        each.name for each in (*run.glob("checkpoint-*"), *run.glob("*.ckpt")) if is_stock(each)
    ]
