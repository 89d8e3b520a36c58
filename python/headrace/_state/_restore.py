"""The plans of `restore` and `load`, entry by entry."""

import functools
import json
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, Literal

from headrace import _native
from headrace._base._checks import one_of
from headrace._base._errors import UsageError
from headrace._framework import _frameworks
from headrace._state._collector import collector_paused
from headrace._state._dcp_keys import with_live_keys
from headrace._state._flatten import entry_name, join
from headrace._state._renaming import Rename, check_rename, renamed
from headrace._state._restore_plan import ABSENT, RestorePlan, SavedEntry
from headrace._state._type_registry import Node, kind_of

Choice = Literal["first", "skip"]
PerRank = Choice | Mapping[Any, Choice] | None


def check_state(state: Any, kind: type) -> None:
    if not isinstance(state, kind):
        raise UsageError(
            f'state must be a dict, such as {{"model": model}}, not a {type(state).__qualname__}'
        )


def check_arguments(state: Any, per_rank: PerRank, rename: Rename | None) -> None:
    check_state(state, MutableMapping)
    check_rename(rename)
    for choice in per_rank.values() if isinstance(per_rank, Mapping) else [per_rank]:
        one_of("per_rank", choice, (None, "first", "skip"))


@collector_paused()
def plan_restore(
    checkpoint: _native.Checkpoint,
    state: MutableMapping[Any, Any],
    per_rank: PerRank,
    rank: int,
    ranks: int,
    rename: Rename | None,
    cast: bool,
    strict: bool,
) -> RestorePlan:
    resized_rank = None if checkpoint.ranks == ranks else rank
    plan = RestorePlan(checkpoint, in_place=True, resized_rank=resized_rank)
    plan.has_peers = ranks > 1
    plan.cast, plan.strict = bool(cast), bool(strict)
    for key, template in state.items():
        name = entry_name(key)
        choice = per_rank.get(key) if isinstance(per_rank, Mapping) else per_rank
        dependence = functools.partial(_rank_dependence, plan, name, template, rename)
        stored, mismatch = checkpoint.match_entry(
            name, repr(key), choice or "", rank, ranks, dependence
        )
        if mismatch and plan.is_foreign and name not in checkpoint.entry_names():
            plan.mismatch(
                name, f"{mismatch}, which has {', '.join(checkpoint.entry_names())[:500]}"
            )
        elif mismatch:
            plan.mismatch(name, mismatch)
        elif stored:
            value = _restore_entry(SavedEntry(plan, *stored), name, template, rename)
            if value is not template:
                plan.then(name, functools.partial(state.__setitem__, key, value))
        elif per_rank == "skip":
            warnings.warn(f"{name} differed between ranks, and is not restored", stacklevel=1)
    for adapter in _frameworks.training():
        plan.then("the state", functools.partial(adapter.restored, plan.tensors))
    return plan.complete()


def _restore_entry(entry: SavedEntry, name: str, template: Any, rename: Rename | None) -> Any:
    def adapt(tree: Node) -> Node:
        if entry.plan.is_foreign:
            tree = with_live_keys(tree, template)
        return tree if rename is None else renamed(entry.plan, tree, name, template, rename)

    return entry.restore(template, name, adapt)


def _rank_dependence(
    plan: RestorePlan,
    name: str,
    template: Any,
    rename: Rename | None,
    stored: "_native.StoredEntry",
) -> tuple[bool, bool]:
    """Returns whether the entry differed between ranks, and whether it was partitioned among them.

    It plans the entry on the side, which shows whether only buffers and generators differed.
    """
    trial = RestorePlan(plan.checkpoint, in_place=True, resized_rank=plan.resized_rank)
    entry = SavedEntry(trial, *stored)
    _restore_entry(entry, name, template, rename)
    return entry.differs_between_ranks(), entry.needs_same_ranks


@collector_paused()
def plan_load(
    checkpoint: _native.Checkpoint, into: dict[Any, Any], only: Iterable[Any] | None, rank: int
) -> RestorePlan:
    plan = RestorePlan(checkpoint, in_place=False)
    into.clear()
    for name in checkpoint.entry_names() if only is None else map(entry_name, only):
        entry = plan.entry(name, rank)
        if entry is None and only is None:
            continue  # only other ranks saved it
        if entry is None:
            raise _no_entry(checkpoint, name)
        into[_key_of(entry, name)] = entry.restore(ABSENT, name)
    return plan.complete()


def plan_tensor(
    checkpoint: _native.Checkpoint, into: list[Any], key: Any, path: str
) -> RestorePlan:
    """Plans to append to `into` the tensor at a dotted path within an entry."""
    plan = RestorePlan(checkpoint, in_place=False)
    name = entry_name(key)
    if (entry := plan.entry(name, checkpoint.first_rank_with(name))) is None:
        raise _no_entry(checkpoint, name)
    node = _node_at(entry, entry.tree, path)
    if type(node) is not dict or entry.items(node) is not None:
        raise UsageError(f"the entry {name!r} has no tensor {path!r}; `headrace show` lists them")
    into.append(entry.unflatten(node, ABSENT, join(name, path)))
    return plan.complete()


def _node_at(entry: SavedEntry, node: Node, path: str) -> Node:
    """Returns the node at a dotted path, or None. A key may have dots of its own."""
    if not path:
        return node
    if (kind := kind_of(node)) in {"instance", "subclass"}:
        return _node_at(entry, node[kind], path)
    items = node.get("tuple") if type(node) is dict else node
    children = entry.items(node) or dict(enumerate(items if type(items) is list else ()))
    for key, child in children.items():
        is_on_path = f"{path}.".startswith(f"{key}.")
        if is_on_path and (found := _node_at(entry, child, path[len(f"{key}.") :])) is not None:
            return found
    return None


def _no_entry(checkpoint: _native.Checkpoint, name: str) -> UsageError:
    present = ", ".join(checkpoint.entry_names())[:500]
    return UsageError(f"the checkpoint has no entry {name!r}; it has {present}")


def _key_of(entry: SavedEntry, name: str) -> Any:
    try:
        return entry.unflatten(json.loads(name[1:]), ABSENT, name) if name.startswith("#") else name
    except json.JSONDecodeError:  # C++ may use any name
        return name
