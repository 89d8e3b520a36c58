"""Finds and describes the checkpoints of other tools, and notes those that cannot be read."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace._base._errors import Error
from headrace._checkpoint._step_folder import is_checkpoint
from headrace._foreign import _layouts, _runs
from headrace.cli._command_result import message_of, state_after

if TYPE_CHECKING:
    from headrace._foreign._reading import Imported


def foreign_in(path: Path, runs: Iterable[Path], step: int | None) -> list[Path]:
    """Returns other tools' checkpoints at `path`, directly in it, and in the `runs` below it."""
    if is_checkpoint(path):
        return []
    folders = sorted({path, *runs}) if path.is_dir() else []
    found = [each for folder in folders for each in _runs.checkpoints_in(folder)]
    if _layouts.is_foreign(path):
        found = [path, *(each for each in found if each.is_dir() and _layouts.step_in_name(each))]
    found += [each for folder in folders for each in _runs.unfinished_in(folder)]
    return [each for each in found if step is None or _layouts.step_in_name(each) == step]


def imported_at(path: Path) -> "Imported | None":
    """Opens the checkpoint that a search has chosen, if another tool wrote it."""
    return read_foreign(path) if not is_checkpoint(path) and _layouts.is_foreign(path) else None


def read_foreign(path: Path) -> "Imported":
    from headrace._foreign import _reading  # Importing the parsers is slow.

    return _reading.read(path)


def foreign_report(path: Path) -> dict[str, Any]:
    """Describes a checkpoint for `ls`, with the members that one of ours has."""
    place: dict[str, Any] = {"path": str(path), "links": []}
    try:
        native, step, _ = read_foreign(path)
    except Error as error:
        return place | {"state": state_after(error), "problem": message_of(error)}
    # A folder in an object store has no time of its own.
    time = path.stat().st_mtime or max((each.stat().st_mtime for each in path.glob("*")), default=0)
    saved = datetime.fromtimestamp(time).astimezone()
    return place | {
        "state": "foreign",
        "step": step,
        **dict.fromkeys(("ranks", "version", "nan")),
        "metrics": {},
        "abandoned": False,
        "pinned": False,
        "bytes": sum(size for _, size, _ in native.source.files()),
        "saved": saved.isoformat(timespec="seconds"),
    }


def notes_on_stock(runs: Iterable[Path]) -> list[str]:
    """Returns a warning for each run that has stock checkpoints of a form that is unknown."""
    return [
        f"{run} has stock checkpoints, which this command cannot read: {', '.join(names)}"
        for run in runs
        if (names := sorted(_stock_names(run), key=lambda name: (len(name), name)))
    ]


def is_stock(path: Path) -> bool:
    try:
        if _layouts.is_foreign(path):
            return False
        if path.suffix == ".ckpt":
            return path.is_file()
        return not is_checkpoint(path) and (path / "trainer_state.json").is_file()
    except OSError:  # the search reports what it cannot open
        return False


def _stock_names(run: Path) -> list[str]:
    return [
        each.name for each in (*run.glob("checkpoint-*"), *run.glob("*.ckpt")) if is_stock(each)
    ]
