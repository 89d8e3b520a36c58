"""Replays a tape in the fastest way that has been found, without overwriting earlier results."""

import functools
import operator
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace._base._errors import Error
from headrace.torch import _compat as _shared
from headrace.torch import _memory
from headrace.torch._capture import _compat, _cuda_graph, _program, _tape
from headrace.torch._capture._cuda_graph import Streams
from headrace.torch._capture._program import TapeProgram
from headrace.torch._capture._stream_search import Measurement, best_streams
from headrace.torch._capture._tape import Tape, Values

# Several streams are kept only if they take less than this share of the time of one.
_HOST_GAIN = 0.9
_WAKING_SECONDS = 1e-4  # Threads that have slept between runs may take this much longer.
_TIMED_RUNS, _LEAST_TIMED_SECONDS = 3, 0.01
# Code that several layers share needs a graph for the parameters of each.
_MOST_GRAPHS = 128
_ALIGNMENT = 16  # Inductor's kernels assume this of their inputs.

Place = tuple[weakref.ref[torch.UntypedStorage], int]


def place_of(tensor: Tensor) -> Place:
    """Each slice of a storage, such as a batch of a data set, has a place of its own."""
    return weakref.ref(tensor.untyped_storage()), int(tensor.storage_offset())


def is_intercepted() -> bool:
    """Whether something else has to see each operator, so that a replay would be wrong."""
    return bool(
        _compat.dispatch_mode_count() or _compat.is_transforming() or _cuda_graph.is_capturing()
    )


def best_seconds(calls: Sequence[Callable[[], object]], restore: Callable[[], None]) -> list[float]:
    """Times the calls in turn, after one round to warm up. `restore` follows each."""
    times: list[list[float]] = [[] for _ in calls]
    until = time.perf_counter() + _LEAST_TIMED_SECONDS
    while len(times[0]) <= _TIMED_RUNS or time.perf_counter() < until:
        for call, seconds in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
            restore()
    return [min(seconds[1:]) for seconds in times]


class Race:
    """Times real calls that cannot be undone. They replay and run the plain function in turn."""

    def __init__(self) -> None:
        self._replays: list[float] = []
        self._plain: list[float] = []
        self._total = 0.0

    def run(self, replay: Callable[[], Any], plain: Callable[[], Any], start: float) -> Any:
        """A replay's time counts from `start`, when the checks before it began."""
        call, times = replay, self._replays
        if len(self._plain) < len(times):
            call, times, start = plain, self._plain, time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        self._total += times[-1]
        return result

    def is_over(self) -> bool:
        return len(self._plain) > _TIMED_RUNS and self._total >= _LEAST_TIMED_SECONDS

    def prefers_plain(self) -> bool:
        """Compares neighbouring calls, since a machine's speed may jump. The first warm up."""
        wins = list(map(operator.lt, self._replays[1:], self._plain[1:]))
        return 2 * sum(wins) <= len(wins)


def _on_copy(run: Callable[[Values], object], values: Values) -> None:
    run(values.copy())


class Replayer:
    """Runs a tape. `streams` is None until the first run has chosen a number."""

    def __init__(self, tape: Tape, streams: int | None) -> None:
        self.tape, self.streams = tape, streams
        self.failure: Exception | None = None  # This says why the tape could not be captured.
        self._lock = threading.Lock()
        self._in_order: TapeProgram | None = None

    def replay(self, values: Values) -> bool:
        """Adds the tape's outputs to `values`. If it returns False instead, it has run nothing."""
        with self._lock:
            return not self.tape.kernels or self._replay(values)

    def run(self, values: Values) -> None:
        if not self.replay(values):
            self.run_in_order(values)

    def run_in_order(self, values: Values) -> None:
        """Launches each kernel, so that it finds the tensors where they are now."""
        with self._lock:
            self._in_order = self._in_order or TapeProgram(self.tape, 1)
            self._in_order.run_in_order(values)

    def release(self) -> None:
        """Frees the memory that it keeps between runs."""

    def prefers_rival(self) -> bool:
        return False

    def _replay(self, values: Values) -> bool:
        raise NotImplementedError


