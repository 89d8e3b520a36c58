"""Stores views that overlap as one base tensor, and the place of each view within it."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from headrace import _native
from headrace._state._flatten import BASE_PREFIX, FlatEntry, FlatState, to_json
from headrace._state._type_registry import Node

# A node with any other member, such as that of a parameter or a shard, keeps its own elements.
_PLAIN_MEMBERS = {"tensor", "array", "device", "strides", "order", "requires_grad"}


def merge_overlapping(flat: FlatState, views: _native.Views) -> list[int]:
    """Replaces overlapping views by their bases, in `views` and in the trees.

    It returns the indices of those that it replaced. The entry "model" stays as it is, since other
    tools read its tensors by name.
    """

    @functools.cache
    def places() -> list[tuple[FlatEntry, str]]:
        return [(entry, name) for entry in flat.entries for name in entry.tensors]

    @functools.cache
    def parsed(entry: FlatEntry) -> tuple[Node, dict[str, Node]]:
        tree = json.loads(entry.text)
        return tree, dict(_tensor_nodes(tree))

    def is_free(index: int) -> bool:
        entry, name = places()[index]
        key = id(entry.tensors[name])
        if entry.name == "model" or key in flat.parameter_names or key in flat.optimized:
            return False
        node = parsed(entry)[1].get(name)
        return node is not None and node.keys() <= _PLAIN_MEMBERS

    replaced = _native.merge_overlapping(views, is_free)
    new_names: dict[FlatEntry, dict[str, str]] = {}
    for index, geometry in replaced.items():
        entry, name = places()[index]
        node = parsed(entry)[1][name]
        new_name = new_names.setdefault(entry, {})[name] = BASE_PREFIX + name
        node["tensor" if "tensor" in node else "array"] = new_name
        node["view"] = geometry
    for entry, names in new_names.items():
        entry.text = to_json(parsed(entry)[0])
        entry.tensors = {names.get(name, name): each for name, each in entry.tensors.items()}
    return list(replaced)


def _tensor_nodes(node: Any) -> Iterator[tuple[str, Node]]:
    if type(node) is dict and type(name := node.get("tensor", node.get("array"))) is str:
        yield name, node
    elif type(node) in {dict, list}:
        for each in node.values() if type(node) is dict else node:
            yield from _tensor_nodes(each)
