"""Translates the layouts of PyTorch's DTensors into the runtime's shardings.

A DTensor's spec holds its global shape, mesh and placements. Its piece is the part that this rank
holds.
"""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from headrace import _native
from headrace._base._errors import UsageError
from headrace._state import _sharding
from headrace._state._sharding import Index, LocalShards, Plain, local_parts, sharding
from headrace.torch import _compat

_MODULE = "torch.distributed.tensor"


class _CachedLayout(NamedTuple):
    evictor: object
    # These two show whether the spec has been modified since it was cached.
    meta: object
    placements: object
    local_shape: Index
    parts: LocalShards


# The caches are keyed by id, since comparing two specs or meshes takes longer than all the rest.
_specs: dict[int, _CachedLayout] = {}
_meshes: dict[int, tuple[object, _native.Mesh]] = {}


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(_MODULE), "DTensor", ()))


def parts_of(dtensor: Any) -> LocalShards:
    """Returns where this rank's piece lies in the whole tensor, and checks the piece's shape."""
    spec = _compat.spec_of(dtensor)
    cached = _specs.get(id(spec))
    if (
        cached is None
        or cached.meta is not spec.tensor_meta
        or cached.placements is not spec.placements
    ):
        cached = _cache_layout(spec)
    if (held := _compat.local_tensor(dtensor).shape) != cached.local_shape:
        _sharding.check_piece(held, sharding_of(spec), cached.parts.shape, dist.get_rank())
    return cached.parts


def sharding_of(spec: Any, within: Any = None) -> _native.Sharding:
    """Translates a spec into a sharding.

    If the spec's mesh is a slice of the mesh `within`, the sharding is over that larger mesh, and
    the tensor is replicated along its other axes.
    """
    plain = [_plain(placement, len(spec.shape)) for placement in spec.placements]
    order = _order_of(spec)
    if within is None:
        return sharding(_mesh_of(spec.mesh), tuple(plain), order)
    names = within.mesh_dim_names
    axes = [names.index(name) for name in spec.mesh.mesh_dim_names]
    by_axis = dict(zip(axes, plain, strict=True))
    if order is not None:
        order = _with_remaining_axes([axes[axis] for axis in order], len(names))
    return sharding(_mesh_of(within), tuple(map(by_axis.get, range(len(names)))), order)


def normalized(placements: Sequence[Any], dimensions: int) -> tuple[Any, ...]:
    """Returns the placements with negative dimensions made positive, as a spec needs them."""

    def normal(placement: Any) -> Any:
        plain = _plain(placement, dimensions)
        if not isinstance(plain, tuple) or placement.dim >= 0:
            return placement
        factor = {"split_factor": plain[1]} if hasattr(placement, "split_factor") else {}
        return type(placement)(plain[0], **factor)

    return tuple(map(normal, placements))


def unwrapped(tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the local pieces and the specs. A plain tensor is its own piece, with no spec."""
    specs = [_compat.spec_of(tensor) if is_dtensor(tensor) else None for tensor in tensors]
    pairs = zip(tensors, specs, strict=True)
    return [
        tensor if spec is None else _compat.local_tensor(tensor) for tensor, spec in pairs
    ], specs


def wrapped(pieces: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """Reverses `unwrapped`. Unlike `from_local`, it does not move a piece to the mesh's device."""
    make = sys.modules[_MODULE].DTensor
    pairs = zip(pieces, specs, strict=True)
    return [each if spec is None else make(each, spec, requires_grad=False) for each, spec in pairs]


def with_piece(dtensor: Any, piece: Any) -> Any:
    """Returns a DTensor with the shape and layout of `dtensor`, around another local piece."""
    spec = _compat.spec_of(dtensor)
    meta = type(spec.tensor_meta)(dtensor.shape, dtensor.stride(), piece.dtype)
    return wrapped([piece], [dataclasses.replace(spec, tensor_meta=meta)])[0]


def check_alike(outs: Sequence[Any], specs: Sequence[Any]) -> None:
    """Raises if the specs of destinations differ from those of their sources.

    Pieces of different layouts may have the same shape, so the copy itself would not notice.
    """
    for index, (out, spec) in enumerate(zip(outs, specs, strict=False)):
        if out is None or spec is None or out is spec:
            continue
        if (out.shape, out.mesh, out.placements, _order_of(out)) != (
            spec.shape,
            spec.mesh,
            spec.placements,
            _order_of(spec),
        ):
            raise UsageError(
                f"destination {index} is {out}, but its source is {spec}; "
                "headrace.torch.copy_to changes a layout"
            )


def _cache_layout(spec: Any) -> _CachedLayout:
    _sharding.refuse_terms(spec.placements)
    local_shape, parts = local_parts(sharding_of(spec), tuple(spec.shape), dist.get_rank())
    cached = _CachedLayout(
        _evict_with(spec, _specs), spec.tensor_meta, spec.placements, local_shape, parts
    )
    _specs[id(spec)] = cached
    return cached


def _evict_with(key: object, cache: dict[int, Any]) -> object:
    """Returns a weak reference that, while it lives, removes the entry of `key` when `key` dies."""
    return weakref.ref(key, functools.partial(cache.pop, id(key)))


def _mesh_of(mesh: Any) -> _native.Mesh:
    if id(mesh) not in _meshes:
        ranks = mesh.mesh
        native = _native.Mesh(ranks.shape, ranks.flatten().tolist())
        _meshes[id(mesh)] = _evict_with(mesh, _meshes), native
    return _meshes[id(mesh)][1]


def _order_of(spec: Any) -> Index | None:
    """Returns the order in which the mesh's axes split the tensor, or None if split factors do."""
    if getattr(spec, "use_strided_shard_as_shard_order", True):
        return None
    listed = [axis for entry in spec.shard_order or () for axis in entry.mesh_dims]
    return _with_remaining_axes(listed, len(spec.placements))


def _with_remaining_axes(axes: list[int], count: int) -> Index:
    return (*axes, *(axis for axis in range(count) if axis not in axes))


def _plain(placement: Any, dimensions: int) -> Plain:
    """Translates a placement. It refuses subclasses, whose meaning is unknown."""
    from torch.distributed.tensor import placement_types as kinds

    kind = type(placement)
    if kind is kinds.Replicate:
        return None
    if kind is kinds.Shard or kind is getattr(kinds, _compat.STRIDED_SHARD):
        factor = int(getattr(placement, "split_factor", 1))
        return _sharding.plain_shard(placement.dim, dimensions, factor)
    if kind is kinds.Partial and placement.reduce_op in _native.Reduction.__members__:
        return str(placement.reduce_op)
    raise UsageError(
        f"the placement {placement!r} is not supported; use Shard, Replicate or Partial"
    )
