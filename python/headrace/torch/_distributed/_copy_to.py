"""Copies DTensors to another device, mesh or layout."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from headrace import _native
from headrace._base._errors import UsageError
from headrace._distributed import _resharding
from headrace._runtime._task import Task
from headrace.torch import _compat, _dtensor, _memory
from headrace.torch._distributed import _resharder


class _ReshardItem(NamedTuple):
    name: str
    dtensor: Any
    spec: Any  # This is the result's spec.
    source: _native.Sharding
    result: _native.Sharding


def copy_to(
    dtensor: Any,
    mesh: Any = None,
    placements: Any = None,
    device: Any = None,
    *,
    stream: Any = None,
) -> Task[Any]:
    """Copies a DTensor, or a dict or list of them, to another mesh, placements or device.

    An argument that is left out keeps the source's value. With a mesh or placements, every rank of
    either mesh must make the call, and other ranks need not. For a dict or list, `mesh` and
    `placements` may each be a dict or list with the same keys. The result is outside autograd. Wait
    for the task before writing to a source.
    """
    entries, form = _resharding.entries_of(dtensor)
    if mesh is None and placements is None:
        return _resharding.on_this_rank(list(entries.values()), form, device, stream, "device")

    items = _reshard_items(dtensor, entries, mesh, placements)
    if not items:
        return Task(_native.Task(), lambda: form([]))
    resharder, rank = _resharder.current(), dist.get_rank()
    chosen = None if device is None else _indexed(device)
    pieces = [_piece(item.dtensor) for item in items]
    results = [_new_piece(*pair, chosen, rank) for pair in zip(items, pieces, strict=True)]
    rows = [(item.name, item.spec.shape, item.source, item.result) for item in items]
    # The task must not refer to the sources, or they would live as long as it does.
    specs = [item.spec for item in items]
    return _resharding.start(
        resharder, results, pieces, rows, stream, lambda: form(_dtensor.wrapped(results, specs))
    )


def describe_copy(dtensor: Any, mesh: Any = None, placements: Any = None) -> str:
    """Describes in words what this rank would do in `copy_to`. It needs no other rank."""
    return "\n".join(
        _native.describe_plan(
            _memory.DTYPE_NAMES[item.dtensor.dtype],
            item.spec.shape,
            item.source,
            item.result,
            dist.get_rank(),
        )
        for item in _reshard_items(dtensor, _resharding.entries_of(dtensor)[0], mesh, placements)
    )


def _reshard_items(
    given: Any, entries: dict[Any, Any], mesh: Any, placements: Any
) -> list[_ReshardItem]:
    from torch.distributed.device_mesh import DeviceMesh

    named = isinstance(given, Mapping)
    for key, tensor in entries.items():
        if not _dtensor.is_dtensor(tensor):
            what = "the tensor" if tensor is given else f"entry {key!r}"
            raise UsageError(
                f"{what} is a {type(tensor).__name__}, and only a DTensor says which ranks hold "
                "it; see DTensor.from_local"
            )
    meshes = _resharding.by_key("mesh", mesh, entries, isinstance(mesh, DeviceMesh))
    layouts = _resharding.by_key("placements", placements, entries, _are_placements(placements))
    others = {id(tensor.device_mesh): tensor.device_mesh for tensor in entries.values()}
    enclosing = {key: _enclosing(each, list(others.values())) for key, each in others.items()}

    items = []
    for key, tensor in entries.items():
        before, to_mesh, layout = _compat.spec_of(tensor), meshes.get(key), layouts.get(key)
        if not (to_mesh is None or isinstance(to_mesh, DeviceMesh)):
            raise UsageError(f"mesh must be a DeviceMesh, not {to_mesh!r}")
        if not (layout is None or _are_placements(layout)):
            raise UsageError(f"placements must be a sequence of placements, not {layout!r}")
        after = _result_spec(before, to_mesh, layout)
        changes_mesh = after.mesh is not before.mesh and after.mesh != before.mesh
        source = _dtensor.sharding_of(before, enclosing[id(before.mesh)] if changes_mesh else None)
        name = repr(key) if named else ""
        items.append(_ReshardItem(name, tensor, after, source, _dtensor.sharding_of(after)))
    return items


def _are_placements(value: Any) -> bool:
    from torch.distributed.tensor import Placement

    return isinstance(value, Sequence) and all(isinstance(each, Placement) for each in value)


def _enclosing(mesh: Any, others: list[Any]) -> Any:
    """Returns the largest of the meshes `others` that `mesh` is a slice of, or None.

    Under FSDP2 with tensor parallelism, a parameter that is not parallel lies on one such slice for
    each tensor-parallel rank. Those copies are replicas, though no placement says so.
    """
    names = set(mesh.mesh_dim_names or ())
    larger = [
        other
        for other in others
        if names
        and names < set(other.mesh_dim_names or ())
        and torch.isin(mesh.mesh, other.mesh).all()
    ]
    return max(larger, key=lambda other: other.size(), default=None)


def _result_spec(spec: Any, mesh: Any, placements: Sequence[Any] | None) -> Any:
    mesh = spec.mesh if mesh is None else mesh
    shape = spec.shape
    meta = type(spec.tensor_meta)(shape, _row_major_strides(shape), spec.tensor_meta.dtype)
    count = len(spec.placements if placements is None else placements)
    if count != mesh.ndim:
        raise UsageError(f"the mesh needs a placement for each axis: {mesh.ndim}, not {count}")
    if placements is None:
        return dataclasses.replace(spec, mesh=mesh, tensor_meta=meta)
    return type(spec)(mesh, _dtensor.normalized(placements, len(shape)), tensor_meta=meta)


def _row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = [size or 1 for size in shape]
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def _piece(dtensor: Any) -> Tensor:
    """Returns the local piece. On a rank that only receives, it may be an empty meta tensor."""
    local: Tensor = _compat.local_tensor(dtensor)
    if local.is_meta and local.numel() == 0:
        return torch.empty(0, dtype=local.dtype, device=dtensor.device_mesh.device_type)
    return local


def _indexed(device: Any) -> torch.device:
    return torch.device(_memory.torch_name(_memory.device_name(device)))


def _new_piece(item: _ReshardItem, piece: Tensor, device: torch.device | None, rank: int) -> Tensor:
    if device is None:
        kind = item.spec.mesh.device_type
        same = kind == item.dtensor.device_mesh.device_type
        device = piece.device if same else _indexed(kind)
    shape, dtype = item.result.local_shape(item.spec.shape, rank), item.dtensor.dtype
    if device.type == "cpu" and not piece.is_cpu:
        return _memory.make_pinned(
            math.prod(shape) * dtype.itemsize, torch.empty, shape, dtype=dtype
        )
    return torch.empty(shape, dtype=dtype, device=device)
