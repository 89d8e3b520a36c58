"""Describes the parts of a distributed tensor that one rank holds."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace import _native
from headrace._base._errors import UsageError

Index = tuple[int, ...]
# A placement: a dimension and its split factor, a partial reduction's name, or None to replicate.
Plain = tuple[int, int] | str | None

KEPT_LAYOUTS = 4096


class LocalShards(NamedTuple):
    shape: Index
    # What this rank holds: (origin in the whole tensor, origin in the local one, extent).
    boxes: tuple[tuple[Index, Index, Index], ...]
    # How many ranks hold those same boxes.
    replicas: int

    def among(self, mesh_size: int, ranks: int) -> "LocalShards":
        """Marks the shards as possibly replicated, if their mesh has only some of the ranks.

        Such a mesh may be one of several slices that hold the same values.
        """
        return self._replace(replicas=2) if self.replicas == 1 and mesh_size != ranks else self


@functools.lru_cache(KEPT_LAYOUTS)
def local_parts(layout: _native.Sharding, shape: Index, rank: int) -> tuple[Index, LocalShards]:
    """Returns the shape of the rank's piece, and its position in the whole tensor."""
    parts = LocalShards(shape, layout.regions(shape, rank), layout.replicas)
    return layout.local_shape(shape, rank), parts


@functools.lru_cache(KEPT_LAYOUTS)
def sharding(
    mesh: _native.Mesh, plain: tuple[Plain, ...], order: Index | None = None
) -> _native.Sharding:
    placements = list(map(_placement, plain))
    if order is None:
        return _native.Sharding(mesh, placements)
    return _native.Sharding(mesh, placements, order)


def plain_shard(dimension: int, dimensions: int, split_factor: int = 1) -> Plain:
    if not -dimensions <= dimension < dimensions:
        raise UsageError(f"cannot shard dimension {dimension} of a tensor that has {dimensions}")
    return dimension % dimensions, split_factor


def refuse_terms(placements: Sequence[Any]) -> None:
    """Raises if a placement of PyTorch's or Paddle's is a partial reduction."""
    if any(each.is_partial() for each in placements):
        raise UsageError(
            f"a tensor with the placements {placements} holds terms that are still to be "
            "reduced, not elements; copy it to Replicate or Shard first"
        )


def check_piece(held: Sequence[int], layout: _native.Sharding, shape: Index, rank: int) -> None:
    """Raises unless the rank's piece has the shape that the layout gives it."""
    due, parts = local_parts(layout, shape, rank)
    # Frameworks give an empty piece any of several shapes.
    if tuple(held) != due and (parts.boxes or 0 not in held):
        raise UsageError(
            f"rank {rank} holds a piece of shape {list(held)}, but {layout} gives it "
            f"{list(due)} of {list(shape)}"
        )


def _placement(plain: Plain) -> _native.Replicate | _native.Shard | _native.Partial:
    if isinstance(plain, str):
        return _native.Partial(_native.Reduction[plain])
    return _native.Replicate() if plain is None else _native.Shard(*plain)
