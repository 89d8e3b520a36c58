"""Matches the names in another tool's state dict with a module's, as that tool's own load would."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from torch.nn import Module

from headrace._state._type_registry import Node
from headrace.torch import _compat

_WRAPPERS = {*_compat.WRAPPER_ATTRIBUTES, "module"}


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def versions_by_live_name(saved: dict[str, Any], layers: Collection[str]) -> dict[str, Any]:
    """Returns a state dict's metadata by the names of `layers`, where wrappers changed those."""
    innermost = {_unwrapped(name): each for name, each in saved.items()}
    if any(name != _unwrapped(name) for name in layers):  # It has a layer that is named so.
        return {name: innermost.get(_unwrapped(name), {}) for name in layers} | saved
    return innermost


def under_live_names(
    saved: dict[Any, Node], is_ordered: bool, module: Module, live: Sequence[tuple[str, Any]]
) -> dict[Any, Node]:
    """Returns the saved members under the names that they have in `live`.

    It also adds the weights that were left out for being tied. Unless the format `is_ordered`, the
    members come in the module's order.
    """
    names = dict(live)
    prefix = getattr(module, "base_model_prefix", "")

    def core_of(name: str) -> str:
        return _unwrapped(name).removeprefix(f"{prefix}.") if prefix else _unwrapped(name)

    unmatched: dict[str, list[str]] = {}
    for name in names.keys() - saved.keys():
        unmatched.setdefault(core_of(name), []).append(name)
    obsolete = _compat.obsolete_key_patterns(module)
    members = {}
    for name, node in saved.items():
        if name in names or type(name) is not str:
            members[name] = node
        elif len(unmatched.get(core_of(name), ())) == 1:
            members[unmatched.pop(core_of(name))[0]] = node
        elif not any(re.search(pattern, name) for pattern in obsolete):
            members[name] = node

    node_of = {id(value): members[name] for name, value in live if name in members}
    tied = {n: node_of[id(value)] for n, value in live if n not in members and id(value) in node_of}
    if is_ordered and not tied:
        return members
    members |= tied
    return {name: members[name] for name in names if name in members} | members
