"""Handles a state that holds an optimizer's or scheduler's state dict, and not the object itself.

Such a dict is a copy, so filling it does not restore its owner. A scheduler can be identified, and
is given its dict. An optimizer cannot, and the program may be about to call `load_state_dict`, as
programs written for `torch.distributed.checkpoint` do. If it does not, the next step raises.
"""

import functools
import gc
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from headrace._base._errors import UsageError
from headrace._state._attributes import held_by
from headrace._state._restore_plan import RestorePlan
from headrace.torch import _compat


def follow_state_dict(plan: RestorePlan, template: dict[Any, Any], path: str) -> None:
    """If `template` is such a state dict, plans to load it or to check for its loading."""
    if {"state", "param_groups"} <= template.keys():
        warnings.warn(
            f"{path} is an optimizer's state dict, and restoring it does not reach the optimizer; "
            "put the optimizer itself in the state, or call its load_state_dict afterwards",
            stacklevel=1,
        )
        settings = _settings(template["param_groups"])
        candidates = [
            (each, each.param_groups)
            for each in _instances(Optimizer)
            if settings and _settings(vars(each).get("param_groups")) == settings
        ]
        plan.optimizer_dicts[path] = settings
        plan.then(path, lambda: _require_load(candidates, _alike(plan, settings)), last=True)
    elif _compat.LAST_LR in template:
        # A scheduler is identified by the lists that it shares with its state dict.
        name = "base_lrs" if "base_lrs" in template else _compat.LAST_LR
        for owner in _instances(LRScheduler):
            if vars(owner).get(name) is template[name]:
                plan.then(path, functools.partial(_load, plan, owner, template), last=True)


def _load(plan: RestorePlan, scheduler: LRScheduler, state: dict[str, Any]) -> None:
    """Loads `state`, unless the scheduler was restored itself and `state` is a mere record."""
    if not any(
        each is scheduler for owner in plan.stateful_objects.values() for each in held_by(owner)
    ):
        scheduler.load_state_dict(dict(state))


def _instances(kind: type) -> Iterator[Any]:
    return (each for each in gc.get_objects() if issubclass(type(each), kind))


def _settings(groups: Any) -> list[Any] | None:
    """Summarizes parameter groups, so that an optimizer and its state dict compare equal."""
    if not (isinstance(groups, list) and all(isinstance(each, dict) for each in groups)):
        return None
    return [(len(each.get("params", ())), each.keys() - {"initial_lr"}) for each in groups]


def _alike(plan: RestorePlan, settings: Any) -> list[str]:
    """Returns the paths of the optimizer state dicts that have these settings."""
    return [path for path, each in plan.optimizer_dicts.items() if each == settings]


def _require_load(candidates: list[tuple[Optimizer, Any]], paths: list[str]) -> None:
    """Makes a candidate's steps raise until it has loaded, or as many have as there are `paths`.

    Loading is detected by the new list of parameter groups that it leaves.
    """
    old_groups = weakref.WeakKeyDictionary(candidates)
    handles: list[Any] = []

    def all_loaded() -> bool:
        return sum(each.param_groups is not old for each, old in old_groups.items()) >= len(paths)

    def check(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if optimizer.param_groups is not old_groups.get(optimizer) or all_loaded():
            return
        # PyTorch's `set_state_dict` may take a step with no learning rate before it loads.
        if any(group.get("lr", 1) for group in optimizer.param_groups):
            raise UsageError(
                f"restore filled the state dict {' or '.join(paths)}, but this "
                f"{type(optimizer).__name__} never loaded it; put the optimizer itself in the "
                "state, or call its load_state_dict after restore"
            )

    def release(_: Optimizer) -> None:
        if all_loaded():
            old_groups.clear()
            while handles:
                handles.pop().remove()

    if not all_loaded():
        for each, _ in candidates:
            handles.append(each.register_step_pre_hook(check))
            each.register_load_state_dict_post_hook(release)
