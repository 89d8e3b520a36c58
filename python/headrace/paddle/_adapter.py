"""The Paddle adapter: see `headrace._frameworks.TrainingAdapter`."""

import contextlib
from collections.abc import Sequence
from typing import Any

from paddle import Tensor
from paddle.nn import Layer
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from headrace import _native
from headrace._capture import Capture, Encoder
from headrace._frameworks import Distributed
from headrace._plan import Decoder, Plan
from headrace._rng import fill_rng
from headrace.paddle import (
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
from headrace.paddle._rng import Rng

TENSOR = Tensor
DECODERS = _leaves.DECODERS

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


def follow_state_dict(_plan: Plan, _template: dict[Any, Any], _path: str) -> None:
    """Nothing in one of Paddle's state dicts shows which object made it."""


def encoder_for(kind: type) -> Encoder | None:
    if issubclass(kind, Tensor):
        return _leaves.encode_tensor
    if issubclass(kind, Layer):
        return _layer.encode_layer
    if issubclass(kind, LRScheduler):
        return _scheduler.encode_scheduler
    return _optimizer.encode_optimizer if issubclass(kind, Optimizer) else None


def filler_for(kind: type) -> Decoder | None:
    if issubclass(kind, Tensor):
        return _leaves.fill_tensor
    if issubclass(kind, Layer):
        return _layer.fill_layer
    if issubclass(kind, LRScheduler):
        return _scheduler.fill_scheduler
    if issubclass(kind, Optimizer):
        return _optimizer.fill_optimizer
    return fill_rng if issubclass(kind, Rng) else None


def distributed(tensors: Sequence[Any]) -> Distributed | None:
    return _distributed if any(map(_distributed.is_distributed, tensors)) else None


def rank_among_several() -> int | None:
    job = _rendezvous.job()
    return job.rank if job and job.size > 1 else None


def spare_bytes(device: str, earlier_saves: int) -> int:
    return _devices.free_above_peak(device) if _steps.STEPS.have_shown_peak(earlier_saves) else 0


def fence(
    capture: Capture, _views: _native.Views, saver: _native.Checkpointer, _room: float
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
