"""Two ranks that take their samples together, in any framework."""

import abc
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from benchmarks.figure import Figure
from benchmarks.settings import Settings

RANKS = 2


@dataclass(frozen=True)
class Lockstep(abc.ABC):
    rank: int

    @abc.abstractmethod
    def barrier(self) -> None: ...

    @abc.abstractmethod
    def largest(self, value: float) -> float:
        """Among the ranks."""

    def each_round(self, settings: Settings, least: int = 1) -> Iterator[int]:
        """As many as rank 0 has time for."""
        rounds = settings.each_round(least)
        while (index := self.largest(next(rounds, -1) if self.rank == 0 else -1)) >= 0:
            yield int(index)

    def seconds(self, work: Callable[[], object], calls: int = 1) -> float:
        """For each call, from a common start until the slower rank has finished."""
        self.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return self.largest(time.perf_counter() - start) / calls


def run(be_rank: Callable[[int], Iterator[Figure]]) -> Iterator[Figure]:
    """Gives the figures of rank 0, which is this process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        other = pool.submit(_be_rank_1, be_rank)
        yield from be_rank(0)
        other.result()


def _be_rank_1(be_rank: Callable[[int], Iterator[Figure]]) -> None:
    list(be_rank(1))
