"""What the command line decides for one row."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    directory: Path  # empty, on the disk under test, and removed afterwards
    rounds: int
    deadline: float  # by time.monotonic, which all processes share
    gpu: str  # "cpu" rehearses the GPU rows
    tiny: bool
    seed: int  # of the shapes and values in the wide rows
    only: str  # a regular expression that selects their cases

    def part(self, share: float) -> Self:
        """The same settings, with a share of the time that is left."""
        now = time.monotonic()
        return replace(self, deadline=now + (self.deadline - now) * share)

    def each_round(self, least: int = 1) -> Iterator[int]:
        """Counts rounds while another would end in time, or there have been fewer than `least`."""
        start = time.monotonic()
        allowed = self.deadline - start
        for index in range(self.rounds):
            if index >= least and (time.monotonic() - start) * (index + 1) / index > allowed:
                return
            yield index

    def size(self, full: int) -> int:
        """A size or count, cut down for a rehearsal."""
        return max(1, full // 64) if self.tiny else full


def rotated(items: Sequence[T], by: int) -> list[T]:
    """The order for one round, so that nobody always goes first or follows the same rival."""
    by %= len(items)
    return [*items[by:], *items[:by]]
