"""Checks and times cases, and gives each one's ratio as a figure."""

import gc
import re
import statistics
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.lockstep import Lockstep
from benchmarks.settings import Settings
from benchmarks.timing import interleaved
from benchmarks.wide.case import Calls, Case, Costs, Inputs

# With no target of its own, a case may take this many times its peer's time, or this much longer.
USUAL_TARGET, NEGLIGIBLE_SECONDS = 1.5, 3e-6
SAMPLE_SECONDS = 0.01
LEAST_ROUNDS = 3


@dataclass(frozen=True)
class Alone(Lockstep):
    rank: int = 0

    def barrier(self) -> None:
        pass

    def largest(self, value: float) -> float:
        return value


def race(
    cases: Iterable[Case], settings: Settings, ranks: Lockstep | None = None
) -> Iterator[Figure]:
    """Runs the cases that the settings select. One that fails does not stop the others."""
    ranks = ranks or Alone()
    chosen = [case for case in cases if re.search(settings.only, case.name, re.IGNORECASE)]
    failed = []
    for index, case in enumerate(chosen):
        try:
            figure = _measure(case, settings, 1 / (len(chosen) - index), ranks)
        except Exception:
            traceback.print_exc()
            failed.append(case.name)
        else:
            yield figure
    if failed:
        raise RuntimeError(f"these cases failed: {'; '.join(failed)}")


def _measure(case: Case, settings: Settings, share: float, ranks: Lockstep) -> Figure:
    with ExitStack() as stack:
        rivals = case.prepare(Inputs(settings, case.name, stack, ranks))
        if isinstance(rivals, Calls):
            rivals = _checked(rivals, ranks, 0 if settings.tiny else SAMPLE_SECONDS)
        rounds = ranks.each_round(settings.part(share), 1 if settings.tiny else LEAST_ROUNDS)
        ours, peer = interleaved({"ours": rivals.ours, "peer": rivals.peer}, rounds).values()

    our_cost, peer_cost = statistics.median(ours), statistics.median(peer)
    target = case.target or USUAL_TARGET
    if case.target is None and rivals.unit == "s" and peer_cost > 0:
        target = max(target, 1 + NEGLIGIBLE_SECONDS / peer_cost)
    note = f"{_amount(our_cost, rivals.unit)} / {_amount(peer_cost, rivals.unit)} ({case.peer})"
    return Figure(case.name, Estimate.paired_ratio(ours, peer), "x", ("<=", target), note)


def _checked(calls: Calls, ranks: Lockstep, sample_seconds: float) -> Costs:
    digests, samplers = [], []
    for call in (calls.ours, calls.peer):
        calls.reset()
        returned: list[Any] = []
        seconds = ranks.seconds(partial(_append_result, returned, call))
        digests.append(digest(calls.outcome(returned.pop())))
        samplers.append(_sampler(call, seconds, ranks, sample_seconds))
    if ranks.largest(digests[0] != digests[1]):
        raise AssertionError("headrace and its peer gave different results")
    return Costs(samplers[0], samplers[1])


def _append_result(results: list[Any], call: Callable[[], Any]) -> None:
    results.append(call())


def _sampler(
    call: Callable[[], Any], first_seconds: float, ranks: Lockstep, sample_seconds: float
) -> Callable[[], float]:
    """Short calls are timed in a loop, after one that warms the caches and wakes the threads."""
    seconds = first_seconds

    def sample() -> float:
        nonlocal seconds
        if seconds < sample_seconds:
            seconds = min(seconds, ranks.seconds(call))
        elif seconds > 20 * SAMPLE_SECONDS:
            gc.collect()  # so that neither side pays for the other's garbage
        seconds = ranks.seconds(call, max(1, round(sample_seconds / seconds)))
        return seconds

    return sample


def digest(value: Any) -> Any:
    """A copy of a tree in which each tensor, of any framework, is its dtype, shape and checksum."""
    if isinstance(value, int | float | str | bytes | None):
        return value
    if isinstance(value, Mapping):
        return {key: digest(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [digest(each) for each in value]
    array = value if isinstance(value, np.ndarray | np.generic) else value.detach().cpu().numpy()
    return array.dtype, array.shape, zlib.crc32(np.ascontiguousarray(array).data)


def _amount(value: float, unit: str) -> str:
    if unit == "s" and abs(value) < 1:
        value, unit = (1e3 * value, "ms") if abs(value) >= 1e-3 else (1e6 * value, "us")
    return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"
