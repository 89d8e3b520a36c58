"""Asynchronous copies, concatenation and splitting.

Each call checks its arguments before it writes anything, follows the work already queued on the
framework's current stream, and keeps its sources and destinations alive. Wait for the task before
writing to a source.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from headrace import _native
from headrace._base._checks import whole_number
from headrace._base._errors import UsageError
from headrace._framework import _frameworks
from headrace._runtime._stream import device_name
from headrace._runtime._task import Task


def copy(dst: Any, src: Any, *, stream: Any = None) -> Task[Any]:
    """Copies `src` into `dst`, which is the task's result.

    They are tensors of the same shape and dtype, with any strides. Two lists of such tensors are
    copied as one batch.
    """
    return Task(*_native.copy(dst, src, stream))


def offload(t: Any, out: Any = None, *, stream: Any = None) -> Task[Any]:
    """Copies a tensor or a list of them to the host: into `out`, or else into new pinned memory."""
    return reload(t, "cpu", out, stream=stream)


def reload(t: Any, device: Any, out: Any = None, *, stream: Any = None) -> Task[Any]:
    """Copies a tensor or a list of them to `device`: into `out`, or else into new memory.

    A distributed tensor keeps its mesh and placements, and no other rank takes part.
    """
    try:
        return Task(*_native.reload(t, device_name(device), out, stream))
    except UsageError:  # The bindings refuse a distributed tensor before they write anything.
        distributed = _frameworks.distributed([*_listed(t), *_listed(out)])
        if distributed is None:
            raise
    return _reload_pieces(distributed, t, device, out, stream)


def concat(
    tensors: Sequence[Any], axis: int = 0, out: Any = None, *, stream: Any = None
) -> Task[Any]:
    """Joins tensors along an axis: into `out`, or else into a new tensor."""
    return Task(*_native.concat(tensors, axis, out, stream))


def split(t: Any, outs: Sequence[Any], axis: int = 0, *, stream: Any = None) -> Task[Any]:
    """Splits a tensor along an axis into `outs`, whose shapes give the sizes of the parts."""
    return Task(*_native.split(t, outs, axis, stream))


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
    return itemgetter(0)


def _listed(tensors: Any) -> Sequence[Any]:
    return tensors if isinstance(tensors, list | tuple) else [tensors]
