"""Hands a tape to the planner, and launches its kernels as the operations of a program."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from headrace import _native
from headrace._program import _modes
from headrace._program._program import Operation
from headrace.torch import _memory
from headrace.torch._capture._tape import Tape, Values

# Every capture on a device uses the same streams, since cuBLAS keeps a workspace for each.
_streams: dict[str, list[_native.Stream]] = {}


def default_streams(tape: Tape) -> int:
    return _native.default_streams(_native.Device(_memory.device_name(tape.device)))


def plan_of(tape: Tape, streams: int) -> _native.KernelPlan:
    on_host = tape.device.type == "cpu"
    kernels = [
        # On a device one thread launches every kernel in order, so draws need no other order.
        (k.name, k.reads, k.writes, [index for _, index in k.makes], k.draws and on_host)
        for k in tape.kernels
    ]
    given, kept = set(tape.given), set(tape.outputs)
    buffers = [(each.size, each.index in given, each.index in kept) for each in tape.buffers]
    device = _native.Device(_memory.device_name(tape.device))
    return _native.KernelPlan(device, kernels, buffers, streams)


class TapeProgram:
    """A tape on at most `streams` streams. It serves one run at a time."""

    def __init__(self, tape: Tape, streams: int) -> None:
        self._tape, self._values = tape, Values()
        self._device = device = _memory.device_name(tape.device)
        plan = plan_of(tape, streams)
        self.streams = plan.streams
        self._launchers = [
            kernel.launcher(tape.buffers, self._values, frees, allocates)
            for kernel, frees, allocates in zip(
                tape.kernels, plan.frees, plan.allocates, strict=True
            )
        ]
        on_host = device == "cpu"
        # Each of these runs once, before the next kernel on the stream with its handle.
        self.set_ups: dict[int, Callable[[], object]] = {}
        on_stream = functools.partial(_on_stream, device, self.set_ups)
        self._operations = [
            Operation(kernel.name, each if on_host else functools.partial(on_stream, each))
            for kernel, each in zip(tape.kernels, self._launchers, strict=True)
        ]
        with torch.no_grad():
            modes, _ = _modes.present(device)
        works = [_native.Work(each, not on_host, modes, None, None) for each in self._operations]
        named = _streams.setdefault(device, [])
        while not on_host and len(named) < plan.streams:
            named.append(_native.Stream(_native.Device(device), 0))
        self.handles = [each.handle for each in named[: plan.streams]]
        self.native = _native.KernelProgram(plan, works, named)

    def run(self, values: Values) -> None:
        """Runs the kernels on the host, and adds the tape's outputs to `values`."""
        with self.bound(values):
            self.native.run([])

    def run_in_order(self, values: Values) -> None:
        """Launches the kernels one after another, on the current stream."""
        device_type = self._tape.device.type
        with self.bound(values), torch.no_grad(), torch.autocast(device_type, enabled=False):
            for launch in self._launchers:
                launch()

    @contextlib.contextmanager
    def bound(self, values: Values) -> Iterator[None]:
        """Gives the run within the block these values, and then adds its outputs to them."""
        self._values[:] = values
        try:
            yield
            for index in self._tape.outputs:
                values[index] = self._values[index]
        finally:
            self._values.clear()


def _on_stream(
    device: str, set_ups: dict[int, Callable[[], object]], launch: Callable[[], None], stream: int
) -> None:
    with torch.cuda.stream(_memory.stream_at(device, stream)):
        if stream in set_ups:
            set_ups.pop(stream)()
        launch()
