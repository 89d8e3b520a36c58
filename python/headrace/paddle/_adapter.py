"""The Paddle adapter. Importing this registers it, and the handlers of Paddle's types."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from paddle import Tensor
from paddle.nn import Layer
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from headrace import _native
from headrace._framework._frameworks import (
    Distributed,
    StateTensors,
    TrainingFramework,
    register_training,
)
from headrace._state._type_registry import TypeHandler, register_type, subclass_of
from headrace.paddle import (
    _accumulators,
    _devices,
    _distributed,
    _executor,
    _layer,
    _memory,
    _optimizer,
    _rendezvous,
    _resharder,
    _scheduler,
    _steps,
    _tensor_handlers,
)


class PaddleFramework(TrainingFramework):
    tensor_type = Tensor
    optimizer_type = Optimizer
    tensors = _memory
    streams = _devices
    ranks = _rendezvous
    graphs = None
    steps = _steps.STEPS

    present_modes = staticmethod(_executor.present_modes)
    resharder = staticmethod(_resharder.current)
    restored = staticmethod(_steps.STEPS.forget_unfinished)
    steps_as_spans = staticmethod(_steps.steps_as_spans)
    watch = staticmethod(_steps.watch)

    def loading(self, _owner: Any) -> contextlib.nullcontext[None]:
        """Does nothing, because Paddle's loaders convert no state."""
        return contextlib.nullcontext()

    def distributed(self, tensors: Sequence[Any]) -> Distributed | None:
        return _distributed if any(map(_distributed.is_distributed, tensors)) else None

    def rank_among_several(
        self,
    ) -> int | None:
        job = _rendezvous.job()
        return job.rank if job and job.size > 1 else None

    def snapshot_buffer(self, _device: str, _wanted: int) -> None:
        """Returns None, since Paddle's allocator may not wait for a recorded stream."""

    def tensor_sizes(self, value: Any) -> dict[int, tuple[str, int]]:
        held = [value]
        if isinstance(value, Optimizer):
            held = list(_accumulators.written_by(_accumulators.unwrapped(value)))
        elif isinstance(value, Layer):
            held = [*value.parameters(), *value.buffers()]
        return {
            id(each): (_memory.device_of(piece), math.prod(each.shape) * piece.element_size())
            for each in held
            if isinstance(each, Tensor)
            and not _memory.unsupported_reason(piece := _distributed.local(each))
        }

    def fence(
        self, state: StateTensors, _views: _native.Views, saver: _native.Checkpointer, _room: float
    ) -> set[int]:
        """Fences the device tensors that only an optimizer's step writes, and returns their ids.

        Paddle has no write guards, so host tensors are copied at the call.
        """
        tensors = [tensor for tensor in state.tensors() if isinstance(tensor, Tensor)]
        _steps.STEPS.refuse_unfinished(tensors)
        optimized = (
            each for each in tensors if id(_tensor_handlers.whole_of(each)) in state.optimized
        )
        devices = {id(each): _memory.device_of(each) for each in optimized}
        fenced = {key: device for key, device in devices.items() if device != _devices.HOST}
        if fenced:
            _steps.STEPS.fence_before_next(saver, list(set(fenced.values())))
        return set(fenced)


PADDLE = PaddleFramework()
register_training("paddle", PADDLE)
register_type(subclass_of(Layer), TypeHandler(_layer.flatten_layer, _layer.fill_layer))
register_type(
    subclass_of(LRScheduler), TypeHandler(_scheduler.flatten_scheduler, _scheduler.fill_scheduler)
)
register_type(
    subclass_of(Optimizer), TypeHandler(_optimizer.flatten_optimizer, _optimizer.fill_optimizer)
)
