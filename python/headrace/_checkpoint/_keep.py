"""`Keep`, the retention policy of a checkpointer."""

from dataclasses import dataclass
from typing import Literal

from headrace import _native
from headrace._base._checks import is_text, one_of, whole_number
from headrace._base._errors import UsageError


@dataclass(frozen=True)
class Keep:
    """Says which checkpoints stay after a commit. A checkpoint stays if any rule selects it.

    The newest checkpoint whose parameters have no NaN also stays. Only the checkpoints of the
    job's own run are ever deleted.

    Attributes:
        last: This many of the most recent commits.
        every: Steps that are multiples of this.
        best: The checkpoint with the best value of this key of `metrics`.
        mode: Whether the best value is the lowest or the highest.
    """

    last: int = 1
    every: int | None = None
    best: str | None = None
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        object.__setattr__(self, "last", whole_number("last", self.last, least=1))
        if self.every is not None:
            object.__setattr__(self, "every", whole_number("every", self.every, least=1))
        if self.best is not None and not is_text(self.best):
            raise UsageError(f"best must be the name of a metric, not {self.best!r}")
        one_of("mode", self.mode, ("min", "max"))


def native_keep(keep: Keep | int) -> _native.Keep:
    if not isinstance(keep, Keep):
        keep = Keep(last=whole_number("keep", keep, least=1))
    return _native.Keep(keep.last, keep.every, keep.best, keep.mode == "max")
