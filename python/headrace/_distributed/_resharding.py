"""The part of `copy_to` that is the same for every framework's distributed tensors."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headrace import _native
from headrace._base._errors import UsageError
from headrace._framework import _frameworks
from headrace._runtime import _transfer
from headrace._runtime._task import Task

# A tensor's name and whole shape, and its layouts before and after.
Row = tuple[str, Sequence[int], _native.Sharding, _native.Sharding]


def entries_of(given: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]]:
    """Returns the tensors by key, and a function that puts results in the same container."""
    if isinstance(given, Mapping):
        keys = list(given)
        return dict(given), lambda results: dict(zip(keys, results, strict=True))
    if isinstance(given, list | tuple):
        return dict(enumerate(given)), tuple if isinstance(given, tuple) else list
    return {0: given}, lambda results: results[0]


def by_key(what: str, value: Any, entries: dict[Any, Any], for_all: bool) -> Mapping[Any, Any]:
    """Expands the argument named `what`, which is one value, a list or a dict, to a dict by key."""
    if for_all or not isinstance(value, Mapping | list | tuple):
        return dict.fromkeys(entries, value)
    if not isinstance(value, Mapping):
        if len(value) != len(entries):
            raise UsageError(f"{what} lists {len(value)} for a batch of {len(entries)}")
        return dict(zip(entries, value, strict=True))
    if unknown := [key for key in value if key not in entries]:
        raise UsageError(f"{what} has the key {unknown[0]!r}, which the batch has not")
    return value


def on_this_rank(
    tensors: list[Any], form: Callable[[list[Any]], Any], device: Any, stream: Any, attribute: str
) -> Task[Any]:
    """Copies plain tensors locally. `attribute` names a tensor's device in this framework."""
    if not tensors:
        return Task(_native.Task(), lambda: form([]))
    if device is None:
        device = getattr(tensors[0], attribute, "cpu")
        if any(getattr(tensor, attribute, "cpu") != device for tensor in tensors):
            raise UsageError("a batch that is on several devices needs a device to go to")
    task = _transfer.reload(tensors, device, stream=stream)
    task._make()
    return task._giving(functools.partial(form, task._value))


def start(
    resharder: _native.Resharder,
    results: list[Any],
    pieces: list[Any],
    rows: list[Row],
    stream: Any,
    make_value: Callable[[], Any],
) -> Task[Any]:
    sources, source_devices = _frameworks.describe(pieces)
    destinations, devices = _frameworks.describe(results)
    used = next(iter(devices or source_devices), None)
    order = _native.order_for(stream, used, sources, destinations)
    return Task(resharder.copy(destinations, sources, order, rows), make_value, used, bool(devices))


def rendezvous_prefix(ranks: list[int], size: int) -> str:
    """Returns the key prefix in the job's store under which these ranks form their own group."""
    if max(ranks) >= size:
        raise UsageError(f"there is no rank {max(ranks)} in a job of {size}")
    return f"headrace/copies/{hashlib.sha256(repr(ranks).encode()).hexdigest()}"
