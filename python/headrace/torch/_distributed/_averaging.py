"""Connects PyTorch's gradient hooks to the reducer in `headrace._distributed._averaging`."""

import functools
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from headrace import _native
from headrace._distributed import _averaging
from headrace._distributed._averaging import REPEATED, SPARSE
from headrace._distributed._group import Group
from headrace._framework import _frameworks
from headrace.torch import _compat, _memory
from headrace.torch._distributed import _backward, _sparse


def reducer_of(parameter: Parameter) -> "GradientReducer | None":
    hooks = (_compat.gradient_hooks(parameter) or {}).values()
    return next((hook.reducer for hook in hooks if isinstance(hook, _Hook)), None)


class GradientReducer(_averaging.GradientReducer):
    """Averages the gradients of PyTorch parameters, whose hooks keep this object alive."""

    _begun: ClassVar[dict[int, _averaging.GradientReducer]] = {}

    def __init__(
        self,
        group: Group,
        parameters: dict[str, Parameter],
        sparse: Collection[int],
        bucket_bytes: int,
    ) -> None:
        self._buckets: list[Tensor] = []
        allocate = functools.partial(_allocate, self._buckets)
        super().__init__(group, parameters, sparse, bucket_bytes, allocate, _ACCESS)
        self._handles = [each for index in range(len(parameters)) for each in self._hook(index)]

    def retire(self) -> None:
        for handle in self._handles:
            handle.remove()
        super().retire()

    def _hook(self, index: int) -> list[Any]:
        parameter = self.parameters[index]
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)  # A frozen parameter accepts no hook.
        before = _Hook(self.hooks.before_accumulation, index)
        # Only this hook refers to the reducer, since the collector cannot see through the other.
        before.reducer = self
        handles = [
            parameter.register_hook(before),
            parameter.register_post_accumulate_grad_hook(_Hook(self.hooks.accumulated, index)),
        ]
        parameter.requires_grad_(trainable)
        return handles

    def _finish_after_backward(self) -> None:
        _backward.call_at_end(self.finish_all)

    def _backward_is_running(self) -> bool:
        return _backward.is_running()

    def _finish(self) -> None:
        with torch.no_grad():
            super()._finish()

    def values(self) -> _native.Views:
        return _memory.peek(self.parameters)

    def dense_gradient(self, index: int) -> Any:
        gradient = self.parameters[index].grad
        is_dense = gradient is not None and gradient.layout is torch.strided
        return gradient.resolve_conj() if is_dense else None

    def _sparse_gradient(self, index: int) -> Any:
        gradient = self.parameters[index].grad
        return None if gradient is None or gradient.layout is torch.strided else gradient

    def _set_gradient(self, parameter: Parameter, gradient: Tensor | None) -> None:
        parameter.grad = gradient

    def _add_extras(
        self, index: int, total: Tensor | None, notes: int, own: Tensor | None
    ) -> Tensor | None:
        parameter = self.parameters[index]
        dense, sparse = (own, None) if own is None or own.layout is torch.strided else (None, own)
        if notes & REPEATED and total is not None:
            rest = torch.zeros_like(total) if dense is None else dense
            total += self._group.all_reduce(rest, "avg").result()
        if notes & SPARSE:
            average = _sparse.all_reduce(self._group, sparse, parameter) / self._group.size
            total = average if total is None else total.add_(average)
        return total

    def new_view(self, index: int) -> Tensor:
        number, offset, strides = self.hooks.place(index)
        bucket, shape = self._buckets[number], self.parameters[index].shape
        return bucket.new_empty(0).set_(bucket.untyped_storage(), offset, shape, strides)


class _Hook(functools.partial[None]):
    __torch_unserializable__ = True  # This makes pickling leave the hook out, with no warning.
    reducer: GradientReducer


def _stream_getter(device: str) -> Callable[[], int]:
    return functools.partial(_compat.current_stream_handle, int(device.partition(":")[2]))


# None of the functions that the hooks call has a Python frame.
_GRAD: Any = Tensor.grad
_ACCESS = _native.GradientAccess(_GRAD.__get__, _GRAD.__set__, _stream_getter, reuses_views=True)


def _allocate(buckets: list[Tensor], dtype: str, count: int, device: str) -> _native.Views:
    device = _memory.torch_name(device)
    buckets.append(torch.empty(count, dtype=_memory.DTYPES[dtype], device=device))
    if not buckets[-1].is_cpu:
        # The allocator may have reused memory that the current stream is still working in.
        torch.cuda.current_stream(device).synchronize()
    return _frameworks.describe(buckets[-1:])[0]
