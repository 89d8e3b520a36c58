"""A checkpoint's entries as one rank saved them, from the manifest alone."""

import collections
import json
from dataclasses import dataclass
from typing import Any

from headrace import _native
from headrace._errors import UsageError
from headrace._type_registry import Node
from headrace.cli._outcome import NotFoundError


@dataclass(frozen=True)
class TensorFacts:
    dtype: str
    shape: list[int]
    bytes: int
    parts: list[int]  # into how many each axis is cut
    per_rank: bool
    tied_to: str | None


@dataclass(frozen=True)
class EntryFacts:
    rank: int
    per_rank: bool
    tree: Node
    tensors: dict[str, TensorFacts]


def entries_of(
    inspection: _native.Inspection, only: str | None, rank: int | None
) -> dict[str, EntryFacts]:
    """With no `rank`, each is that of the first rank that has it."""
    ranks = inspection.summary.ranks
    if rank is not None and rank >= ranks:
        raise UsageError(f"there is no rank {rank}: this checkpoint was saved by {ranks}")
    rows = inspection.entries()
    entries = {
        name: entry
        for name, trees, tensors in rows
        if only in {None, name} and (entry := _entry(trees, tensors, rank))
    }
    if only is not None and not entries:
        whose = "there is" if rank is None else f"rank {rank} has"
        names = ", ".join(name for name, _, _ in rows)
        raise NotFoundError(f"{whose} no entry {only!r}; the entries are: {names}")
    return entries


def _entry(trees: list[Any], tensors: list[Any], rank: int | None) -> EntryFacts | None:
    if rank is None:
        rank = min((min(row[-1], default=0) for row in trees or tensors), default=0)
    own_trees = _rows_of(rank, [("", *row) for row in trees])
    own_tensors = _rows_of(rank, tensors)
    if (trees or tensors) and not (own_trees or own_tensors):
        return None

    versions = collections.Counter(row[0] for row in tensors)
    first_names: dict[object, str] = {}
    facts = {}
    for name, dtype, shape, size, parts, place, _ in own_tensors:
        first = first_names.setdefault((place, dtype, *shape), name) if place else name
        tied_to = None if first == name else first
        facts[name] = TensorFacts(dtype, shape, size, parts, versions[name] > 1, tied_to)
    if own_trees:
        tree = json.loads(own_trees[0][1])
    else:
        tree = {"dict": [node for name in facts for node in (name, {"tensor": name})]}
    return EntryFacts(rank, len(trees) > 1 or len(versions) < len(tensors), tree, facts)


def _rows_of(rank: int, rows: list[Any]) -> list[Any]:
    """A row starts with a name and ends with its ranks. One with none is everyone else's."""
    own = {row[0] for row in rows if rank in row[-1]}
    return [row for row in rows if (rank in row[-1] if row[-1] else row[0] not in own)]
