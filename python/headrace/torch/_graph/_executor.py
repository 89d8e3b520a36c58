"""Runs PyTorch's operations in a program. It implements the `Executor` protocol."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from headrace import _native
from headrace.torch import _compat, _memory
from headrace.torch._graph import _probes
from headrace.torch._graph._recorder import Recorder
from headrace.torch._state._rng import Rng

T = TypeVar("T")

recorder = Recorder
default_generator_memory = _probes.default_generator_memory


class Modes(NamedTuple):
    """Implements the `Modes` protocol. Autocast is off, and `performer` turns it on."""

    grad: bool
    inference: bool
    device_types: tuple[str, ...]

    def probes(self) -> list[tuple[Callable[[], bool], bool]]:
        return [
            (torch.is_grad_enabled, self.grad),
            (torch.is_inference_mode_enabled, self.inference),
            (_compat.is_any_autocast_enabled, False),
        ]

    def enter(self, stack: contextlib.ExitStack) -> None:
        if self.inference != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(self.inference))
        if self.grad != torch.is_grad_enabled():
            stack.enter_context(torch.set_grad_enabled(self.grad))
        for kind in filter(torch.is_autocast_enabled, self.device_types):
            stack.enter_context(torch.autocast(kind, enabled=False))

    def thread_set_ups(self) -> list[Callable[[], object]]:
        # OpenMP and MKL keep the count of `torch.set_num_threads` for each thread.
        return [torch.init_num_threads] if self.device_types == ("cpu",) else []

    def runs_concurrently(self) -> bool:
        return True


def present_modes(device: str) -> Modes:
    return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), _device_types(device))


def node_counter() -> _native.ThreadCounter | None:
    return _probes.node_counter() if torch.is_grad_enabled() else None


def performer(
    fn: Callable[[], T], device: str, tensors: Sequence[Any]
) -> Callable[[int], T] | None:
    autocasts = _compat.is_any_autocast_enabled()
    kinds = list(filter(torch.is_autocast_enabled, _device_types(device))) if autocasts else []
    for kind in kinds:
        fn = _under_present_autocast(fn, kind)
    if not _is_gpu(device):
        return (lambda _stream: fn()) if kinds else None

    leaves = [each for each in tensors if _has_gradient(each) and each.is_cuda]

    def perform(stream: int) -> T:
        current = _memory.stream_at(device, stream)
        with torch.cuda.stream(current):
            _keep_gradients(leaves, current)
            return fn()

    return perform


def _device_types(device: str) -> tuple[str, ...]:
    return ("cpu", "cuda") if _is_gpu(device) else ("cpu",)


def _under_present_autocast(fn: Callable[[], T], kind: str) -> Callable[[], T]:
    dtype, caches = torch.get_autocast_dtype(kind), torch.is_autocast_cache_enabled()

    def call() -> T:
        with torch.autocast(kind, dtype, True, caches):
            # A cached cast from another stream, or from outside a graph, is unsafe here.
            torch.clear_autocast_cache()
            try:
                return fn()
            finally:
                torch.clear_autocast_cache()

    return call


def _has_gradient(item: Any) -> bool:
    return isinstance(item, Tensor) and item.requires_grad and item.is_leaf


def _keep_gradients(leaves: list[Tensor], stream: torch.cuda.Stream) -> None:
    """Records that `stream` uses the gradients, so `zero_grad` cannot free them for reuse early."""
    for leaf in leaves:
        if (gradient := leaf.grad) is not None and not gradient.is_sparse:
            gradient.record_stream(stream)


def implied_by(item: Any) -> list[int]:
    if _has_gradient(item):
        found = [item.grad]
    elif isinstance(item, torch.optim.Optimizer):
        found = [value for state in item.state.values() for value in state.values()]
    else:
        return []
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


@contextlib.contextmanager
def default_draws_undone() -> Iterator[None]:
    torch.cuda.init()
    state = Rng().state_dict()
    try:
        yield
    finally:
        Rng().load_state_dict(state)