class HostReplayer(Replayer):
    """Gives each run new memory. `rival` does the tape's work, and is left to do it if faster."""

    def __init__(self, tape: Tape, streams: int | None) -> None:
        super().__init__(tape, streams)
        self.rival: Callable[[Values], object] | None = None
        self._program = None if streams is None else TapeProgram(tape, streams)
        self._process = os.getpid()

    def _replay(self, values: Values) -> bool:
        if self._process != os.getpid():  # A forked child lacks the program's threads.
            return False
        if self.streams is None:
            self._choose(values)
        if self._program is not None:
            self._program.run(values)
        return self._program is not None

    def prefers_rival(self) -> bool:
        return self.streams is not None and self._program is None

    def _choose(self, values: Values) -> None:
        spread = TapeProgram(self.tape, _program.default_streams(self.tape))
        rival, self.rival = self.rival, None
        serial = None if rival else TapeProgram(self.tape, 1)
        self._program, self.streams = serial, 1
        if spread.streams == 1:
            return
        ways = [spread.run, rival or serial.run]  # type: ignore[union-attr]
        with self.tape.undone(values) as restore:
            calls = [functools.partial(_on_copy, each, values) for each in ways]
            several, one = best_seconds(calls, restore)
        if several < _HOST_GAIN * one - _WAKING_SECONDS:
            self._program, self.streams = spread, spread.streams


