"""Describes Paddle's tensors to the runtime, and allocates them. It implements `Tensors`."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from headrace import _native
from headrace._base._errors import UsageError
from headrace._framework._frameworks import Description
from headrace.paddle import _compat, _devices
from headrace.paddle._compat import core

DTYPES = {
    "BOOL": paddle.bool,
    "U8": paddle.uint8,
    **{f"I{bits}": getattr(paddle, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(paddle, f"float{bits}") for bits in (16, 32, 64)},
    **{f"C{bits}": getattr(paddle, f"complex{bits}") for bits in (64, 128)},
    "BF16": paddle.bfloat16,
    "F8_E4M3": paddle.float8_e4m3fn,
    "F8_E5M2": paddle.float8_e5m2,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CPU = paddle.CPUPlace()


def unsupported_reason(tensor: Tensor) -> str | None:
    """Says why a tensor's elements cannot be accessed in place, or returns None if they can.

    The reason completes the sentence "the tensor is ...".
    """
    if not tensor.is_dense():
        return "distributed" if tensor.is_dist() else "sparse"
    if tensor.dtype not in _NAMES:
        return f"of {tensor.dtype}, which is not supported"
    if not _compat.is_initialized(tensor) and 0 not in tensor.shape:
        return "not initialized"
    return None


def device_of(tensor: Tensor) -> str:
    return _devices.name_of(tensor.place)


def reader(_kind: type[Tensor]) -> _native.TensorReader:
    hooks = _native.TensorHooks(describe, _allocation, note_write, empty, empty_like)
    table = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    # DLPack has no names for the places of XPUs and custom devices.
    if table is None or paddle.is_compiled_with_xpu() or core.get_all_custom_device_type():
        return _native.TensorReader(hooks)
    return _native.ExchangeReader(hooks, _native.Exchange(table), Tensor.is_dense)


def describe(tensor: Tensor, _writable: bool) -> Description:
    if reason := unsupported_reason(tensor):
        raise UsageError(f"cannot copy a tensor that is {reason}")
    shape, strides = tuple(tensor.shape), tuple(tensor.strides)
    device = _devices.native(device_of(tensor))
    # An XPU's runtime cannot be asked what is pinned.
    pinned = paddle.is_compiled_with_xpu() and tensor.place.is_xpu_pinned_place()
    return tensor, (tensor.data_ptr(), _NAMES[tensor.dtype], shape, strides, device), pinned


def _allocation(tensor: Tensor) -> Any:
    """Returns an owner of the memory. A detached tensor would lose it with the original."""
    if not _compat.is_initialized(tensor):
        return None
    holder = core.DenseTensor()
    _compat.share_memory(holder, tensor.get_tensor())
    return holder


def alias(tensor: Tensor) -> Tensor:
    """Returns a tensor that shares this one's memory, and keeps it if the original lets it go."""
    return tensor_over(tensor.get_tensor())


def tensor_over(dense: Any) -> Tensor:
    """Returns a new tensor with the memory, place, dtype and shape of a `DenseTensor`."""
    tensor = _compat.empty([0], paddle.float32, _CPU)  # `Tensor()` is several times slower.
    _compat.share_memory(tensor.get_tensor(), dense)
    return tensor


def aliases(_tensors: Sequence[Tensor]) -> list[Tensor]:
    return []


def note_write(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_dense():
            _compat.bump_version(tensor)


def new(shape: Sequence[int], dtype: Any, device: str, source: str = _devices.HOST) -> Tensor:
    """Allocates a tensor. A host tensor is pinned if the device `source` is going to fill it."""
    if device != _devices.HOST or not _devices.has_pinned_memory(source):
        return _compat.empty(list(shape), dtype, _devices.place_of(device))
    reservation = _native.Reservation(math.prod(shape) * core.size_of_dtype(dtype))
    tensor = paddle.empty(list(shape), dtype, device=_devices.place_of(source), pin_memory=True)
    tensor._headrace_reservation = reservation
    return tensor


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    return new(shape, like.dtype, device_of(like))


def empty_like(tensors: list[Tensor], _size: int, device: str) -> list[Tensor]:
    return [new(each.shape, each.dtype, device, device_of(each)) for each in tensors]
