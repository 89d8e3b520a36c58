"""Write guards, which let a host tensor be copied after `save` has returned.

PyTorch calls a storage's guard before it gives out a writable pointer, and the guard then copies
the bytes aside for the save. The tensor itself never moves. A pointer that was given out earlier
would get past the guard, so a tensor that may have such an alias is copied at the call.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from headrace import _native
from headrace.torch import _compat, _storage

# Below this size, copying at the call takes less time than guarding.
SMALLEST_BYTES = 64 << 10


def guard(
    aliases: Sequence[Tensor], views: _native.Views, holders: Mapping[int, int], own_views: int
) -> bool:
    """Guards a storage that `views` describes, or returns False if it must be copied at the call.

    `aliases` are the known tensors of that storage. `holders` counts the references to each, by its
    id, and `own_views` the other views of the storage, that are known to be harmless.
    """
    offsets = _storage.offsets()
    if offsets is None or not works() or _may_be_exported(aliases, holders, own_views):
        return False
    return offsets.guard(views, aliases[0].untyped_storage())


def _may_be_exported(aliases: Sequence[Tensor], holders: Mapping[int, int], views: int) -> bool:
    storage, size = aliases[0].untyped_storage(), aliases[0].nbytes
    # `.numpy()` makes the storage unresizable for good. Any other view may be that of a DLPack
    # export, and shows in the use count, of which `storage` has one. A storage that is larger than
    # the tensor and its padding is refused too, since any write would copy all of it.
    return (
        not storage.resizable()
        or not size <= storage.nbytes() <= (2 if views else 1) * size
        or _compat.storage_use_count(_compat.storage_id(storage)) != 1 + len(aliases) + views
        or any(_has_unknown_holder(each, holders.get(id(each), 0)) for each in aliases)
    )


def _has_unknown_holder(tensor: Tensor, holders: int) -> bool:
    if _compat.tensor_use_count(tensor) == 1:
        return False
    if not (tensor.requires_grad and tensor.is_leaf) or torch.is_inference_mode_enabled():
        return True
    # The last loss keeps the node that accumulates this gradient, and that node keeps the tensor.
    # Make sure that the node exists, so that it is known to be one of the holders.
    _node = torch.autograd.graph.get_gradient_edge(tensor)
    return bool(_compat.tensor_use_count(tensor) != 2 + holders)


@functools.cache
def works() -> bool:
    """Whether write guards work in this release. Each private behaviour is tried once."""
    offsets = _storage.offsets()
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            return offsets is not None and _sees_writes(offsets) and _sees_aliases()
    except (AttributeError, RuntimeError, TypeError):
        return False


def _sees_writes(offsets: _native.StorageOffsets) -> bool:
    """Checks that a storage takes one guard at a time, and that a write calls and removes it."""
    tensor = torch.zeros(16)
    first, second = _native.Views(), _native.Views()
    storage = tensor.untyped_storage()
    if not offsets.guard(first, storage) or offsets.guard(second, storage):
        return False
    tensor.data.add_(1)
    return offsets.guard(second, storage)


def _sees_aliases() -> bool:
    """Checks that `_may_be_exported` detects each way of exporting a tensor."""
    exports = (Tensor.numpy, Tensor.detach, np.from_dlpack, to_dlpack)
    for export in exports:
        tensor = torch.zeros(16)
        _alias = export(tensor)
        if not _may_be_exported([tensor], {}, 0):
            return False
    return not _may_be_exported([torch.zeros(16)], {}, 0)
