"""Changes the learning rate of a restored optimizer, together with its schedule."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch.optim.lr_scheduler import OneCycleLR

from headrace._base._errors import UsageError
from headrace._state._attributes import held_by
from headrace.torch import _compat

# Where schedulers keep rates: in each parameter group, in lists by group, and once for all groups.
_IN_GROUPS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_BY_GROUP = ("base_lrs", "max_lrs", "min_lrs", _compat.LAST_LR)
_FLOOR = "eta_min"

# A dict, one of its keys, and the value that it is to have.
_Change = tuple[dict[str, Any], str, Any]


def set_lr(
    optimizer: torch.optim.Optimizer, lr: float | Sequence[float], scheduler: Any = None
) -> None:
    """Makes `lr` the optimizer's base learning rate, and scales the whole schedule to match.

    Call it after `restore`, which brings back the saved rates. The schedule goes on from the step
    that it has reached. A second call with the same rate changes nothing, so the call may stay in a
    script that resumes many times.

    Args:
        optimizer: The restored optimizer.
        lr: The rate that the optimizer's constructor would take, or `max_lr` under `OneCycleLR`.
            If the parameter groups have different rates, give a list with one for each.
        scheduler: The optimizer's scheduler, or a list of them.
    """
    groups = optimizer.param_groups
    if scheduler is None and any("initial_lr" in group for group in groups):
        raise UsageError(
            "this optimizer has had a scheduler, which would undo the new rate; pass it as "
            "`scheduler`, or pass scheduler=[] if the job no longer has one"
        )
    schedulers = _schedulers_of(optimizer, [] if scheduler is None else scheduler)
    base = "lr" if not schedulers else "initial_lr"
    if any(isinstance(each, OneCycleLR) for each in schedulers):
        base = "max_lr"
    old = [float(group.get(base, group["lr"])) for group in groups]
    new = _one_for_each_group(lr, old)

    if schedulers:
        changes = _scaling(groups, schedulers, old, new)
        _try_out(changes, schedulers, old, new)
    else:
        changes = [(group, "lr", rate) for group, rate in zip(groups, new, strict=True)]
    for holder, key, value in changes:
        if key == "lr" and isinstance(holder[key], torch.Tensor):
            holder[key].fill_(float(value))  # A captured graph reads this very tensor.
        else:
            holder[key] = value
    if schedulers:
        # `ReduceLROnPlateau` records no base rate, and the next call needs one.
        for group, rate in zip(groups, new, strict=True):
            group.setdefault("initial_lr", rate)


def _schedulers_of(optimizer: torch.optim.Optimizer, given: Any) -> list[Any]:
    """Returns the schedulers that hold rates, also from within wrappers and `SequentialLR`."""
    found: dict[int, Any] = {}
    for outer in given if isinstance(given, list | tuple) else [given]:
        inner = [each for each in held_by(outer) if not vars(each).keys().isdisjoint(_BY_GROUP)]
        if not inner:
            raise _unknown_scheduler(outer)
        if any(each.optimizer.param_groups is not optimizer.param_groups for each in inner):
            raise UsageError(f"the {type(outer).__qualname__} belongs to another optimizer")
        found |= {id(each): each for each in inner}
    return list(found.values())


def _one_for_each_group(lr: Any, old: list[float]) -> list[float]:
    is_list = isinstance(lr, list | tuple)
    rates = list(lr) if is_list else [lr] * len(old)
    if not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in rates):
        raise UsageError(f"lr must be a finite number of at least 0, or a list of them, not {lr!r}")
    if len(rates) != len(old) or not (is_list or len(set(old)) == 1):
        raise UsageError(
            f"the optimizer's {len(old)} parameter groups have the base rates {old}, and lr is "
            f"{lr!r}; give a list with one rate for each group"
        )
    return [float(each) for each in rates]


def _scaling(
    groups: list[dict[str, Any]], schedulers: list[Any], old: list[float], new: list[float]
) -> list[_Change]:
    """Returns the changes that multiply each group's rates by its new base over its old one."""
    if any(was == 0 and rate != 0 for was, rate in zip(old, new, strict=True)):
        raise UsageError(
            f"the base rates are {old}, and a schedule that starts from 0 cannot be scaled; give "
            "that group 0, or make a new scheduler"
        )

    def scaled(value: Any, index: int) -> Any:
        # In this order, the base rate itself becomes exactly the new one.
        return value if old[index] == new[index] else value / old[index] * new[index]

    changes = [
        (group, key, scaled(group[key], index))
        for index, group in enumerate(groups)
        for key in _IN_GROUPS
        if key in group
    ]
    for each in schedulers:
        held = vars(each)
        changes += [
            (held, key, [scaled(value, index) for index, value in enumerate(held[key])])
            for key in held.keys() & _BY_GROUP
        ]
        if held.get(_FLOOR):
            floors = [scaled(held[_FLOOR], index) for index in range(len(groups))]
            if not math.isclose(min(floors), max(floors)):
                raise UsageError(
                    f"the {type(each).__qualname__} has one {_FLOOR} for all groups, so their "
                    f"base rates {old} must all change by the same factor, and {new} do not"
                )
            changes.append((held, _FLOOR, floors[0]))
    return changes


def _try_out(
    changes: list[_Change], schedulers: list[Any], old: list[float], new: list[float]
) -> None:
    """Refuses a scheduler whose next rates do not follow the changes, and leaves all as it was."""
    before = [_next_rates(each) for each in schedulers]
    undo = [(holder, key, holder[key]) for holder, key, _ in changes]
    for holder, key, value in changes:
        holder[key] = value
    after = [_next_rates(each) for each in schedulers]
    for holder, key, value in undo:
        holder[key] = value
    for each, rates, changed in zip(schedulers, before, after, strict=True):
        rows = zip(rates, changed, old, new, strict=False)
        if not all(math.isclose(a * to, b * was, rel_tol=1e-4) for a, b, was, to in rows):
            raise _unknown_scheduler(each)


def _next_rates(scheduler: Any) -> list[float]:
    """Returns what a scheduler of another package computes. PyTorch's own are known to follow."""
    if not type(scheduler).__module__.startswith("torch."):
        # It may lack this method, or refuse the call outside its turn in a sequence.
        with warnings.catch_warnings(), contextlib.suppress(Exception):
            warnings.simplefilter("ignore")
            return [float(each) for each in scheduler.get_lr()]
    return []


def _unknown_scheduler(scheduler: Any) -> UsageError:
    return UsageError(
        f"set_lr cannot tell where a {type(scheduler).__qualname__} keeps its rates; change them "
        "through that class's own attributes after the restore"
    )
