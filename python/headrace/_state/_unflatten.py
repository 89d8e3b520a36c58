"""Matches a saved tree with the caller's state, and hands each node to its type handler."""

import collections
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from headrace._framework import _frameworks
from headrace._state._attributes import held_by
from headrace._state._flatten import join
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import (
    MAPPING_TYPES,
    TYPES,
    Node,
    builder_for,
    is_stateful,
    kind_of,
)


def unflatten(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    """Plans the restore of any node: a live target is filled, and other values are built anew."""
    if entry.is_for_loader and target is ABSENT and type(node) is dict:
        if path in entry.plan.nested:
            with _for_loader(entry, False):
                return unflatten(entry, node, entry.plan.nested.pop(path), path)
        if "object" in node:
            entry.plan.mismatch(
                path,
                "was saved as an object inside another's state dict, which now has no object "
                "there; create the object before restoring",
            )
    if target is not ABSENT and (fill := TYPES[type(target)].fill):
        return fill(entry, node, target, path)
    kind = kind_of(node)
    if target is not ABSENT and not _can_fill(kind, target) and holds_live_objects(target):
        entry.plan.mismatch(path, f"holds tensors or objects, but was saved as a {kind}")
        return target
    return node if kind == "value" else builder_for(node, kind)(entry, node, target, path)


def _is_filled_in_place(value: Any) -> bool:
    return TYPES[type(value)].fill is not None


def is_live_object(value: Any) -> bool:
    """Whether the value is a module, a parameter, a generator or the like, and not mere data."""
    is_tensor = any(isinstance(value, adapter.tensor_type) for adapter in _frameworks.loaded())
    return getattr(value, "requires_grad", False) if is_tensor else _is_filled_in_place(value)


def holds_live_objects(target: Any, counts: Callable[[Any], bool] = _is_filled_in_place) -> bool:
    """Whether the target is, or contains, a value that the caller expects to be filled in place."""
    pending, seen = [target], set()
    while pending:
        value = pending.pop()
        if counts(value):
            return True
        if isinstance(value, dict | list | tuple | collections.deque) and id(value) not in seen:
            seen.add(id(value))
            pending += reversed(value.values() if isinstance(value, dict) else value)
    return False


def _can_fill(kind: str, container: Any) -> bool:
    if isinstance(container, dict):
        return kind in MAPPING_TYPES
    return kind in {"list", "tuple", "named_tuple", "deque"}


def fill_stateful(entry: SavedEntry, node: Node, target: Any, path: str, last: bool = False) -> Any:
    """Plans a call to the `load_state_dict` of `target`.

    The target's `state_dict` may have side effects, so it is called only when the saved state may
    hold objects or sharded tensors, whose live counterparts are then needed.
    """
    plan, live = entry.plan, None
    if not last:
        text = json.dumps(node)
        may_be_sharded = (plan.has_peers or plan.resized_rank is not None) and '"tensor":' in text
        if may_be_sharded or '"object":' in text or _names_an_object(entry, node, target):
            live = target.state_dict()
            plan.sharding_templates.update(_leaves_of(live, path) if may_be_sharded else ())
    state = unflatten_for_loader(entry, state_dict_node(node), live, path)
    plan.stateful_objects[path] = target

    def load() -> None:
        if path not in plan.left_out:
            with contextlib.ExitStack() as stack:
                for adapter in _frameworks.training():
                    stack.enter_context(adapter.loading(target))
                has_load = hasattr(type(target), "load_state_dict")  # Paddle has another name.
                (target.load_state_dict if has_load else target.set_state_dict)(state)

    plan.then(path, load, last=last)
    return target


def _names_an_object(entry: SavedEntry, node: Node, target: Any) -> bool:
    """Whether a saved key names an attribute with an object. Old checkpoints do not mark those."""
    attributes = getattr(target, "__dict__", {})
    named = [attributes[key] for key in entry.items(node) or () if key in attributes]
    return bool(held_by(named))


def unflatten_for_loader(entry: SavedEntry, node: Node, live: Any, path: str) -> Any:
    """Builds a value for an object's `load_state_dict`. `live` is what the object has there now.

    A saved object cannot be built anew, so the one at the same place in `live` is filled and used.
    """
    entry.plan.nested.update(
        (where, each) for where, each in _leaves_of(live, path) if is_stateful(type(each))
    )
    with _for_loader(entry, True):
        return entry.unflatten(node, ABSENT, path)


def state_dict_node(node: Node) -> Node:
    """Returns the node of an object's state dict: the object's node without the "object" mark."""
    return {k: v for k, v in node.items() if k != "object"} if type(node) is dict else node


@contextlib.contextmanager
def _for_loader(entry: SavedEntry, value: bool) -> Iterator[None]:
    before, entry.is_for_loader = entry.is_for_loader, value
    try:
        yield
    finally:
        entry.is_for_loader = before


def _leaves_of(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    is_container = isinstance(value, dict | list | tuple | collections.deque)
    if is_container and not is_stateful(type(value)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves_of(item, join(path, key))
    else:
        yield path, value


def restore_generator(
    entry: SavedEntry,
    node: Node,
    path: str,
    name: str,
    generator: Any,
    put: Callable[[Any], object],
) -> Any:
    """Plans a call to `put` with the saved state of a generator, whose stored type is `name`.

    The call comes last, because other objects may draw numbers as they load. A generator that is
    built for an object's `load_state_dict` gets its state before that runs, since it may be copied.
    """
    if kind_of(node) == "generator" and node["type"] == name:
        state = entry.unflatten(node["generator"], ABSENT, path)
        entry.plan.then(path, lambda: put(state), last=not entry.is_for_loader)
    else:
        entry.plan.mismatch(path, f"is a generator of type {name}, but was not saved as one")
    return generator
