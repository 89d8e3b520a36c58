"""Marks on the steps whose links are changing, so that the next job can tidy up after a kill.

Having no link is not enough to delete a step: a copy of the run may have left the links out.
"""

import contextlib
from pathlib import Path

_WORKSHOP = ".headrace"
_PREFIX = "relinking-"


def mark(step: Path) -> None:
    with contextlib.suppress(OSError):  # without it, a kill costs only space
        _mark_of(step).touch()


def unmark(step: Path) -> None:
    with contextlib.suppress(OSError):
        _mark_of(step).unlink()


def marked_in(run: Path) -> list[Path]:
    marks = (run / _WORKSHOP).glob(f"{_PREFIX}*")
    return [run / each.name.removeprefix(_PREFIX) for each in marks]


def _mark_of(step: Path) -> Path:
    return step.parent / _WORKSHOP / f"{_PREFIX}{step.name}"
