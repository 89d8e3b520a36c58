"""Captures a tape as a CUDA graph, and times it. Nothing else in this package needs a GPU."""

import contextlib
import functools
import statistics
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from headrace.torch import _compat as _shared
from headrace.torch import _memory
from headrace.torch._capture._program import TapeProgram
from headrace.torch._capture._tape import Tape, Values
from headrace.torch._graph import _recorder
from headrace.torch._graph._workspaces import Workspaces

_TIMED_REPLAYS = 9
# PyTorch's allocator reserves a segment for a stream's first block of over 1 MiB. That has the
# usual size, unless the block has at least the least size. Smaller blocks share a small segment.
_USUAL_SEGMENT, _LEAST_SEGMENT, _SMALL_SEGMENT = 20 << 20, 10 << 20, 2 << 20
LEAST_BYTES_PER_STREAM = _LEAST_SEGMENT + _SMALL_SEGMENT

# Graphs share their streams' library workspaces, so they must not overlap. These are the lock for
# captures and launches, and the stream of the last launch on each device.
_launching = threading.RLock()
_last_streams: dict[int, torch.cuda.Stream] = {}


class Streams(NamedTuple):
    most: int
    # The streams with these handles start with a segment of the least size.
    shrunk: frozenset[int] = frozenset()


class CudaGraph:
    """Implements `Recorder` in program.h. The graph uses the addresses that `values` have now."""

    def __init__(
        self, tape: Tape, values: Values, streams: Streams, restore: Callable[[], None]
    ) -> None:
        """Adds the graph's own outputs to `values`. `restore` undoes the writes of the warm-up."""
        self._tape, self._values, self._restore = tape, values, restore
        self._shrunk = streams.shrunk
        self._device = _memory.device_name(tape.device)
        self._graph = torch.cuda.CUDAGraph()
        # The program has to keep its streams, since a graph frees one's workspace when it ends.
        self._program = TapeProgram(tape, streams.most)
        self.streams = self._program.streams
        self.pool_bytes = 0
        with _launching, torch.cuda.device(tape.device):
            torch.cuda.synchronize()
            free_unused_memory()
            try:
                self._program.native.record([_memory.current_stream(self._device)], self)
            finally:
                del self._values, self._restore
        self.workspaces = Workspaces(self._program.handles)

    def rehearse(self, run: Callable[[], None]) -> None:
        """Runs the tape once, so that libraries set up each stream."""
        with self._program.bound(self._values.copy()):
            run()
        self._restore()
        torch.cuda.synchronize()
        free_unused_memory()

    def record(self, stream: int, issue: Callable[[], None]) -> None:
        generators = [each for each in self._tape.generators if each.device.type == "cuda"]
        reserve = functools.partial(torch.empty, _LEAST_SEGMENT, dtype=torch.uint8, device="cuda")
        self._program.set_ups.update(dict.fromkeys(self._shrunk, reserve))
        before = torch.cuda.memory_reserved()
        with torch.cuda.stream(_memory.stream_at(self._device, stream)):
            with self._program.bound(self._values):
                _recorder.capture_into(self._graph, generators, issue)
            # This waits for the set-up of the generators.
            torch.cuda.current_stream().synchronize()
        self.pool_bytes = torch.cuda.memory_reserved() - before

    def shrinkable(self) -> frozenset[int]:
        """Returns the streams that have one large segment, of at most the usual size."""
        sizes: dict[int, list[int]] = {}
        for each in _memory.segments():
            if each["segment_pool_id"] == self._graph.pool() and each["segment_type"] == "large":
                sizes.setdefault(each["stream"], []).append(each["total_size"])
        single = {stream: found[0] for stream, found in sizes.items() if len(found) == 1}
        return frozenset(stream for stream, size in single.items() if size <= _USUAL_SEGMENT)

    def replay(self) -> None:
        self._graph.replay()

    def seconds(self, restore: Callable[[], None]) -> float:
        """Returns the median time of a replay. `restore` undoes its writes."""
        pairs = []
        with _launching, torch.cuda.device(self._tape.device):
            for _ in range(_TIMED_REPLAYS):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                self._graph.replay()
                end.record()
                restore()
                pairs.append((start, end))
            torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in pairs)) / 1000


@contextlib.contextmanager
def in_turn(device: torch.device) -> Iterator[None]:
    """Orders the work that the block queues after the last such block on the device."""
    with _launching:
        stream = _memory.stream_at(str(device), _shared.current_stream_handle(device.index))
        last = _last_streams.setdefault(device.index, stream)
        if last is not stream:
            stream.wait_stream(last)
            _last_streams[device.index] = stream
        yield


def free_unused_memory() -> None:
    """A graph's pool and eager's cache cannot use each other's memory."""
    torch.cuda.empty_cache()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
