"""Keeps what earlier steps have shown, for context managers that are made anew in each step."""

import collections
import contextlib
import functools
import math
import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from headrace import _native
from headrace._base._errors import OutOfMemoryError
from headrace.torch._offload import _copies
from headrace.torch._offload._clock import Clock

_MOST_HISTORIES = 256
_MOST_PENDING = 4
_CLASSES_PER_DOUBLING = 4
# This is the longest copy that passes long ones, so the measurement need not wait behind them.
_SAMPLE_BYTES = 16 << 20


class Link:
    """One device's pinned buffers, and the rate of its link to the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rate = 0.0
        self._samples = 0
        self.buffers = _native.HostBufferCache(_copies.native_device(device))

    def rate(self) -> float:
        """Returns the best of a few measurements, since other copies can only slow one down."""
        if self._samples < 4 and (buffer := self._sample_buffer()):
            self._samples += 1
            source = torch.empty(_SAMPLE_BYTES, dtype=torch.uint8, device=self._device)
            rate = _native.measure_link_rate(_copies.first_bytes(buffer, _SAMPLE_BYTES), source)
            self._rate = max(self._rate, rate)
        return self._rate

    def _sample_buffer(self) -> _native.HostBuffer | None:
        """Returns a buffer even if idle ones of other sizes have filled the pinned budget."""
        with contextlib.suppress(OutOfMemoryError):
            device = _copies.native_device(self._device)
            return self.buffers.take(_SAMPLE_BYTES) or _native.HostBuffer(_SAMPLE_BYTES, device)
        return None


link_of = functools.cache(Link)


@dataclass(eq=False)
class Record:
    """What a pass leaves for its history. It refers to no tensor."""

    schedule: _native.ActivationSchedule
    clock: Clock | None
    offloaded_bytes: int = 0
    has_ended: bool = False  # This is about the forward pass.
    has_backward: bool = False
    has_pinned: bool = False  # Pinning new memory stalls a pass, but says nothing of the link.


@dataclass(eq=False)
class _History:
    planner: _native.ActivationPlanner
    pending: collections.deque[Record] = field(
        default_factory=lambda: collections.deque(maxlen=_MOST_PENDING)
    )

    def catch_up(self, link: Link) -> None:
        """Learns from the passes that have ended. It waits for the device only for a first plan."""
        for record in [each for each in self.pending if each.has_backward]:
            if (clock := record.clock) is None:
                self.planner.compare(record.schedule)
            elif clock.has_ended(wait=not self.planner.has_plan):
                stalled = 0.0 if record.has_pinned else clock.stalled()
                self.planner.learn(record.schedule, clock.intervals(), stalled, link.rate())
            else:
                return
            self.pending.remove(record)


_histories: collections.OrderedDict[Hashable, _History] = collections.OrderedDict()
_lock = functools.cache(threading.Lock)


def forget() -> None:
    _lock.cache_clear()
    _histories.clear()
    link_of.cache_clear()


os.register_at_fork(after_in_child=forget)


def begin_pass(
    site: Hashable,
    first_bytes: int,
    device: torch.device,
    stream: torch.cuda.Stream | None,
    fraction: float | None,
    window: int,
) -> Record:
    """Starts a pass at one place in the program, whose first large tensor has `first_bytes`.

    Batches of different sizes have their own histories. A new size starts with the plan of a near
    one, since bytes and times grow together.
    """
    with _lock():
        link = link_of(device)
        link.buffers.begin_pass()
        size = round(_CLASSES_PER_DOUBLING * math.log2(first_bytes))
        key = (site, device, fraction)
        own = _histories.pop((key, size), None) or _History(_native.ActivationPlanner(fraction))
        _histories[key, size] = own
        if len(_histories) > _MOST_HISTORIES:
            _histories.popitem(last=False)

        planner = own.planner
        for step in sorted(range(-_CLASSES_PER_DOUBLING, _CLASSES_PER_DOUBLING + 1), key=abs):
            if near := _histories.get((key, size + step)):
                near.catch_up(link)
                if near.planner.has_plan:
                    planner = near.planner
                    break
        record = Record(
            planner.schedule(window), Clock(stream) if own.planner.wants_next_pass() else None
        )
        own.pending.append(record)
        return record
