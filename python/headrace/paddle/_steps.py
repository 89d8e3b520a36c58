"""Reports Paddle's optimizer steps to the tracker. They have no hooks, so they are wrapped."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle
from paddle.optimizer import Optimizer

from headrace._framework._optimizer_step_tracker import OptimizerStepTracker
from headrace._runtime._trace import Span
from headrace.paddle import _accumulators, _devices, _distributed, _memory

# These ids are of optimizers in `step`, so that calls to a base class do not count again.
_running: set[int] = set()
_dropping_gradients: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _storages(values: Iterable[Any]) -> set[int]:
    tensors = (_distributed.local(value) for value in values if isinstance(value, paddle.Tensor))
    return {t.data_ptr() - t.offset for t in tensors if not _memory.unsupported_reason(t)} - {0}


STEPS = OptimizerStepTracker(
    _accumulators.written_by, _storages, _devices.current_stream, _devices.is_capturing
)


@functools.cache
def watch() -> None:
    for kind in _with_subclasses(Optimizer):
        if kind.__module__.startswith("paddle."):
            for name in vars(kind).keys() & {"step", "minimize"}:
                setattr(kind, name, _as_step(vars(kind)[name]))
    Optimizer.clear_grad = _noting_drops(Optimizer.clear_grad)


@contextlib.contextmanager
def steps_as_spans() -> Iterator[None]:
    watch()
    yield


def drops_gradients(optimizer: Optimizer) -> bool:
    """Whether the optimizer's last `clear_grad` removed the gradients, and did not zero them."""
    return optimizer in _dropping_gradients


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _as_step(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        optimizer = _accumulators.unwrapped(self)
        if not paddle.in_dynamic_mode() or id(optimizer) in _running:
            return method(self, *args, **kwargs)
        with Span(f"{type(optimizer).__name__}.step"):
            STEPS.begin(optimizer)
            _running.add(id(optimizer))
            try:
                result = method(self, *args, **kwargs)
            finally:
                _running.discard(id(optimizer))
            STEPS.end(optimizer)
        return result

    return step


def _noting_drops(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def clear_grad(self: Optimizer, set_to_zero: bool = True) -> None:
        note = _dropping_gradients.discard if set_to_zero else _dropping_gradients.add
        note(_accumulators.unwrapped(self))
        method(self, set_to_zero)

    return clear_grad
