"""The rules by which a saved tree meets the live objects of the caller's state.

The walk is in python/bindings/state/unflattener.cpp, which uses this module's public names.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from headrace import _native
from headrace._framework import _frameworks
from headrace._state._attributes import held_by
from headrace._state._flatten import join, to_json
from headrace._state._restore_plan import ABSENT, RestorePlan, SavedEntry
from headrace._state._type_registry import TYPES, Node, is_stateful, kind_of

# By a key, a function to call with each dict that has the key and that a restore will fill, and
# with the dict's path. An adapter adds one to recognize the state dicts of its framework's objects.
DICT_OBSERVERS: dict[str, Callable[[RestorePlan, dict[Any, Any], str], None]] = {}


def nested_object(entry: SavedEntry, node: Node, path: str) -> Any:
    """Fills and returns the object at this path of a live state dict, or else returns `ABSENT`."""
    if path in entry.plan.nested:
        with _for_loader(entry, False):
            return entry.unflatten(node, entry.plan.nested.pop(path), path)
    if "object" in node:
        entry.plan.mismatch(
            path,
            "was saved as an object inside another's state dict, which now has no object "
            "there; create the object before restoring",
        )
    return ABSENT


def unsaved_items(entry: SavedEntry, node: Node, had: dict[Any, Any], path: str) -> dict[Any, Any]:
    """Returns the items of a dict that stay, though unsaved, because they hold live objects."""
    saved = entry.items(node) or {}
    unsaved = {k: v for k, v in had.items() if k not in saved and holds_live_objects(v)}
    for key in unsaved:
        entry.plan.mismatch(join(path, key), "is not in the checkpoint")
    if unsaved:  # The keys were probably renamed, so the error also lists the saved ones.
        for key in (key for key in saved if key not in had):
            entry.plan.mismatch(join(path, key), "is not in the state")
    if type(had) in {dict, collections.OrderedDict}:
        lost = [key for key in had if type(key) is str and key not in saved and key not in unsaved]
        entry.plan.warn_of_unsaved(path, lost, "each is removed")
    return unsaved


def must_keep_length(entry: SavedEntry, had: Sequence[Any], saved_length: int, path: str) -> bool:
    """Records a mismatch if `had` is a list of modules or parameters, and not one of data."""
    keeps = holds_live_objects(list(had)[saved_length:] or list(had), is_live_object)
    if keeps:
        entry.plan.mismatch(path, f"has {len(had)} items, but was saved with {saved_length}")
    return keeps


def _is_filled_in_place(value: Any) -> bool:
    handler = TYPES[type(value)]
    return handler.fill is not None and handler.members is None


def is_live_object(value: Any) -> bool:
    """Whether the value is a module, a parameter, a generator or the like, and not mere data."""
    is_tensor = any(isinstance(value, adapter.tensor_type) for adapter in _frameworks.loaded())
    return getattr(value, "requires_grad", False) if is_tensor else _is_filled_in_place(value)


def holds_live_objects(target: Any, counts: Callable[[Any], bool] = _is_filled_in_place) -> bool:
    """Whether the target is, or contains, a value that the caller expects to be filled in place."""
    return any(map(counts, _native.leaves_in(target)))


def fill_stateful(entry: SavedEntry, node: Node, target: Any, path: str, last: bool = False) -> Any:
    """Plans a call to the `load_state_dict` of `target`.

    The target's `state_dict` may have side effects, so it is called only when the saved state may
    hold objects or sharded tensors, whose live counterparts are then needed.
    """
    plan, live = entry.plan, None
    if not last:
        text = to_json(node, entry.labels)
        may_be_sharded = (plan.has_peers or plan.resized_rank is not None) and '"tensor":' in text
        if may_be_sharded or '"object":' in text or _names_an_object(entry, node, target):
            live = target.state_dict()
            if may_be_sharded:
                plan.sharding_templates.update(_native.leaves_by_path(live, path))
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
    leaves = _native.leaves_by_path(live, path).items()
    entry.plan.nested.update((where, each) for where, each in leaves if is_stateful(type(each)))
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
    if entry.plan.is_foreign and kind_of(node) in {"tensor", "tuple", "dict"}:
        node = {"generator": node, "type": name}  # Other tools save a generator's bare state.
    if kind_of(node) == "generator" and node["type"] == name:
        state = entry.unflatten(node["generator"], ABSENT, path)
        entry.plan.then(path, lambda: put(state), last=not entry.is_for_loader)
    else:
        entry.plan.mismatch(path, f"is a generator of type {name}, but was not saved as one")
    return generator
