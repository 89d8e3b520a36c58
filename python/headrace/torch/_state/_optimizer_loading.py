"""Keeps `Optimizer.load_state_dict` from converting the saved state.

The base class casts each tensor to its parameter's dtype, and rebuilds every iterable, which ruins
a string. Only that conversion is bypassed. A subclass's `load_state_dict`, its `__setstate__` and
the optimizer's hooks all run, and their changes to the state are kept.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from headrace._state._attributes import held_by
from headrace.torch import _compat, _memory
from headrace.torch._offload import _host_state

_LONG_GROUP = 1000


@contextlib.contextmanager
def loading(owner: Any) -> Iterator[None]:
    """Bypasses the conversion in `owner`, if it is an optimizer, and in any that it holds."""
    # A wrapper may have no hooks, or share those of the optimizer inside it.
    by_hooks = {
        id(hooks): each
        for each in held_by(owner)
        if isinstance(each, Optimizer)
        and (hooks := vars(each).get(_compat.OPTIMIZER_LOAD_HOOKS)) is not None
    }
    with contextlib.ExitStack() as stack:
        for each in by_hooks.values():
            hook = functools.partial(_withhold, stack)
            stack.enter_context(each.register_load_state_dict_pre_hook(hook))
        yield


def _withhold(
    cleanup: contextlib.ExitStack, optimizer: Optimizer, packed: dict[str, Any]
) -> dict[str, Any]:
    """Takes the state out of `packed`, and puts it back as the base class calls `__setstate__`."""
    withheld: dict[Tensor, dict[Any, Any]] = {}
    states, groups = dict(packed["state"]), packed["param_groups"]
    for saved, live in zip(groups, optimizer.param_groups, strict=False):
        for number, parameter in zip(saved["params"], live["params"], strict=False):
            if isinstance(values := packed["state"].get(number), dict):
                withheld[parameter] = values
                # The base class rightly moves `step` to where the settings need it.
                states[number] = {"step": values["step"]} if "step" in values else {}

    def set_state(attributes: dict[str, Any]) -> None:
        del vars(optimizer)["__setstate__"]
        for parameter, values in withheld.items():
            converted = attributes["state"][parameter]
            attributes["state"][parameter] = _on_device_of(optimizer, parameter, values) | converted
        optimizer.__setstate__(attributes)

    vars(optimizer)["__setstate__"] = set_state
    cleanup.callback(vars(optimizer).pop, "__setstate__", None)
    return packed | {"state": states, "param_groups": list(map(_with_range, groups))}


def _with_range(group: dict[str, Any]) -> dict[str, Any]:
    """Replaces a long list of consecutive parameter numbers with a range.

    The base class searches the group for each parameter, which takes quadratic time in a list.
    """
    numbers = group["params"]
    if len(numbers) > _LONG_GROUP and type(first := numbers[0]) is int:
        consecutive = range(first, first + len(numbers))
        if numbers == list(consecutive):
            return group | {"params": consecutive}
    return group


def _on_device_of(
    optimizer: Optimizer, parameter: Tensor, values: dict[Any, Any]
) -> dict[Any, Any]:
    """Moves state to its parameter's device, except host tensors beside state on a device."""
    if parameter.is_cpu and not torch.cuda.is_initialized():
        return dict(values)

    def is_device_state(tensor: Tensor) -> bool:
        return not tensor.is_cpu or _host_state.keeps_on_host(
            optimizer, parameter, tensor.shape, tensor.itemsize
        )

    leaves = _compat.tree_leaves(values)
    has_device = any(isinstance(each, Tensor) and is_device_state(each) for each in leaves)

    def move(tensor: Tensor) -> Tensor:
        return (
            tensor if _memory.local(tensor).is_cpu and has_device else tensor.to(parameter.device)
        )

    return dict(_compat.tree_map_only(Tensor, move, values))
