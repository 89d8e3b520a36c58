"""Asynchronous copies, concatenation and splitting.

Each call checks its arguments before it writes anything, follows the work already queued on the
framework's current stream, and keeps its sources and destinations alive. Wait for the task before
writing to a source.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from headrace import _native
from headrace._base._checks import int32, whole_number
from headrace._base._errors import UsageError
from headrace._framework import _frameworks
from headrace._runtime import _pinned
from headrace._runtime._stream import device_name, native_order
from headrace._runtime._task import Task


class _Operands(NamedTuple):
    """The sources or the destinations of one call."""

    views: _native.Views
    devices: list[str]
    is_new: bool = False  # Whether they were just allocated, so that no queued work uses them.


def copy(dst: Any, src: Any, *, stream: Any = None) -> Task[Any]:
    """Copies `src` into `dst`, which is the task's result.

    They are tensors of the same shape and dtype, with any strides. Two lists of such tensors are
    copied as one batch.
    """
    source = _source(_listed(src))
    return _start(_native.copy, _destination(_listed(dst)), source, lambda: dst, stream)


def offload(t: Any, out: Any = None, *, stream: Any = None) -> Task[Any]:
    """Copies a tensor or a list of them to the host: into `out`, or else into new pinned memory."""
    return reload(t, "cpu", out, stream=stream)


def reload(t: Any, device: Any, out: Any = None, *, stream: Any = None) -> Task[Any]:
    """Copies a tensor or a list of them to `device`: into `out`, or else into new memory.

    A distributed tensor keeps its mesh and placements, and no other rank takes part.
    """
    if distributed := _frameworks.distributed([*_listed(t), *_listed(out)]):
        return _reload_pieces(distributed, t, device, out, stream)
    name = device_name(device)
    devices = [] if name == "cpu" else [name]
    tensors = _listed(t)
    source = _source(tensors)
    if out is not None:
        destination = _destination(_listed(out))
        if tensors and destination.devices != devices:
            raise UsageError(f"out is on {', '.join(destination.devices) or 'cpu'}, not on {name}")
        return _start(_native.copy, destination, source, lambda: out, stream)
    if not tensors:
        return Task(_native.Task(), type(t))

    adapters = {_frameworks.of(kind) for kind in set(map(type, tensors))}
    if len(adapters) > 1:
        raise UsageError("a list that mixes frameworks needs out, or a call for each")
    make, views = adapters.pop().empty_like(tensors, source.views, name)
    form = _form_of(t)
    return _start(
        _native.copy, _Operands(views, devices, is_new=True), source, lambda: form(make()), stream
    )


def concat(
    tensors: Sequence[Any], axis: int = 0, out: Any = None, *, stream: Any = None
) -> Task[Any]:
    """Joins tensors along an axis: into `out`, or else into a new tensor."""
    pieces = list(tensors)
    source = _source(pieces)
    axis = int32("axis", axis)
    if out is None:
        shape = _native.concat_shape(source.views, axis)
        kind: type = type(pieces[0])
        out = _frameworks.of(kind).empty(pieces[0], shape)
    return _start(_native.concat, _destination([out]), source, lambda: out, stream, axis)


def split(t: Any, outs: Sequence[Any], axis: int = 0, *, stream: Any = None) -> Task[Any]:
    """Splits a tensor along an axis into `outs`, whose shapes give the sizes of the parts."""
    destination = _destination(_listed(outs))
    return _start(
        _native.split, destination, _source([t]), lambda: outs, stream, int32("axis", axis)
    )


def set_pinned_budget(size: int) -> None:
    """Limits the bytes that live results of `offload` may pin; by default, half of the memory."""
    _native.set_pinned_budget(whole_number("size", size))


def _reload_pieces(
    distributed: _frameworks.Distributed, t: Any, device: Any, out: Any, stream: Any
) -> Task[Any]:
    pieces, specs = distributed.unwrapped(_listed(t))
    if out is not None:
        outs, out_specs = distributed.unwrapped(_listed(out))
        distributed.check_alike(out_specs, specs)
        task = reload(pieces, device, outs, stream=stream)
        pairs = zip(_listed(out), out_specs, strict=True)
        _frameworks.note_write([whole for whole, spec in pairs if spec is not None])
        return task._giving(lambda: out)
    task = reload(pieces, device, stream=stream)
    task._make()
    results, form = task._value, _form_of(t)
    return task._giving(lambda: form(distributed.wrapped(results, specs)))


def _form_of(tensors: Any) -> Callable[[list[Any]], Any]:
    """Returns a function that gives a list of results the container type of `tensors`.

    The function does not refer to `tensors`, so a finished task does not keep its sources alive.
    """
    if isinstance(tensors, list | tuple):
        return tuple if isinstance(tensors, tuple) else list
    return operator.itemgetter(0)


def _listed(tensors: Any) -> Sequence[Any]:
    return tensors if isinstance(tensors, list | tuple) else [tensors]


def _source(tensors: Sequence[Any]) -> _Operands:
    return _Operands(*_frameworks.describe(tensors))


def _destination(tensors: Sequence[Any]) -> _Operands:
    return _Operands(*_frameworks.describe(tensors, writable=True))


def _start(
    operation: Callable[..., _native.Task],
    dst: _Operands,
    src: _Operands,
    make_value: Callable[[], Any],
    stream: Any,
    *arguments: int,
) -> Task[Any]:
    device = next(iter(dst.devices or src.devices), None)
    if dst.devices and src.views.known_pinned:
        _pinned.wait_until_filled(src.views)  # the back end stages it at once, as pageable memory
    on_host = [end.views for end in (dst, src) if not end.devices and not end.is_new]
    order = native_order(stream, device, *on_host)
    native = operation(dst.views, src.views, order, *arguments)
    return Task(native, make_value, device, on_device=bool(dst.devices))
