"""Reports PyTorch's optimizer steps to the tracker, through PyTorch's step hooks."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from headrace._framework._optimizer_step_tracker import OptimizerStepTracker
from headrace.torch import _compat, _memory

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def written_by(optimizer: Optimizer) -> Iterator[Any]:
    """Yields the parameters and state that the optimizer's step may write."""
    # An optimizer that wraps others may have no groups or no state.
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]
    for state in list(getattr(optimizer, "state", {}).values()):
        yield from list(state.values()) if isinstance(state, dict) else ()


def trained_parameters() -> list[torch.Tensor]:
    """Returns the dense parameters of the live optimizers whose steps have been seen."""
    groups = (group for each in list(_hooked) for group in getattr(each, "param_groups", ()))
    return [p for group in groups for p in group["params"] if not _memory.unsupported_reason(p)]


def _storages(values: Iterable[Any]) -> set[int]:
    tensors = (_memory.local(value) for value in values if isinstance(value, torch.Tensor))
    return {
        _compat.storage_id(t.untyped_storage())
        for t in tensors
        if not _memory.unsupported_reason(t)
    }


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


STEPS = OptimizerStepTracker(written_by, _storages, _memory.current_stream, _is_capturing)
fence = STEPS.fence
forget_unfinished = STEPS.forget_unfinished


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> _Arguments | None:
    if torch.compiler.is_compiling():
        # A compiled step has no fence, so write guards protect the save.
        return None
    if optimizer not in _hooked:
        _hooked.add(optimizer)
        # Our hook goes ahead of the user's own hooks, which may save.
        handle = optimizer.register_step_post_hook(_after_step)
        _compat.step_post_hooks(optimizer).move_to_end(handle.id, last=False)

    # A closure runs forward and backward, which the snapshot should overlap too.
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _then_begin(optimizer, kwargs["closure"])}
    if len(args) == 2 and callable(args[1]):
        return (args[0], _then_begin(optimizer, args[1])), kwargs
    STEPS.begin(optimizer)
    return None


def _then_begin(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(closure)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        STEPS.begin(optimizer)
        return loss

    return wrapped


def _after_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        STEPS.end(optimizer)
