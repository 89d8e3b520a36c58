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
from headrace._state._flatten import entry_name
from headrace._state._restore_plan import ABSENT, RestorePlan, SavedEntry
from headrace._state._unflatten import unflatten

Choice = Literal["first", "skip"]
PerRank = Choice | Mapping[Any, Choice] | None


def check_per_rank(per_rank: PerRank) -> None:
    for choice in per_rank.values() if isinstance(per_rank, Mapping) else [per_rank]:
        one_of("per_rank", choice, (None, "first", "skip"))


def plan_restore(
    checkpoint: _native.Checkpoint,
    state: MutableMapping[Any, Any],
    per_rank: PerRank,
    rank: int,
    ranks: int,
) -> RestorePlan:
    resized_rank = None if checkpoint.ranks == ranks else rank
    plan = RestorePlan(checkpoint, unflatten, in_place=True, resized_rank=resized_rank)
    plan.has_peers = ranks > 1
    for key, template in state.items():
        name = entry_name(key)
        choice = per_rank.get(key) if isinstance(per_rank, Mapping) else per_rank
        dependence = functools.partial(_rank_dependence, plan, name, template)
        stored, mismatch = checkpoint.match_entry(
            name, repr(key), choice or "", rank, ranks, dependence
        )
        if mismatch:
            plan.mismatch(name, mismatch)
        elif stored:
            value = SavedEntry(plan, *stored).restore(template, name)
            if value is not template:
                plan.then(name, functools.partial(state.__setitem__, key, value))
        elif per_rank == "skip":
            warnings.warn(f"{name} differed between ranks, and is not restored", stacklevel=1)
    for adapter in _frameworks.training():
        plan.then("the state", functools.partial(adapter.restored, plan.tensors))
    return plan.complete()


def _rank_dependence(
    plan: RestorePlan, name: str, template: Any, stored: "_native.StoredEntry"
) -> tuple[bool, bool]:
    """Returns whether the entry differed between ranks, and whether it was partitioned among them.

    It plans the entry on the side, which shows whether only buffers and generators differed.
    """
    trial = RestorePlan(plan.checkpoint, unflatten, in_place=True, resized_rank=plan.resized_rank)
    entry = SavedEntry(trial, *stored)
    entry.restore(template, name)
    return entry.differs_between_ranks(), entry.needs_same_ranks


def plan_load(
    checkpoint: _native.Checkpoint, into: dict[Any, Any], only: Iterable[Any] | None, rank: int
) -> RestorePlan:
    plan = RestorePlan(checkpoint, unflatten, in_place=False)
    into.clear()
    for name in checkpoint.entry_names() if only is None else map(entry_name, only):
        entry = plan.entry(name, rank)
        if entry is None and only is None:
            continue  # only other ranks saved it
        if entry is None:
            present = ", ".join(checkpoint.entry_names())[:500]
            raise UsageError(f"step {checkpoint.step} has no entry {name!r}; it has {present}")
        into[_key_of(entry, name)] = entry.restore(ABSENT, name)
    return plan.complete()


def _key_of(entry: SavedEntry, name: str) -> Any:
    try:
        return entry.unflatten(json.loads(name[1:]), ABSENT, name) if name.startswith("#") else name
    except json.JSONDecodeError:  # C++ may use any name
        return name
