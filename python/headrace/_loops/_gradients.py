"""Saves, beside an optimizer, the gradients that have accumulated since its last step."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headrace._base._loop_recording import recording
from headrace._loops import _compat
from headrace._state._flatten import FlatEntry, join
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import MAPPING_TYPES, Node, kind_of

_KEY = "accumulation"
# The attribute of a gradient that has its version at the step that used it.
_USED = "headrace_used_version"


def watch_steps(kind: Any, has_stepped: Callable[[Any], bool]) -> None:
    """Marks the gradients that a step of `kind` has used. Many loops clear them only later."""
    stock = kind.step

    @functools.wraps(stock)
    def step(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(wrapper, *args, **kwargs)
        if recording.is_on and not torch.compiler.is_compiling() and has_stepped(wrapper):
            for parameter in _parameters(wrapper):
                if (gradient := parameter.grad) is not None:
                    setattr(gradient, _USED, _compat.version_of(gradient))
        return result

    kind.step = step


def flatten(entry: FlatEntry, optimizer: Any, path: str, batches: int = 0) -> Node:
    """Flattens an optimizer, with its pending gradients and the library's count of `batches`."""
    flat, node = entry.state, entry.flatten(optimizer, path)

    def add() -> None:
        _refuse_unreduced(entry, optimizer, path)
        gradients = {
            flat.parameter_names.get(id(parameter), position): gradient
            for position, parameter in enumerate(_parameters(optimizer))
            if (gradient := parameter.grad) is not None
            and getattr(gradient, _USED, None) != _compat.version_of(gradient)
        }
        if not gradients and not batches:
            return
        if (kind := kind_of(node)) not in MAPPING_TYPES:
            raise entry.refusal(path, "it has pending gradients; save after its step")
        pending = {"batches": batches, "gradients": gradients}
        node[kind] = [_KEY, entry.flatten(pending, join(path, _KEY)), *node[kind]]

    flat.postponed.append(add)
    return node


def fill(
    entry: SavedEntry, node: Node, optimizer: Any, path: str, set_batches: Callable[[int], None]
) -> None:
    plan, kind, pending = entry.plan, kind_of(node), {}
    if kind in MAPPING_TYPES and node[kind][:1] == [_KEY]:
        pending, node = entry.items(node[kind][1]) or {}, node | {kind: node[kind][2:]}
    entry.unflatten(node, optimizer, path)

    def plan_gradients() -> None:
        parameters = list(_parameters(optimizer))
        gradients = {}
        for name, each in (entry.items(pending.get("gradients")) or {}).items():
            where = join(path, f"{_KEY}.gradients.{name}")
            is_position = type(name) is int and name < len(parameters)
            parameter = parameters[name] if is_position else plan.parameters.get(name)
            if parameter is None:
                plan.mismatch(where, "has no parameter in the state; restore the model with it")
            else:
                is_sparse = kind_of(each) == "sparse"
                target = ABSENT if is_sparse else torch.empty_like(parameter, requires_grad=False)
                gradients[id(parameter)] = entry.unflatten(each, target, where)

        def load() -> None:
            for parameter in parameters:
                gradient = gradients.get(id(parameter))
                parameter.grad = None if gradient is None else gradient.to(parameter.device)
            set_batches(pending.get("batches", 0))

        plan.then(path, load)

    plan.postponed.append(plan_gradients)


def _parameters(optimizer: Any) -> Iterator[Any]:
    groups = getattr(optimizer, "param_groups", ())  # One that wraps others may have none.
    return (each for group in groups for each in group["params"])


def _refuse_unreduced(entry: FlatEntry, optimizer: Any, path: str) -> None:
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    modules = (m for model in entry.state.models for m in model.modules() if isinstance(m, sharded))
    unreduced = {id(each) for module in modules for each in _compat.unreduced_gradients(module)}
    if unreduced and not unreduced.isdisjoint(map(id, _parameters(optimizer))):
        raise entry.refusal(
            path,
            "FSDP2 holds gradients that it has not reduced yet; save after the optimizer's step, "
            "or synchronize the gradients of every batch",
        )
