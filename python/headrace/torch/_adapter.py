"""The PyTorch adapter: see `headrace._frameworks.TrainingAdapter`."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from headrace import _native
from headrace._capture import FlatState
from headrace._frameworks import Distributed
from headrace._type_registry import TypeHandler, register_type, subclass_of
from headrace._values import DICT_OBSERVERS
from headrace.torch import (
    _bare_state_dicts,
    _dtensor,
    _guard,
    _loader,
    _memory,
    _module,
    _optimizer,
    _optimizer_loading,
    _snapshot_buffer,
    _steps,
    _tracing,
)

TENSOR = Tensor
OPTIMIZER = Optimizer
STEPS = _steps.STEPS

aliases = _memory.aliases
borrow = _memory.borrow
current_stream = _memory.current_stream
describe = _memory.describe
device_name = _memory.device_name
devices_in_use = _memory.devices_in_use
empty = _memory.empty
empty_like = _memory.empty_like
loading = _optimizer_loading.loading
note_write = _memory.note_write
places = _memory.places
snapshot_buffer = _snapshot_buffer.take
stream_in_use = _memory.stream_in_use
restored = _steps.forget_unfinished
watch = _steps.watch
rank_among_several = _tracing.rank_among_several
steps_as_spans = _tracing.steps_as_spans

register_type(subclass_of(Module), TypeHandler(_module.flatten_module, _module.fill_module))
register_type(
    subclass_of(Optimizer), TypeHandler(_optimizer.flatten_optimizer, _optimizer.fill_optimizer)
)
register_type(_loader.is_loader, TypeHandler(_loader.flatten_loader, _loader.fill_loader))
DICT_OBSERVERS.append(_bare_state_dicts.follow_state_dict)


def distributed(tensors: Sequence[Any]) -> Distributed | None:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    found = kind is not None and any(issubclass(k, kind) for k in set(map(type, tensors)))
    return _dtensor if found else None


def uses(device: str) -> bool:
    return device.startswith("hip" if torch.version.hip else "cuda") and torch.cuda.is_initialized()


def tensor_sizes(value: Any) -> dict[int, tuple[str, int]]:
    held = [value]
    if isinstance(value, Optimizer):
        held = list(_steps.written_by(value))
    elif isinstance(value, Module):
        held = [*value.parameters(), *value.buffers()]
    return {
        id(each): (device_name(each.device), each.numel() * each.itemsize)
        for each in held
        if isinstance(each, Tensor) and not _memory.obstacle(_memory.local(each))
    }


def fence(
    capture: FlatState, views: _native.Views, saver: _native.Checkpointer, room: float
) -> set[int]:
    tensors = {id(tensor): tensor for tensor in capture.tensors()}
    _steps.STEPS.refuse_unfinished(tensors.values())

    fenced = set()
    devices = set()
    for key, tensor in tensors.items():
        if key not in capture.optimized or not isinstance(tensor, Tensor):
            continue
        if not tensor.is_cpu:
            devices.add(tensor.device)
            fenced.add(key)
            continue
        # A write before the fence copies a guarded tensor, and that copy needs room in the budget.
        size = tensor.nbytes
        known = capture.known_holders.get(key, 0), capture.known_views.get(key, 0)
        if _guard.SMALLEST_BYTES <= size <= room and _guard.guard(tensor, views, *known):
            fenced.add(key)
            room -= size
    _steps.STEPS.fence_before_next(saver, list(map(str, devices)))
    return fenced
