"""The plans of `restore` and `load`, entry by entry."""

import functools
import json
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, Literal

from headrace import _frameworks, _native
from headrace._capture import entry_name
from headrace._checks import one_of
from headrace._decoding import unflatten
from headrace._errors import UsageError
from headrace._plan import ABSENT, RestorePlan, SavedEntry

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
    same_ranks = checkpoint.ranks == ranks
    plan = RestorePlan(
        checkpoint, unflatten, in_place=True, resized_rank=None if same_ranks else rank
    )
    plan.has_peers = ranks > 1
    for key, template in state.items():
        name = entry_name(key)
        entry = plan.entry(name, rank if same_ranks else checkpoint.first_rank_with(name))
        trial = _try_entry(plan, name, template) if entry and not same_ranks else None
        choice = "first"
        if trial and trial.differs_between_ranks():
            choice = (per_rank.get(key) if isinstance(per_rank, Mapping) else per_rank) or "ask"
        if entry is None:
            plan.mismatch(name, "is not in the checkpoint")
        elif trial and trial.needs_same_ranks and choice != "skip":
            plan.mismatch(
                name,
                f"was partitioned among {checkpoint.ranks} ranks, and there are {ranks} now; "
                f'resume on {checkpoint.ranks}, or leave it out with per_rank={{{key!r}: "skip"}}',
            )
        elif choice == "ask":
            plan.mismatch(
                name,
                f"differed between the {checkpoint.ranks} ranks that saved it, and there are "
                f'{ranks} now; pass per_rank="first" or "skip", or a dict of those by entry',
            )
        elif choice == "skip":
            if per_rank == "skip":
                warnings.warn(f"{name} differed between ranks, and is not restored", stacklevel=1)
        else:
            value = entry.restore(template, name)
            if value is not template:
                plan.then(name, functools.partial(state.__setitem__, key, value))
    for adapter in _frameworks.training():
        plan.then("the state", functools.partial(adapter.restored, plan.tensors))
    return plan.complete()


def _try_entry(plan: RestorePlan, name: str, template: Any) -> SavedEntry:
    """Plans the entry on the side, which shows whether only buffers and generators differed."""
    trial = RestorePlan(plan.checkpoint, unflatten, in_place=True, resized_rank=plan.resized_rank)
    entry = trial.entry(name, plan.checkpoint.first_rank_with(name))
    assert entry is not None
    entry.restore(template, name)
    return entry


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
