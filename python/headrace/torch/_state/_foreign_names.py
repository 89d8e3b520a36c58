"""Matches the names in another tool's state dict with a module's, as that tool's own load would."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

from torch.nn import Module

from headrace._state._flatten import join
from headrace._state._type_registry import Node
from headrace.torch import _compat

_WRAPPERS = {*_compat.WRAPPER_ATTRIBUTES, "module"}


def _unwrapped(name: str, wrappers: Collection[str] = _WRAPPERS) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers)


def _core_of(name: str, module: Module) -> str:
    """Returns what is left of a name without wrappers, and without the base model's prefix."""
    prefix = getattr(module, "base_model_prefix", "")
    return _unwrapped(name).removeprefix(f"{prefix}.") if prefix else _unwrapped(name)


def without_wrappers(keys: list[Any], layers: Collection[str]) -> list[Any]:
    """Removes wrappers' parts from saved keys, except a part that one of the `layers` has too."""
    wrappers = _WRAPPERS - {part for name in layers for part in name.split(".")}
    plain = [_unwrapped(key, wrappers) if type(key) is str else key for key in keys]
    names = [key for key in plain if type(key) is str]
    return plain if len(set(names)) == len(names) else keys


def skip_live_names(skipped: set[str], path: str, module: Module, unsaved: list[str]) -> None:
    """Adds to `skipped` the paths of the `unsaved` members that were saved with other prefixes."""
    start = join(path, "")
    cores = {_core_of(n.removeprefix(start), module) for n in skipped if n.startswith(start)}
    skipped.update(join(path, name) for name in unsaved if _core_of(name, module) in cores)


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
    core_of = functools.partial(_core_of, module=module)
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
