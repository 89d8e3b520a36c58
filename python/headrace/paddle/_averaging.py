"""Connects Paddle's gradient hooks to the reducer in `headrace._distributed._averaging`."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import paddle
from paddle import Tensor

from headrace import _native
from headrace._distributed import _averaging
from headrace._distributed._group import Group
from headrace._framework import _frameworks
from headrace.paddle import _backward, _compat, _devices, _memory


class _Hooks:
    """The hooks of one parameter. Paddle cannot remove them, so each new reducer reuses them."""

    def __init__(self, parameter: Tensor) -> None:
        # The reference is weak, since the collector cannot see a cycle through a hook.
        self.reducer: Callable[[], GradientReducer | None] = lambda: None
        self.index = 0
        # A frozen parameter accepts no hook.
        frozen, parameter.stop_gradient = parameter.stop_gradient, False
        parameter.register_hook(lambda _: self._call(_native.GradientHooks.before_accumulation))
        _compat.add_post_accumulation_hook(
            parameter, lambda: self._call(_native.GradientHooks.accumulated)
        )
        parameter.stop_gradient = frozen

    def _call(self, method: Callable[[_native.GradientHooks, int, None], None]) -> None:
        if _backward.is_running() and (reducer := self.reducer()):
            _backward.in_hook(method, reducer.hooks, self.index, None)


_hooks: dict[int, _Hooks] = {}  # The keys are the ids of the parameters.


def _hooks_of(parameter: Tensor) -> _Hooks:
    if id(parameter) not in _hooks:
        _hooks[id(parameter)] = _Hooks(parameter)
        weakref.finalize(parameter, _hooks.pop, id(parameter))
    return _hooks[id(parameter)]


def reducer_of(parameter: Tensor) -> "GradientReducer | None":
    return _hooks[id(parameter)].reducer() if id(parameter) in _hooks else None


class GradientReducer(_averaging.GradientReducer):
    _begun: ClassVar[dict[int, _averaging.GradientReducer]] = {}

    def __init__(self, group: Group, parameters: dict[str, Tensor], bucket_bytes: int) -> None:
        self._buckets: list[Tensor] = []
        allocate = functools.partial(_allocate, self._buckets)
        access = _native.GradientAccess(
            _dense_gradient_of, self._set_gradient, _stream_getter, reuses_views=False
        )
        super().__init__(group, parameters, (), bucket_bytes, allocate, access)
        _backward.watch()
        for index, parameter in enumerate(self.parameters):
            hooks = _hooks_of(parameter)
            hooks.reducer, hooks.index = weakref.ref(self), index

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles as an empty list, so that a copy of the wrapped layer is a plain layer."""
        return list, ()

    def retire(self) -> None:
        for parameter in self.parameters:
            if reducer_of(parameter) is self:
                _hooks_of(parameter).reducer = lambda: None
        super().retire()

    def _finish_after_backward(self) -> None:
        _backward.call_at_end(self.finish_all)

    def _backward_is_running(self) -> bool:
        return _backward.is_running()

    def values(self) -> _native.Views:
        return _frameworks.describe(self.parameters)[0]

    def dense_gradient(self, index: int) -> Any:
        return _dense_gradient_of(self.parameters[index])

    @staticmethod
    def _set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            _compat.set_gradient(parameter, gradient)
            # After `clear_grad`, the next gradient would replace this one, and not be added to it.
            _compat.mark_gradient_filled(parameter)
        elif _compat.gradient_of(parameter) is not None:
            parameter.clear_gradient(False)

    def new_view(self, index: int) -> Tensor:
        """Returns a new view each time, since dropping a gradient empties its tensor."""
        number, offset, _ = self.hooks.place(index)
        shape = list(self.parameters[index].shape)
        if 0 in shape:
            return _memory.empty(self.parameters[index], shape)
        bucket = self._buckets[number].get_tensor()
        view = _compat.flat_slice(bucket, offset, offset + math.prod(shape))
        _compat.set_shape(view, shape)
        return _memory.tensor_over(view)

    def _add_extras(self, _index: int, total: Any, _notes: int, own: Any) -> Any:
        if total is None:
            return None
        with paddle.no_grad():
            rest = paddle.zeros_like(total) if own is None else own
            return total.add_(self._group.all_reduce(rest, "avg").result())


def _dense_gradient_of(parameter: Tensor) -> Any:
    gradient = _compat.gradient_of(parameter)
    if gradient is None:
        return None
    if not gradient.is_selected_rows():
        return _memory.alias(gradient)
    if not (rows := gradient.rows()):
        return None
    with paddle.no_grad():
        values, indices = _compat.selected_rows_values(gradient), paddle.to_tensor(rows)
        return paddle.zeros_like(parameter).index_add_(indices, 0, values)


def _stream_getter(device: str) -> Callable[[], int]:
    return lambda: _devices.current_stream(device).handle


def _allocate(buckets: list[Tensor], dtype: str, count: int, device: str) -> _native.Views:
    buckets.append(_memory.new([count], _memory.DTYPES[dtype], device))
    if device != _devices.HOST:
        # The allocator may have reused memory that the current stream is still working in.
        paddle.device.current_stream(_devices.place_of(device)).synchronize()
    return _frameworks.describe(buckets[-1:])[0]
