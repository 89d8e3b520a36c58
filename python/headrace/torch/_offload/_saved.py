"""What autograd keeps in place of a saved tensor. Under hooks it no longer checks for writes."""

from typing import Any

import torch
from torch import Tensor

from headrace.torch import _compat, _dtensor
from headrace.torch._offload._pass import SavedStorage


class Kept:
    """A tensor that stays where it is."""

    __slots__ = ("alias", "version")

    def __init__(self, tensor: Tensor) -> None:
        # An alias shares the version counter, and makes no cycle with the node that saved it. A
        # leaf needs none, and so follows a change of its `data`, as it does with no hooks.
        self.alias = tensor if tensor.is_leaf else tensor.detach()
        self.version = _compat.version_of(tensor)

    def unpack(self) -> Tensor:
        self._check_version()
        return self.alias

    def _check_version(self, shape: torch.Size | None = None) -> None:
        if (now := _compat.version_of(self.alias)) != self.version:
            shape = shape or (torch.Size() if self.alias.is_nested else self.alias.shape)
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{self.alias.dtype} {list(shape)}] is at version {now}; "
                f"expected version {self.version} instead. To find the operation, run without "
                "offload_activations and with torch.autograd.set_detect_anomaly(True)."
            )


class Movable(Kept):
    """A view of memory that may leave the device. It comes back with the same strides."""

    __slots__ = ("memory", "place")

    def __init__(self, tensor: Tensor, memory: SavedStorage) -> None:
        super().__init__(tensor.detach())
        self.alias.data = tensor.new_empty(0)  # This keeps the version counter, but no memory.
        self.memory = memory
        self.place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def unpack(self) -> Tensor:
        self._check_version(self.place[1])
        tensor = self.alias.detach()
        tensor.data = tensor.new_empty(0).set_(self.memory.owner.use(self.memory), *self.place)
        return tensor


class Sharded(Kept):
    """A DTensor whose local piece may leave the device."""

    __slots__ = ("piece",)

    def __init__(self, tensor: Any, piece: Kept) -> None:
        super().__init__(tensor.detach())
        setattr(self.alias, _compat.LOCAL_TENSOR, _compat.local_tensor(tensor).new_empty(0))
        self.piece = piece

    def unpack(self) -> Tensor:
        self._check_version()
        whole: Tensor = _dtensor.wrapped([self.piece.unpack()], [_compat.spec_of(self.alias)])[0]
        return whole
