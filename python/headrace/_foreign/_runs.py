"""Finds other tools' checkpoints in a run's folder."""

from pathlib import Path

from headrace import _native
from headrace._base._errors import UsageError, warn_caller
from headrace._foreign._layouts import is_foreign, is_unfinished, step_in_name


def checkpoints_in(run: Path) -> list[Path]:
    """Returns those that can be opened, in the order of the steps in their names."""
    return list(filter(is_foreign, _candidates_in(run)))


def unfinished_in(run: Path) -> list[Path]:
    """Returns the DCP folders that have data, and no metadata."""
    return list(filter(is_unfinished, [run, *sorted(run.iterdir())]))


def choose_in(run: Path, step: int | None) -> Path | None:
    """Returns the checkpoint of `step`, or else of the highest step, going by their names."""
    found = [each for each in checkpoints_in(run) if step is None or step_in_name(each) == step]
    if not found:
        return None
    steps = list(map(step_in_name, found))
    if len(found) > 1 and (None in steps or steps[-1] == steps[-2]):
        names = ", ".join(each.name for each in found[-10:])
        raise UsageError(f"{run} has several checkpoints of other tools; open one of them: {names}")
    last = _candidates_in(run)[-1]
    if step is None and (step_in_name(last) or 0) > (steps[-1] or 0):
        warn_caller(f"took {found[-1]}, and skipped {last}, which is unfinished or of unknown form")
    return found[-1]


def _candidates_in(run: Path) -> list[Path]:
    paths = (path for kind, path, _, _ in _native.unlisted(run) if kind == "foreign")
    return sorted(paths, key=lambda path: (step_in_name(path) or 0, path.name))
