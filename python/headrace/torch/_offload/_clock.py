"""Times a pass on the device's own clock, without waiting for the device."""

import itertools
import time
from typing import Any, Self

import torch

# A shorter gap around the work at an event is the device's own cost of the events. In a longer one
# it has waited for a copy, or for the host to launch one.
_LEAST_STALL = 30e-6


class _HostEvent:
    """Stands in for a CUDA event where the caller's thread does the computing."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: Self) -> float:
        return 1e3 * (later.time - self.time)


class Clock:
    """Records when the stream reaches each event of a pass, and when it goes on after it."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._events: list[tuple[Any, Any]] = []

    def arrive(self) -> None:
        now = self._now()
        self._events.append((now, now))

    def leave(self) -> None:
        """Call this if the stream may have waited since `arrive`."""
        self._events[-1] = self._events[-1][0], self._now()

    def has_ended(self, wait: bool) -> bool:
        last = self._events[-1][1]
        if wait:
            last.synchronize()
        return bool(last.query())

    def intervals(self) -> list[float]:
        pairs = itertools.pairwise(self._events)
        return [left.elapsed_time(arrived) / 1e3 for (_, left), (arrived, _) in pairs]

    def stalled(self) -> float:
        gaps = (a.elapsed_time(b) / 1e3 for a, b in self._events if a is not b)
        return float(sum(gap for gap in gaps if gap > _LEAST_STALL))

    def _now(self) -> Any:
        if self._stream is None:
            return _HostEvent()
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event