class DeviceReplayer(Replayer):
    """Replays graphs, which use fixed addresses.

    A graph reads an input where it is if that stays in place, and otherwise from a copy. It gives
    out the memory of an output itself until that is found in use at a later run, and then copies.
    """

    def __init__(self, tape: Tape, streams: int | None) -> None:
        super().__init__(tape, streams)
        self.copied: set[int] = set()  # The outputs to copy.
        self.overwritten: set[int] = set()  # The outputs to overwrite even while they are in use.
        self._seen: dict[int, Place] = {}
        self._graphs: list[_FixedGraph] = []
        self._captures = 0
        self._chosen = None if streams is None else Streams(streams)
        crossing = {i for i in tape.inputs + tape.outputs if tape.buffers[i].device != tape.device}
        # Attention keeps the seed of its dropout on the host, unless it is being captured.
        self.has_seed_on_host = any(k.draws and crossing & set(k.buffers) for k in tape.kernels)
        if self.has_seed_on_host:
            self._captures = _MOST_GRAPHS

    def expect(self, places: dict[int, Place]) -> None:
        """Takes the places that some inputs have had, and may have again."""
        self._seen = places

    def release(self) -> None:
        with self._lock:
            if self._graphs:
                self._captures -= len(self._graphs)
                self._graphs = []
                _cuda_graph.free_unused_memory()

    def _replay(self, values: Values) -> bool:
        with _cuda_graph.in_turn(self.tape.device):
            graph = next((each for each in self._graphs if each.takes(values)), None)
            if graph is not None and (in_use := graph.outputs_in_use() - self.overwritten):
                self.copied |= in_use
                # What is in use now is usually free at the next call.
                graph.refusals += 1
                if graph.refusals == 1:
                    return False
                self._graphs.remove(graph)
                graph = None
            graph = graph or self._capture(values)
            if graph is not None:
                graph.replay(values, self.copied)
            return graph is not None

    def _capture(self, values: Values) -> "_FixedGraph | None":
        self._graphs = [each for each in self._graphs if each.is_usable()]
        if self._captures >= _MOST_GRAPHS or self.failure:
            return None
        self._captures += 1
        tape, own = self.tape, values.copy()
        on_device = [index for index in tape.inputs if values[index].device == tape.device]
        in_place = [index for index in on_device if self._stays(index, values[index])]
        staged = sorted(set(on_device) - set(in_place))
        try:
            with torch.no_grad():
                for index in staged:
                    own[index] = _tape.stand_in(values[index])
                with tape.undone(own) as restore:
                    graph = self._fastest(own, restore)
        except (Error, RuntimeError) as error:
            self.failure = error.with_traceback(None)
            return None
        self._graphs.append(_FixedGraph(tape, graph, own, in_place, staged))
        return self._graphs[-1]

    def _stays(self, index: int, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        if index in self._seen and self._seen[index] != place_of(tensor):
            del self._seen[index]
        is_fixed = isinstance(tensor, torch.nn.Parameter) or storage in _memory.GRAPH_STORAGES
        return (is_fixed or index in self._seen) and tensor.data_ptr() % _ALIGNMENT == 0

    def _measure(self, given: Values, restore: Callable[[], None], streams: Streams) -> Measurement:
        graph = _cuda_graph.CudaGraph(self.tape, given.copy(), streams, restore)
        used = Streams(graph.streams, streams.shrunk)
        return Measurement(used, graph.seconds(restore), graph.pool_bytes, graph.shrinkable())

    def _fastest(self, values: Values, restore: Callable[[], None]) -> Any:
        """Captures the graph, and adds its outputs to `values`. It never holds two at once."""
        tape = self.tape
        if self._chosen is None:
            most = _program.plan_of(tape, _program.default_streams(tape)).streams
            measure = functools.partial(self._measure, values, restore)
            given_bytes = sum(tape.buffers[index].size for index in tape.given)
            self._chosen = best_streams(measure, most, given_bytes)
            self.streams = self._chosen.most
        return _cuda_graph.CudaGraph(tape, values, self._chosen, restore)


class _FixedGraph:
    """A graph, with the memory of its inputs and outputs. It does not keep other memory alive."""

    def __init__(
        self, tape: Tape, graph: Any, values: Values, in_place: list[int], staged: list[int]
    ) -> None:
        self.refusals = 0  # This counts the runs in a row that found an output in use.
        self._graph, self._in_place, self._staged = graph, in_place, staged
        self._addresses = [values[index].data_ptr() for index in in_place]
        self._read = [weakref.ref(values[index].untyped_storage()) for index in in_place]
        self._stages = [_tape.without_repeats(values[index]) for index in staged]
        self._written = [(i, values[i]) for i in staged if i in tape.written]
        self._outputs = [(i, values[i], _is_dense(values[i])) for i in tape.outputs]
        self._storages = [values[index].untyped_storage() for index in tape.outputs]
        _memory.GRAPH_STORAGES.update(self._storages)
        self._ids = list(map(_shared.storage_id, self._storages))
        # The caller's list of values still holds the tensors, but no further ones.
        self._idle_counts = self._counts()

    def takes(self, values: Values) -> bool:
        tensors = map(values.__getitem__, self._in_place)
        is_whole = not self._graph.workspaces.are_freed
        return is_whole and list(map(Tensor.data_ptr, tensors)) == self._addresses

    def is_usable(self) -> bool:
        is_whole = not self._graph.workspaces.are_freed
        return is_whole and all(storage() is not None for storage in self._read)

    def outputs_in_use(self) -> set[int]:
        counts = self._counts()
        if counts == self._idle_counts:
            return set()
        rows = zip(self._outputs, counts, self._idle_counts, strict=True)
        return {output[0] for output, now, idle in rows if now > idle}

    def _counts(self) -> list[int]:
        """Counts each output's tensors, and the holders of its storage object, such as tasks."""
        tensors = map(_shared.storage_use_count, self._ids)
        return list(map(operator.add, tensors, map(sys.getrefcount, self._storages)))

    def replay(self, values: Values, copied: Iterable[int]) -> None:
        self.refusals = 0
        if self._staged:
            sources = [_tape.without_repeats(values[index].detach()) for index in self._staged]
            _copy_each(self._stages, sources)
        self._graph.replay()
        for index, stage in self._written:
            _tape.without_repeats(values[index].data).copy_(_tape.without_repeats(stage))
        for index, output, is_dense in self._outputs:
            if index not in copied:
                values[index] = output.detach()
            else:
                values[index] = output.clone() if is_dense else _tape.copy_of_buffer(output)


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    else:
        _compat.copy_each(targets, sources)


def _is_dense(tensor: Tensor) -> bool:
    """Whether a clone of the tensor has its layout, and all of its storage."""
    same_strides = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    return same_strides and is_whole and not (tensor.is_conj() or tensor.is_neg())


def replayer_of(tape: Tape, streams: int | None) -> Replayer:
    return (HostReplayer if tape.device.type == "cpu" else DeviceReplayer)(tape, streams)
