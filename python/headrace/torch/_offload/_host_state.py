"""The tensors of an optimizer's state while they are on the host."""

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, ItemsView, Iterator, Sequence, ValuesView
from typing import Any

import torch
from torch import Tensor

from headrace import _native
from headrace._base._errors import OutOfMemoryError
from headrace.torch import _compat, _dtensor, _memory
from headrace.torch._offload import _copies

# A slot is a dict or a list, and a key of it.
Slot = tuple[Any, Any]

ATTRIBUTE = "_headrace_offload"  # An offloaded optimizer has its `StreamedStep` under this name.

# This has the id of each storage that holds offloaded state.
_homes: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


def is_offloaded(tensor: Tensor) -> bool:
    """Whether a plain host tensor stands for one on a device."""
    return bool(_homes) and _compat.storage_id(tensor.untyped_storage()) in _homes


def new_home(like: Tensor, device: torch.device) -> Tensor:
    """Allocates pinned memory for a dense tensor, with the same strides."""
    buffer = _pinned_buffer(like.nbytes, _copies.native_device(device))
    storage = _copies.first_bytes(buffer, like.nbytes).untyped_storage()
    _homes[_compat.storage_id(storage)] = storage
    return laid_out_as(like, storage)


def _pinned_buffer(size: int, device: _native.Device) -> _native.HostBuffer:
    # Activations that the device has yet to fetch may hold the budget. The first wait lets those
    # copies end, and the second drops the buffers that they have held.
    for _ in range(2):
        with contextlib.suppress(OutOfMemoryError):
            return _native.HostBuffer(size, device)
        _native.wait_for_current_streams()
    try:
        return _native.HostBuffer(size, device)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"cannot offload the optimizer's state: {error}; raise the budget with "
            "headrace.set_pinned_budget"
        ) from None


def host_copy(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copies a tensor, or a DTensor's piece, into memory that is pinned for `device`."""
    piece = _memory.local(tensor)
    home = new_home(torch.empty_like(piece, dtype=dtype, device="meta"), device).copy_(piece)
    return home if piece is tensor else _dtensor.with_piece(tensor, home)


def keeps_on_host(optimizer: Any, parameter: Tensor, shape: Sequence[int], itemsize: int) -> bool:
    """Whether the optimizer is offloaded, and would keep such a tensor of state on the host."""
    streamed = vars(optimizer).get(ATTRIBUTE)
    if streamed is None or not streamed.moves(parameter) or _memory.local(parameter).numel() == 0:
        return False
    return len(shape) > 0 and bool(math.prod(shape) * itemsize >= streamed.min_bytes)


def laid_out_as(like: Tensor, storage: torch.UntypedStorage) -> Tensor:
    """Returns a tensor on `storage` that can be updated outside inference mode too."""
    with torch.inference_mode(False):
        tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
        return tensor.set_(storage, 0, like.shape, like.stride())


def have_same_layout(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.shape, first.stride()) == (
        second.dtype,
        second.shape,
        second.stride(),
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one run of memory, in any order of the axes."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(axes).is_contiguous()


def is_worth_moving(value: Any, min_bytes: int) -> bool:
    """Whether it is a large tensor that can be copied. A DTensor counts with its whole size."""
    if not isinstance(value, Tensor) or _memory.unsupported_reason(piece := _memory.local(value)):
        return False
    is_large = value.ndim > 0 and value.numel() * value.itemsize >= min_bytes
    return is_large and type(piece) is Tensor and piece.numel() > 0 and not value.requires_grad


def tensor_slots(state: Any) -> Iterator[tuple[Any, Slot]]:
    """Yields the slot of each tensor in one parameter's state, with its key in that state."""

    def within(container: Any, key: Any) -> Iterator[Slot]:
        value = container[key]
        if isinstance(value, Tensor):
            yield container, key
        elif isinstance(value, dict | list):
            for inner in list(value) if isinstance(value, dict) else range(len(value)):
                yield from within(value, inner)

    for name in list(state) if isinstance(state, dict) else ():
        for slot in within(state, name):
            yield name, slot


def piece_in(slot: Slot) -> Tensor:
    piece: Tensor = _memory.local(slot[0][slot[1]])
    return piece


def put(slot: Slot, piece: Tensor) -> None:
    """Replaces the tensor in a slot, or its local piece if it is a DTensor."""
    container, key = slot
    if _dtensor.is_dtensor(old := container[key]):
        piece = _dtensor.wrapped([piece], [_compat.spec_of(old)])[0]
    container[key] = piece


class WatchedState(collections.defaultdict[Any, Any]):
    """An optimizer's `state`, which calls `before_access` before it gives out any value.

    A loop over it calls `after_visit` as it leaves each item. Resuming code often moves all state
    to the device in such a loop, and the device may have room for only a part.
    """

    before_access: Callable[[], None]
    after_visit: Callable[[Any, Any], None]

    def items(self) -> Any:
        self.before_access()
        return _Items(self)

    def values(self) -> Any:
        self.before_access()
        return _Values(self)

    def visit(self) -> Iterator[tuple[Any, Any]]:
        self.before_access()
        for key, value in dict.items(self):
            yield key, value
            self.after_visit(key, dict.get(self, key))  # The loop may have replaced the value.

    def __reduce__(self) -> Any:
        return collections.defaultdict, (self.default_factory,), None, None, iter(self.items())

    def copy(self) -> Any:
        return collections.defaultdict(self.default_factory, self.items())

    __copy__ = copy


class _Items(ItemsView[Any, Any]):
    _mapping: WatchedState

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping.visit()


class _Values(ValuesView[Any]):
    _mapping: WatchedState

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.visit())


def _watched(name: str) -> Callable[..., Any]:
    method = getattr(collections.defaultdict, name)

    def watched(self: WatchedState, *args: Any) -> Any:
        self.before_access()
        return method(self, *args)

    return watched


# With its own `__iter__`, it is read through these by `dict(state)` too.
_READERS = "__getitem__ __iter__ __repr__ get pop popitem setdefault"
for _name in _READERS.split():
    setattr(WatchedState, _name, _watched(_name))
