"""Describes PyTorch's tensors, devices and streams to the runtime, and allocates tensors.

This module implements the `Tensors` and `Streams` protocols of `headrace._framework`.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace import _native
from headrace._base._errors import DeviceError, UsageError
from headrace._framework._frameworks import Allocated, Description
from headrace.torch import _compat, _dtensor, _storage

DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"C{bits}": getattr(torch, f"complex{bits}") for bits in (32, 64, 128)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F4X2": torch.float4_e2m1fn_x2,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Results of one offload share an allocation if they are no larger than this on average.
_PACKED_BYTES = 1 << 20

# A replay overwrites one of these outputs of a graph as soon as nothing else refers to it.
GRAPH_STORAGES: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

_CPU = torch.device("cpu")
_EXCHANGE = _native.Exchange(Tensor.__dlpack_c_exchange_api__)

_dtype = operator.attrgetter("dtype")
_shape = operator.attrgetter("shape")


@functools.cache
def is_wrapper(kind: type[Tensor]) -> bool:
    """Whether tensors of this class may keep their elements somewhere else, as a DTensor does."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def local(tensor: Any) -> Any:
    """Returns this rank's piece of a DTensor, and any other value unchanged."""
    return getattr(tensor, _compat.LOCAL_TENSOR, tensor)


def unsupported_reason(tensor: Tensor) -> str | None:
    """Says why a tensor's elements cannot be accessed in place, or returns None if they can.

    The reason completes the sentence "the tensor is ...".
    """
    if is_wrapper(type(tensor)):
        return f"a {type(tensor).__name__}, which is not supported"
    if torch.nn.parameter.is_lazy(tensor):
        return "not initialized yet"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "sparse or nested"
    if tensor.dtype not in DTYPE_NAMES:
        return f"of {tensor.dtype}, which is not supported"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"on {tensor.device}, which is not supported"
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated or negated view"
    return None


@functools.cache
def _native_device(device: torch.device) -> _native.Device:
    if device.type == "cuda" and torch.version.hip:
        return _native.Device(f"hip:{device.index or 0}")
    return _native.Device("cpu" if device.type == "cpu" else str(device))


@functools.cache
def torch_name(name: str) -> str:
    """Returns PyTorch's name for one of our devices. Its ROCm build calls AMD's GPUs "cuda"."""
    return name.replace("hip", "cuda", 1) if torch.version.hip else name


@functools.cache
def _torch_device(name: str) -> torch.device:
    return torch.device(torch_name(name))


def reader(kind: type[Tensor]) -> _native.TensorReader:
    is_plain = kind in {Tensor, torch.nn.Parameter}
    hooks = _native.TensorHooks(
        describe,
        Tensor.untyped_storage,
        _compat.increment_version,
        Tensor.new_empty if is_plain else empty,  # `new_empty` would keep a subclass.
        empty_like,
    )
    if (storage := _storage.offsets()) is None:
        return _native.TensorReader(hooks)
    is_unusual = is_wrapper(kind) or issubclass(
        kind, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer
    )
    fields = None if is_unusual else _storage.tensor_offsets()
    return _native.TorchReader(hooks, _EXCHANGE, Tensor.data_ptr, storage, fields)


def describe(tensor: Tensor, _writable: bool) -> Description:
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()  # type: ignore[attr-defined]
    if reason := unsupported_reason(tensor):
        raise UsageError(f"cannot copy a tensor that is {reason}")
    # Asking for a writable address ends any lazy clone, and tells a save's guard of the write.
    address, device = tensor.data_ptr(), _native_device(tensor.device)
    dtype = DTYPE_NAMES[tensor.dtype]
    return tensor, (address, dtype, tensor.shape, tensor.stride(), device), False


def peek(tensors: Sequence[Tensor]) -> _native.Views:
    """Returns views for immediate reading. Unlike `describe`, it leaves write guards in place."""
    views = _native.Views()
    rows = [
        (
            _compat.storage_address(each) + each.storage_offset() * each.itemsize,
            DTYPE_NAMES[each.dtype],
            each.shape,
            each.stride(),
            _native_device(each.device),
        )
        for each in tensors
    ]
    views.extend(rows, False, list(map(Tensor.untyped_storage, tensors)))
    return views


