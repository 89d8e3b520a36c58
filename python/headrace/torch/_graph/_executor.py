"""Runs PyTorch's operations in a program. It implements the `Executor` protocol."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from headrace import _native
from headrace.torch import _memory
from headrace.torch._graph import _autograd_order
from headrace.torch._graph._recorder import Recorder
from headrace.torch._state._rng import Rng

T = TypeVar("T")

recorder = Recorder


def performer(fn: Callable[[], T], device: str, tensors: Sequence[Any]) -> Callable[[int], T]:
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocasts = [
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in (("cpu", "cuda") if _is_gpu(device) else ("cpu",))
    ]
    caches = torch.is_autocast_cache_enabled()

    if grad and device == "cpu":
        fn = _autograd_order.numbered(fn)

    leaves = [each for each in tensors if _has_gradient(each) and each.is_cuda]

    def perform(stream: int) -> T:
        with contextlib.ExitStack() as stack:
            if _is_gpu(device):
                current = _memory.stream_at(device, stream)
                stack.enter_context(torch.cuda.stream(current))
                _keep_gradients(leaves, current)
            if inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(inference))
            if grad != torch.is_grad_enabled():
                stack.enter_context(torch.set_grad_enabled(grad))
            for kind, enabled, dtype in autocasts:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, caches))
                    # A cached cast from another stream, or from outside a graph, is unsafe here.
                    torch.clear_autocast_cache()
                    stack.callback(torch.clear_autocast_cache)
            return fn()

    return perform


def _has_gradient(item: Any) -> bool:
    return isinstance(item, Tensor) and item.requires_grad and item.is_leaf


def _keep_gradients(leaves: list[Tensor], stream: torch.cuda.Stream) -> None:
    """Records that `stream` uses the gradients, so `zero_grad` cannot free them for reuse early."""
    for leaf in leaves:
        if (gradient := leaf.grad) is not None and not gradient.is_sparse:
            gradient.record_stream(stream)


def implied_by(item: Any) -> list[int]:
    found = [item.grad] if _has_gradient(item) else []
    if isinstance(item, torch.optim.Optimizer):
        found = [value for state in item.state.values() for value in state.values()]
    tensors = (_memory.local(each) for each in found if isinstance(each, Tensor))
    return [
        each.data_ptr() for each in tensors if each.numel() and not _memory.unsupported_reason(each)
    ]


def current_stream(device: str) -> _native.Stream | None:
    return _memory.current_stream(device) if _is_gpu(device) else None


def _is_gpu(device: str) -> bool:
    return device.startswith(("cuda:", "hip:"))


def members(item: Any) -> list[Any] | None:
    if isinstance(item, torch.nn.Module):
        return [*item.parameters(), *item.buffers()]
    if isinstance(item, torch.optim.Optimizer):
        return [parameter for group in item.param_groups for parameter in group["params"]]
    if isinstance(item, Tensor):
        local = _memory.local(item)
        return None if local is item else [local]
    if torch.distributed.is_available() and isinstance(item, torch.distributed.ProcessGroup):
        own = getattr(item, "group", None)
        return [] if own is None else [own]
    return None


def is_generator(item: Any) -> bool:
    return isinstance(item, torch.Generator | Rng)


def is_default_generator(item: Any) -> bool:
    return item is torch.default_generator or isinstance(item, Rng)


def default_generator_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


@contextlib.contextmanager
def default_draws_undone() -> Iterator[None]:
    torch.cuda.init()
    state = Rng().state_dict()
    try:
        yield
    finally:
        Rng().load_state_dict(state)
