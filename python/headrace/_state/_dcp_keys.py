"""Recovers from the live state what DCP's flattening has lost.

DCP turns every key into text, forgets the classes of mappings, and stores nothing of an empty one.
Its own load does not suffer from that, because it fills the state dict that the job has made.
"""

from collections.abc import Mapping
from typing import Any

from headrace._state._flatten import FlatEntry, FlatState
from headrace._state._renaming import pairs_of
from headrace._state._type_registry import MAPPING_TYPES, TYPES, Node
from headrace._state._unflatten import fill_stateful

_TAGS = {kind: tag for tag, kind in MAPPING_TYPES.items() if tag != "default_dict"}


def with_live_keys(node: Node, target: Any) -> Node:
    """Returns the tree with the keys and empty mappings that `target` has in the same places."""
    if type(node) is list and isinstance(target, list):
        live = dict(enumerate(target))
        return [with_live_keys(each, live.get(index)) for index, each in enumerate(node)]
    if type(node) is not dict or "flattened" not in node:
        return node
    if TYPES[type(target)].fill is fill_stateful:
        target = target.state_dict()
    elif hasattr(target, "param_groups"):
        return _nested_optimizer(node, target.param_groups)
    if not isinstance(target, Mapping):
        return node
    saved = dict(pairs_of(node) or ())
    flat = []
    for key, value in target.items():
        if str(key) in saved:
            flat += [_node_of(key), with_live_keys(saved.pop(str(key)), value)]
        elif _is_hollow(value):
            flat += [_node_of(key), with_live_keys({"dict": [], "flattened": True}, value)]
    flat += [part for pair in saved.items() for part in pair]
    return {_TAGS.get(type(target), "dict"): flat}


def _node_of(key: Any) -> Node:
    return key if type(key) is str else FlatEntry(FlatState(), "").flatten_key(key, "")


def _is_hollow(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(_is_hollow, value.values()))


def _nested_optimizer(node: Node, live_groups: list[dict[str, Any]]) -> Node:
    """Undoes `flatten_optimizer_state_dict`, which gives keys such as "state.NAME.exp_avg".

    That form has settings for each parameter. Equal neighbours make a group of up to the live size.
    """
    parts: dict[str, dict[str, list[Node]]] = {"state": {}, "param_groups": {}}
    for key, child in pairs_of(node) or ():
        part, _, rest = key.partition(".")
        name, _, member = rest.rpartition(".")
        if part not in parts or not name:
            return node
        parts[part].setdefault(name, []).extend([member, child])
    sizes = [len(group["params"]) for group in live_groups]
    groups: list[tuple[list[str], list[Node]]] = []
    for name, settings in parts["param_groups"].items():
        is_full = 0 < len(groups) <= len(sizes) and len(groups[-1][0]) == sizes[len(groups) - 1]
        if not groups or is_full or groups[-1][1] != settings:
            groups.append(([], settings))
        groups[-1][0].append(name)
    state = [part for name, each in parts["state"].items() for part in (name, {"dict": each})]
    packed = [{"dict": [*settings, "params", names]} for names, settings in groups]
    return {"dict": ["state", {"dict": state}, "param_groups", packed]}
