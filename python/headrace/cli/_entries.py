"""Describes a checkpoint's entries as one rank saved them, from the manifest alone."""

import functools
from dataclasses import dataclass

from headrace import _native
from headrace._base._errors import UsageError
from headrace._state._type_registry import Node
from headrace.cli._command_result import NotFoundError


@dataclass
class TensorMetadata:
    dtype: str
    shape: list[int]
    bytes: int
    parts: list[int]  # The number of shards along each axis.
    per_rank: bool
    tied_to: str | None


@dataclass(frozen=True)
class EntryMetadata:
    rank: int
    per_rank: bool
    text: str  # The tree as it is stored, in which a shared container is written out once.
    tensors: dict[str, TensorMetadata]

    @functools.cached_property
    def tree(self) -> Node:
        return _native.parse_tree(self.text)[0]


def entries_of(
    source: _native.CheckpointSource, only: str | None, rank: int | None
) -> dict[str, EntryMetadata]:
    """Returns the entries as `rank` saved them, or else each as its first rank did."""
    ranks = source.summary.ranks
    if rank is not None and rank >= ranks:
        raise UsageError(f"there is no rank {rank}: the checkpoint's last rank is {ranks - 1}")
    names = source.entry_names()
    entries = {
        name: entry
        for name in names
        if only in {None, name} and (entry := _entry(source, name, rank))
    }
    if only is not None and not entries:
        whose = "there is" if rank is None else f"rank {rank} has"
        raise NotFoundError(f"{whose} no entry {only!r}; the entries are: {', '.join(names)}")
    return entries


def _entry(source: _native.CheckpointSource, name: str, rank: int | None) -> EntryMetadata | None:
    stored = source.entry(name, rank)
    if stored is None:
        return None
    saved_by, per_rank, tree, rows = stored
    first_names: dict[int, str] = {}  # Tied tensors have the same id.
    tensors = {}
    for key, tensor_id, dtype, shape, size, parts, differed in rows:
        first = first_names.setdefault(tensor_id, key)
        tensors[key] = TensorMetadata(
            dtype, shape, size, parts, differed, None if first == key else first
        )
    text = tree or _native.to_json(
        {"dict": [node for key in tensors for node in (key, {"tensor": key})]}
    )
    return EntryMetadata(saved_by, per_rank, text, tensors)
