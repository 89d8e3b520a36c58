"""Translates the layouts of Paddle's distributed tensors into the runtime's shardings."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from headrace import _native
from headrace._base._errors import UsageError
from headrace._state import _sharding
from headrace._state._sharding import Index, LocalShards, Plain
from headrace.paddle import _compat, _devices, _memory, _rendezvous
from headrace.paddle._compat import core

_REDUCTIONS = {
    dist.ReduceType.kRedSum: "sum",
    dist.ReduceType.kRedMax: "max",
    dist.ReduceType.kRedMin: "min",
    dist.ReduceType.kRedProd: "product",
    dist.ReduceType.kRedAvg: "avg",
}
_REDUCE_TYPES = {name: kind for kind, name in _REDUCTIONS.items()}


class Mesh(NamedTuple):
    shape: Index
    ranks: Index
    names: tuple[str, ...]


class Spec(NamedTuple):
    """A layout in plain values. Paddle's mesh object is unsafe to keep: it dies with its tensor."""

    shape: Index
    mesh: Mesh
    placements: tuple[Plain, ...]

    def replace(self, mesh: Any = None, placements: Sequence[Any] | None = None) -> "Spec":
        """Returns this spec with another `ProcessMesh`, other Paddle placements, or both."""
        plain = self.placements if placements is None else _plain_all(placements, self.shape)
        spec = Spec(self.shape, self.mesh if mesh is None else _plain_mesh(mesh), plain)
        if len(plain) != (axes := len(spec.mesh.shape)):
            raise UsageError(f"the mesh needs a placement for each axis: {axes}, not {len(plain)}")
        return spec

    def sharding(self) -> _native.Sharding:
        return _sharding.sharding(_native_mesh(self.mesh.shape, self.mesh.ranks), self.placements)


def is_distributed(value: object) -> bool:
    return isinstance(value, Tensor) and bool(value.is_dist())


def spec_of(tensor: Tensor) -> Spec:
    shape = tuple(tensor.shape)
    return Spec(shape, _plain_mesh(tensor.process_mesh), _plain_all(tensor.placements, shape))


def rank() -> int:
    """Returns the rank according to Paddle, since that decides which pieces its tensors hold."""
    own, job = int(dist.get_rank()), _rendezvous.job()
    if job and job.rank != own:
        raise UsageError(
            f"this is rank {job.rank}, but Paddle lays its tensors out for rank {own}; "
            "start the job with python -m paddle.distributed.launch"
        )
    return own


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's piece, without a copy. On a rank outside the mesh, it is empty."""
    if not tensor.is_dist():
        return tensor
    if _compat.is_initialized(tensor):
        return _compat.local_value(tensor)
    return _memory.new([0], tensor.dtype, _devices.current())


def parts_of(tensor: Tensor) -> LocalShards:
    spec, own = spec_of(tensor), rank()
    _sharding.refuse_terms(tensor.placements)
    _sharding.check_piece(local(tensor).shape, spec.sharding(), spec.shape, own)
    return _sharding.local_parts(spec.sharding(), spec.shape, own)[1]


def new_piece(spec: Spec, dtype: Any, device: str, source: str = _devices.HOST) -> Tensor:
    return _memory.new(spec.sharding().local_shape(spec.shape, rank()), dtype, device, source)


def whole(piece: Tensor, spec: Spec) -> Tensor:
    """Makes a distributed tensor. Unlike `dtensor_from_local`, it allows unequal pieces."""
    return paddle.Tensor(
        piece,
        dims=list(spec.shape),
        process_mesh=core.ProcessMesh(*map(list, spec.mesh)),
        placements=list(map(_placement, spec.placements)),
        place=piece.place,
    )


def unwrapped(tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    specs = [spec_of(each) if is_distributed(each) else None for each in tensors]
    pairs = zip(tensors, specs, strict=True)
    return [each if spec is None else local(each) for each, spec in pairs], specs


def wrapped(pieces: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    pairs = zip(pieces, specs, strict=True)
    return [each if spec is None else whole(each, spec) for each, spec in pairs]


def check_alike(outs: Sequence[Any], specs: Sequence[Any]) -> None:
    for index, (out, spec) in enumerate(zip(outs, specs, strict=False)):
        if out is not None and spec is not None and out != spec:
            raise UsageError(
                f"destination {index} is {out.sharding()} of {list(out.shape)}, but its source is "
                f"{spec.sharding()} of {list(spec.shape)}; headrace.paddle.copy_to changes a layout"
            )


@functools.lru_cache(_sharding.KEPT_LAYOUTS)
def _native_mesh(shape: Index, ranks: Index) -> _native.Mesh:
    return _native.Mesh(shape, ranks)


def _plain_mesh(mesh: Any) -> Mesh:
    return Mesh(tuple(mesh.shape), tuple(mesh.process_ids), tuple(mesh.dim_names))


def _plain_all(placements: Sequence[Any], shape: Index) -> tuple[Plain, ...]:
    plain = tuple(_plain(each, len(shape)) for each in placements)
    dimensions = [each[0] for each in plain if isinstance(each, tuple)]
    if len(set(dimensions)) != len(dimensions):
        raise UsageError(
            f"{list(placements)} cut a dimension twice, which is not supported; "
            "shard each dimension along at most one axis of the mesh"
        )
    return plain


def _placement(plain: Plain) -> Any:
    if isinstance(plain, str):
        return dist.Partial(_REDUCE_TYPES[plain])
    return dist.Replicate() if plain is None else dist.Shard(plain[0])


def _plain(placement: Any, dimensions: int) -> Plain:
    if placement.is_replicated():
        return None
    if placement.is_shard() and placement.get_split_factor() == 1:
        return _sharding.plain_shard(placement.get_dim(), dimensions)
    if placement.is_partial() and placement.reduce_type() in _REDUCTIONS:
        return _REDUCTIONS[placement.reduce_type()]
    raise UsageError(
        f"the placement {placement!r} is not supported; "
        "use Replicate, Partial, or Shard with no split factor"
    )
