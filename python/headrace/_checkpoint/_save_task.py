"""The task that a save returns, and the figures that it reports."""

from dataclasses import dataclass
from pathlib import Path

from headrace import _native
from headrace._runtime._task import Task


@dataclass(frozen=True)
class SaveStats:
    """What one finished save cost.

    Attributes:
        step: The step that was saved.
        bytes: The size of its tensor files and attached files, from all ranks.
        blocked_seconds: How long this rank's host waited, in `save` and before the next optimizer
            step. That includes a wait for the previous save.
        seconds: The time from the call to `save` until the commit.
        reused_bytes: How much of `bytes` an incremental save took from earlier steps.
    """

    step: int
    bytes: int
    blocked_seconds: float
    seconds: float
    reused_bytes: int = 0

    @property
    def written_bytes(self) -> int:
        """The rest of `bytes`, which the save wrote."""
        return self.bytes - self.reused_bytes


class SaveTask(Task[Path]):
    """A save's task. It ends at the commit, and its result is the step's folder."""

    __slots__ = ("_stats", "_step")

    def __init__(
        self, native: _native.Task, step: int, folder: Path, stats: _native.SaveStats
    ) -> None:
        super().__init__(native, lambda: folder)
        self._step = step
        self._stats = stats

    def stats(self) -> SaveStats:
        """Blocks until the commit, and returns the save's size and times, or raises its failure."""
        self.wait()
        size, blocked, seconds, reused = self._stats.figures()
        # A small save can commit before the call has returned.
        return SaveStats(self._step, size, blocked, max(seconds, blocked), reused)
