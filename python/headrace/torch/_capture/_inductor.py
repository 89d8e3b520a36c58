"""The back end "headrace" of `torch.compile`, which replays Inductor's kernels."""

import ast
import contextlib
import functools
import logging
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from headrace._base._checks import whole_number
from headrace.torch import _compat as _shared
from headrace.torch._capture import _compat, _recording, _replay, _tape
from headrace.torch._capture._recording import ACTIVE, Recording, RefusalError

# With dynamic shapes, a graph is captured for this many sizes, as each comes a second time.
_MOST_SIZES, _MOST_REMEMBERED = 16, 256
_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\((\[.*?\])", re.MULTILINE)
_ALLOCATORS = ("empty_strided_cpu", "empty_strided_cuda")

_log = logging.getLogger("headrace.compile")
_intercepting = threading.Lock()


def compile_graph(
    module: Any, inputs: Any, *, mode: str | None = None, options: Any = None, **_: Any
) -> Any:
    settings = _compat.inductor_options(mode) | dict(options or {})
    if (streams := settings.pop("streams", None)) is not None:
        streams = whole_number("streams", streams, least=1)
    wrap = functools.partial(CompiledGraph, streams=streams, saw_hooks=threading.Event())
    return _compat.compile_with_inductor(module, inputs, settings | _compat.INDUCTOR_OPTIONS, wrap)


class CompiledGraph:
    """Stands for the function of one of Inductor's graphs. It takes a list, which it empties.

    The first call for each size is Inductor's own, which also tunes the kernels.
    """

    def __init__(
        self,
        plain: Callable[..., Any],
        names: dict[str, Any],
        source: str,
        is_inference: bool,
        streams: int | None,
        saw_hooks: threading.Event,
    ) -> None:
        """A forward graph shares `saw_hooks` with its backward graph."""
        self._plain, self._names, self._streams = plain, names, streams
        self._is_inference, self._saw_hooks = is_inference, saw_hooks
        self._cpp_reads = {
            name: [kind.startswith("const ") for kind in ast.literal_eval(kinds)]
            for name, kinds in _CPP_KERNEL.findall(source)
        }
        self._numbers: list[int] | None = None  # The positions of the inputs that are no tensors.
        self._first_calls: dict[Any, dict[int, Any]] = {}
        self.replays: dict[Any, _Replay] = {}
        self._is_plain = False

    def __call__(self, inputs: list[Any]) -> Any:
        if self._is_plain:
            return self._plain(inputs)
        if self._numbers is None:
            self._numbers = [i for i, each in enumerate(inputs) if not isinstance(each, Tensor)]
            self._is_plain = any(type(inputs[i]) not in {int, bool} for i in self._numbers)
        # Hooks for saved tensors are there to free them, and either graph would keep their memory.
        if not self._is_inference and _compat.changes_autograd():
            self._saw_hooks.set()
        if self._is_plain or self._saw_hooks.is_set() or _replay.is_intercepted():
            return self._plain(inputs)
        sizes = [inputs[position] for position in self._numbers]
        key = (*sizes, torch.is_inference_mode_enabled(), *_recording.kernel_settings())
        replay = self.replays.get(key) or self._record(key, inputs)
        if replay is None:
            return self._plain(inputs)
        if (outputs := replay(inputs)) is None:
            self._is_plain = replay.replayer.prefers_rival()
            return self._plain(inputs)
        inputs.clear()
        return outputs

    def _record(self, key: Any, inputs: list[Any]) -> "_Replay | None":
        if len(self.replays) >= _MOST_SIZES:
            return None
        tensors = {i: each for i, each in enumerate(inputs) if isinstance(each, Tensor)}
        if (storages := self._first_calls.pop(key, None)) is None:
            if len(self._first_calls) >= _MOST_REMEMBERED:
                self._first_calls.clear()
            self._first_calls[key] = {
                position: weakref.ref(each.untyped_storage())
                for position, each in tensors.items()
                if each.layout is torch.strided
            }
            return None
        recording, given = Recording(), inputs.copy()
        try:
            for position, tensor in tensors.items():
                if not recording.add_input(tensor, position):
                    given[position] = _tape.stand_in(tensor)
                    recording.add_input(given[position], position)
            with recording.undone(), self._intercepted(), recording.running():
                outputs = self._plain(given.copy())
            views = [recording.result_view_of(x) if isinstance(x, Tensor) else x for x in outputs]
            self._refuse_unknown_memory(recording)
            (tape,) = recording.tapes([len(recording.kernels)], [views])
        except (RefusalError, torch.OutOfMemoryError) as error:
            _log.info("a graph runs as Inductor would run it, for this reason: %s", error)
            self._is_plain = True
            return None
        replay = self.replays[key] = _Replay(tape, views, self._streams, storages, self._plain)
        if self._is_inference and isinstance(replay.replayer, _replay.DeviceReplayer):
            replay.replayer.copied.update(tape.outputs)  # The caller usually keeps them.
        return replay

    def _refuse_unknown_memory(self, recording: Recording) -> None:
        """Refuses memory that is no input or constant, since an unseen call has then made it."""
        constants = (each for each in self._names.values() if isinstance(each, Tensor))
        known = {each.untyped_storage() for each in constants if each.layout is torch.strided}
        for buffer in recording.buffers:
            if buffer.resident is not None and buffer.resident.untyped_storage() not in known:
                recording.refuse("uses memory that no recorded kernel has made")

    @contextlib.contextmanager
    def _intercepted(self) -> Iterator[None]:
        """Replaces the generated code's kernels and allocators by ones that tell the recording."""
        with _intercepting:
            names = self._names
            replaced: dict[str, Any] = {
                name: functools.partial(_allocate, names[name])
                for name in _ALLOCATORS
                if name in names
            }
            for name, reads in self._cpp_reads.items():
                replaced[name] = functools.partial(_call_cpp, name, names[name], reads)
            for name, each in names.items():
                if not isinstance(each, type) and callable(getattr(type(each), "run", None)):
                    replaced[name] = _TritonKernel(name, each)
            originals = {name: names[name] for name in replaced}
            names.update(replaced)
            try:
                yield
            finally:
                names.update(originals)


class _Replay:
    """Replays a graph for one size. A call returns None if Inductor's own code has to run."""

    def __init__(
        self,
        tape: _tape.Tape,
        outputs: list[Any],
        streams: int | None,
        storages: dict[int, Any],
        plain: Callable[..., Any],
    ) -> None:
        self.replayer = replayer = _replay.replayer_of(tape, streams)
        self._plain = plain
        self._blank = [buffer.resident for buffer in tape.buffers]
        self._sources = [(b.index, b.source) for b in tape.buffers if b.source is not None]
        self._read_outputs = _tape.reader_of_all(outputs, tape.buffers)
        if isinstance(replayer, _replay.DeviceReplayer):
            replayer.expect({i: storages[each] for i, each in self._sources if each in storages})

    def __call__(self, inputs: list[Any]) -> list[Any] | None:
        replayer = self.replayer
        values = self._blank.copy()
        for index, position in self._sources:
            values[index] = inputs[position]
        if replayer.streams is None and isinstance(replayer, _replay.HostReplayer):
            replayer.rival = lambda _: self._plain(inputs.copy())
        if replayer.replay(values):
            return self._read_outputs(values)  # type: ignore[no-any-return]
        if replayer.failure:
            _log.info("a graph runs as Inductor would run it: %s", replayer.failure)
        return None


class _TritonKernel:
    def __init__(self, name: str, kernel: Any) -> None:
        self._name, self._kernel = name, kernel

    def run(self, *args: Any, stream: int, **kwargs: Any) -> None:
        if (recording := ACTIVE.recording) is None:  # Another thread runs the same code.
            self._kernel.run(*args, stream=stream, **kwargs)
            return
        tensors = [each for each in args if isinstance(each, Tensor)]
        is_plain = all(isinstance(each, Tensor | int | float | str | None) for each in args)
        if not is_plain or not tensors or not all(each.is_cuda for each in tensors):
            recording.refuse(f"passes {self._name} something other than numbers and GPU tensors")
        index = tensors[0].device.index
        launch = functools.partial(_launch_triton, self._kernel, index, kwargs)
        recording.add_compiled(self._name, launch, args, _compat.triton_reads(self._kernel))


def _launch_triton(kernel: Any, device: int, kwargs: dict[str, Any], *args: Any) -> None:
    with torch.cuda.device(device):
        kernel.run(*args, stream=_shared.current_stream_handle(device), **kwargs)


def _call_cpp(name: str, kernel: Callable[..., Any], reads: list[bool], *args: Any) -> None:
    if (recording := ACTIVE.recording) is None:
        kernel(*args)
    else:
        recording.add_compiled(name, kernel, args, reads)


def _allocate(allocate: Callable[..., Tensor], *args: Any) -> Tensor:
    tensor = allocate(*args)
    if (recording := ACTIVE.recording) is not None:
        recording.add_empty(tensor)
    return tensor