def extent(tensor: Tensor) -> tuple[Any, ...] | None:
    """Returns a key that a tensor shares with its aliases, or None if the tensor is unsupported."""
    if unsupported_reason(tensor):
        return None
    storage = _compat.storage_id(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def places(tensors: Sequence[Tensor]) -> list[Any]:
    """Returns a value for each tensor that changes with its address, shape or strides."""
    return _EXCHANGE.places(list(tensors))


def aliases(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns an alias of each tensor, which keeps a save from putting a write guard on it.

    A program's operation may write through an address that it has kept, and a guard would miss
    that.
    """
    return list(map(Tensor.detach, tensors))


def note_write(tensors: Sequence[Tensor]) -> None:
    _compat.increment_version(tensors)


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def trainable_empty(
    shape: Sequence[int], dtype: torch.dtype, device: Any, like: Tensor | None = None
) -> Tensor:
    """Allocates a tensor that can be updated in place later, even if inference mode is on now."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return trainable_empty(shape, dtype, device, like)
    if like is not None and not torch.nn.parameter.is_lazy(like) and like.shape == shape:
        piece: Tensor = local(like)
        if is_wrapper(type(piece)):  # Its `empty_like` would not be a plain tensor.
            plain = torch.empty(piece.shape, dtype=dtype, device=device)
            return plain if piece is like else _dtensor.with_piece(like, plain)
        # Fused optimizer steps need the strides of `like`.
        return torch.empty_like(like, dtype=dtype, device=device)
    return torch.empty(shape, dtype=dtype, device=device)


def empty_like(tensors: list[Tensor], size: int, device: str) -> Allocated:
    if device != "cpu":
        target = _torch_device(device)
        return [torch.empty_like(tensor, device=target) for tensor in tensors]
    if tensors[0].is_cpu:
        return [torch.empty_like(tensor, device=_CPU) for tensor in tensors]

    count = len(tensors)
    if count > 1 and 0 < size <= count * _PACKED_BYTES:
        dtypes = set(map(_dtype, tensors))
        if len(dtypes) == 1:
            dtype = dtypes.pop()
            flat = make_pinned(size, torch.empty, size // dtype.itemsize, dtype=dtype)
            return flat, functools.partial(_split_packed, flat, list(map(_shape, tensors)))
    return [make_pinned(tensor.nbytes, torch.empty_like, tensor) for tensor in tensors]


def make_pinned(size: int, make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Calls `make` to allocate a pinned tensor, and counts its `size` bytes as pinned memory.

    PyTorch's allocator is used because it does not reuse memory during one of PyTorch's own copies.
    """
    # PyTorch's allocator rounds sizes up to a power of two.
    reservation = _native.Reservation(size and 1 << (size - 1).bit_length())
    tensor = make(*args, **kwargs, device="cpu", pin_memory=True)
    vars(tensor.untyped_storage())["_headrace_reservation"] = reservation
    return tensor


def _split_packed(flat: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """Splits `flat` into tensors that autograd treats as independent, and not as costlier views."""
    first = shapes[0]
    if first and shapes.count(first) == len(shapes):
        return list(flat.view(-1, *first[1:]).unsafe_split(first[0]))
    pieces = flat.unsafe_split_with_sizes([shape.numel() for shape in shapes])
    return [p if len(s) == 1 else p.view(s) for p, s in zip(pieces, shapes, strict=True)]


def device_name(device: Any) -> str:
    try:
        name = _name_if_definite(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"{device!r} is not a device; pass a torch.device, or a name such as 'cuda:0'"
        ) from error
    return name or _name_of_gpu(torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


@functools.lru_cache(maxsize=None, typed=True)
def _name_if_definite(device: Any) -> str | None:
    """Returns None for "cuda" with no index, which stands for the current device."""
    chosen = torch.device(torch_name(device) if isinstance(device, str) else device)
    is_definite = chosen.type != "cuda" or chosen.index is not None
    return _native_device(chosen).name if is_definite else None


@functools.cache
def _name_of_gpu(index: int) -> str:
    return _native_device(torch.device("cuda", index)).name


@functools.cache
def _borrowed(index: int, handle: int) -> _native.Stream:
    return _native.Stream.borrow(_native_device(torch.device("cuda", index)), handle)


def current_stream(device: str) -> _native.Stream:
    index = _index_of(device)
    return _borrowed(index, _compat.current_stream_handle(index))


@functools.cache
def _index_of(device: str) -> int:
    return int(device.partition(":")[2])


@functools.cache
def stream_at(device: str, handle: int) -> torch.cuda.Stream:
    if handle == 0:
        return torch.cuda.default_stream(torch_name(device))
    return torch.cuda.ExternalStream(handle, torch_name(device))


def segments() -> list[dict[str, Any]]:
    """Lists the memory that PyTorch has reserved on GPUs. Only its native allocator can say."""
    is_native = torch.cuda.get_allocator_backend() == "native"
    return torch.cuda.memory_snapshot() if is_native else []


def started_gpus() -> list[int]:
    """Returns the indices of the GPUs that have a context in this process."""
    if not torch.cuda.is_initialized():
        return []
    return list(filter(_compat.has_context, range(torch.cuda.device_count())))


def uses(device: str) -> bool:
    return device.startswith("hip" if torch.version.hip else "cuda") and torch.cuda.is_initialized()


def devices_in_use() -> list[str]:
    started = started_gpus()
    return list(filter(None, map(_gpu_name, started))) if started else []


@functools.cache
def _gpu_name(index: int) -> str | None:
    """Returns our name for a GPU, or None if our back end cannot open it, as with an old driver."""
    try:
        return _name_of_gpu(index)
    except DeviceError:
        return None


def stream_in_use() -> torch.cuda.Stream | None:
    """Returns the current CUDA stream, or None if the current device has no context yet.

    Asking for the stream of such a device would create a context, which takes device memory.
    """
    in_use = torch.cuda.is_initialized() and _compat.has_context(torch.cuda.current_device())
    return torch.cuda.current_stream() if in_use else None


def borrow(stream: Any) -> _native.Stream | None:
    if not isinstance(stream, torch.cuda.Stream):
        return None
    return _borrowed(stream.device_index, stream.cuda_stream)
