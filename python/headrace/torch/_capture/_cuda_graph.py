"""Captures a tape as a CUDA graph, and times it. Nothing else in this package needs a GPU."""

import contextlib
import statistics
import threading
from collections.abc import Callable, Iterator

import torch

from headrace.torch import _compat as _shared
from headrace.torch import _memory
from headrace.torch._capture._program import TapeProgram
from headrace.torch._capture._tape import Tape, Values
from headrace.torch._graph import _recorder

_TIMED_REPLAYS = 9

# Graphs share their streams' library workspaces, so they must not overlap. These are the lock for
# captures and launches, and the stream of the last launch on each device.
_launching = threading.RLock()
_last_streams: dict[int, torch.cuda.Stream] = {}


class CudaGraph:
    """Implements `Recorder` in program.h. The graph uses the addresses that `values` have now."""

    def __init__(
        self, tape: Tape, values: Values, streams: int, restore: Callable[[], None]
    ) -> None:
        """Adds the graph's own outputs to `values`. `restore` undoes the writes of the warm-up."""
        self._tape, self._values, self._restore = tape, values, restore
        self._device = _memory.device_name(tape.device)
        self._graph = torch.cuda.CUDAGraph()
        self._program = TapeProgram(tape, streams)
        self.streams = self._program.streams
        self.pool_bytes = 0
        with _launching, torch.cuda.device(tape.device):
            torch.cuda.synchronize()
            try:
                self._program.native.record([_memory.current_stream(self._device)], self)
            finally:
                del self._program, self._values, self._restore

    def rehearse(self, run: Callable[[], None]) -> None:
        """Runs the tape once, so that libraries set up each stream."""
        with self._program.bound(self._values.copy()):
            run()
        self._restore()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def record(self, stream: int, issue: Callable[[], None]) -> None:
        generators = [each for each in self._tape.generators if each.device.type == "cuda"]
        before = torch.cuda.memory_reserved()
        with torch.cuda.stream(_memory.stream_at(self._device, stream)):
            with self._program.bound(self._values):
                _recorder.capture_into(self._graph, generators, issue)
            # This waits for the set-up of the generators.
            torch.cuda.current_stream().synchronize()
        self.pool_bytes = torch.cuda.memory_reserved() - before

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


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
