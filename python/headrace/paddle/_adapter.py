"""The Paddle adapter: see `headrace._frameworks.TrainingAdapter`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from paddle import Tensor
from paddle.nn import Layer
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from headrace import _native
from headrace._capture import FlatState
from headrace._frameworks import Distributed
from headrace._type_registry import TypeHandler, register_type, subclass_of
from headrace.paddle import (
    _accumulators,
    _devices,
    _distributed,
    _layer,
    _leaves,
    _memory,
    _optimizer,
    _rendezvous,
    _scheduler,
    _steps,
)

TENSOR = Tensor
OPTIMIZER = Optimizer
STEPS = _steps.STEPS

aliases = _memory.aliases
describe = _memory.describe
empty = _memory.empty
empty_like = _memory.empty_like
note_write = _memory.note_write
places = _memory.places
borrow = _devices.borrow
current_stream = _devices.current_stream
device_name = _devices.device_name
stream_in_use = _devices.stream_in_use
devices_in_use = _devices.devices_in_use
uses = _devices.uses
restored = _steps.STEPS.forget_unfinished
steps_as_spans = _steps.steps_as_spans
watch = _steps.watch
loading = contextlib.nullcontext  # Paddle's loaders convert nothing

register_type(subclass_of(Layer), TypeHandler(_layer.flatten_layer, _layer.fill_layer))
register_type(
    subclass_of(LRScheduler), TypeHandler(_scheduler.flatten_scheduler, _scheduler.fill_scheduler)
)
register_type(
    subclass_of(Optimizer), TypeHandler(_optimizer.flatten_optimizer, _optimizer.fill_optimizer)
)


def distributed(tensors: Sequence[Any]) -> Distributed | None:
    return _distributed if any(map(_distributed.is_distributed, tensors)) else None


def rank_among_several() -> int | None:
    job = _rendezvous.job()
    return job.rank if job and job.size > 1 else None


def snapshot_buffer(_device: str, _wanted: int) -> None:
    """Takes none, since Paddle's allocator cannot be relied on to wait for a recorded stream."""


def tensor_sizes(value: Any) -> dict[int, tuple[str, int]]:
    held = [value]
    if isinstance(value, Optimizer):
        held = list(_accumulators.written_by(_accumulators.unwrapped(value)))
    elif isinstance(value, Layer):
        held = [*value.parameters(), *value.buffers()]
    return {
        id(each): (_memory.device_of(piece), math.prod(each.shape) * piece.element_size())
        for each in held
        if isinstance(each, Tensor) and not _memory.obstacle(piece := _distributed.local(each))
    }


def fence(
    capture: FlatState, _views: _native.Views, saver: _native.Checkpointer, _room: float
) -> set[int]:
    """Paddle cannot tell a guard of a write, so host tensors are copied at the call."""
    tensors = [tensor for tensor in capture.tensors() if isinstance(tensor, Tensor)]
    _steps.STEPS.refuse_unfinished(tensors)
    optimized = (each for each in tensors if id(_leaves.whole_of(each)) in capture.optimized)
    devices = {id(each): _memory.device_of(each) for each in optimized}
    fenced = {key: device for key, device in devices.items() if device != _devices.HOST}
    if fenced:
        _steps.STEPS.fence_before_next(saver, list(set(fenced.values())))
    return set(fenced)
