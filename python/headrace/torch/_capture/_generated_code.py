"""Records one call of the Python code that Inductor has generated for a graph."""

import ast
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from headrace.torch import _compat as _shared
from headrace.torch._capture import _compat, _operators, _tape
from headrace.torch._capture._recording import ACTIVE, Recording

_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\((\[.*?\])", re.MULTILINE)
_TRITON_KERNEL = re.compile(r"^ +(\w+)\.run\(", re.MULTILINE)
# These are kernels of any other kind, such as CUTLASS's, and a program's own streams and pools.
_UNSEEN_CALL = re.compile(
    r"async_compile\.(?!(?:triton|cpp_pybinding|\w*multi_kernel|wait)\()\w+(?=\()"
    r"|\w+_by_index(?=\()"
)
_ALLOCATORS = ("empty_strided_cpu", "empty_strided_cuda")

_intercepting = threading.Lock()


def record(
    plain: Callable[..., Any], names: dict[str, Any], source: str, inputs: list[Any]
) -> tuple[_tape.Tape, list[Any]]:
    """Returns the tape of `plain(inputs)` and the views of its results, and undoes the call.

    `names` are the globals of the generated code, and `source` is its text.
    """
    recording, given = _GraphRecording(), inputs.copy()
    if unseen := _UNSEEN_CALL.search(source):
        recording.refuse(f"calls {unseen[0]}, which cannot be recorded")
    for position, tensor in enumerate(inputs):
        if isinstance(tensor, Tensor) and not recording.add_input(tensor, position):
            given[position] = _tape.stand_in(tensor)
            recording.add_input(given[position], position)
    with recording.undone(), _intercepted(names, source), recording.running():
        outputs = plain(given.copy())
    views = [recording.result_view_of(x) if isinstance(x, Tensor) else x for x in outputs]
    constants = (each for each in names.values() if isinstance(each, Tensor))
    known = {each.untyped_storage() for each in constants if each.layout is torch.strided}
    for buffer in recording.buffers:
        if buffer.resident is not None and buffer.resident.untyped_storage() not in known:
            recording.refuse("uses memory that no recorded kernel has made")
    (tape,) = recording.tapes([len(recording.kernels)], [views])
    return tape, views


class _GraphRecording(Recording):
    """Also refuses an operator with an effect that is no write to a tensor's elements."""

    def __torch_dispatch__(
        self, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if hasattr(func, _shared.SCHEMA):
            operator = _operators.describe(func)
            if operator.changes_layout and self._buffer_of(args[0]).is_given:
                self.refuse(f"changes the shape or the memory of an input with {func}")
            has_result = operator.written or getattr(func, _shared.SCHEMA).returns
            if not has_result and "assert" not in operator.name:
                self.refuse(f"calls {func} only for its side effect")
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextlib.contextmanager
def _intercepted(names: dict[str, Any], source: str) -> Iterator[None]:
    """Replaces the generated code's kernels and allocators by ones that tell the recording."""
    with _intercepting:
        replaced: dict[str, Any] = {
            name: functools.partial(_allocate, names[name]) for name in _ALLOCATORS if name in names
        }
        for name, kinds in _CPP_KERNEL.findall(source):
            reads = [kind.startswith("const ") for kind in ast.literal_eval(kinds)]
            replaced[name] = functools.partial(_call_cpp, name, names[name], reads)
        for name in names.keys() & _TRITON_KERNEL.findall(source):
            replaced[name] = _TritonKernel(name, names[name])
        originals = {name: names[name] for name in replaced}
        names.update(replaced)
        try:
            yield
        finally:
            names.update(originals)


class _TritonKernel:
    def __init__(self, name: str, kernel: Any) -> None:
        self._name, self._kernel = name, kernel

    def run(self, *args: Any, **kwargs: Any) -> None:
        if (recording := ACTIVE.recording) is None:  # Another thread runs the same code.
            self._kernel.run(*args, **kwargs)
            return
        devices = {each.device for each in args if isinstance(each, Tensor)}
        is_plain = all(isinstance(each, Tensor | int | float | str | None) for each in args)
        if not is_plain or len(devices) != 1 or kwargs.keys() != {"stream"}:
            recording.refuse(f"passes {self._name} more than numbers and the tensors of one device")
        launch = functools.partial(_launch_triton, self._kernel, devices.pop())
        recording.add_compiled(self._name, launch, args, _compat.triton_reads(self._kernel))


def _launch_triton(kernel: Any, device: torch.device, *args: Any) -> None:
    """The generated code, and a replay's choice of stream, have made `device` the current one."""
    stream = None if device.type == "cpu" else _shared.current_stream_handle(device.index)
    kernel.run(*args, stream=stream)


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
