"""Matches a saved tree with the caller's state: containers here, and the rest through adapters."""

import collections
import contextlib
import functools
import json
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from headrace import _frameworks, _values
from headrace._attributes import held_by
from headrace._capture import join
from headrace._nodes import COLLECTION_TYPES, FRAMEWORK_KINDS, MAPPING_TYPES, framework_of, kind_of
from headrace._plan import ABSENT, Decoder, SavedEntry
from headrace._values import Node


def decode(entry: SavedEntry, node: Node, template: Any, path: str) -> Any:
    """The decoder for a node of any kind."""
    if entry.is_for_loader and template is ABSENT and type(node) is dict:
        if path in entry.plan.nested:
            with _for_loader(entry, False):
                return decode(entry, node, entry.plan.nested.pop(path), path)
        if "object" in node:
            entry.plan.mismatch(
                path,
                "was saved as an object inside another's state dict, which now has no object "
                "there; create the object before restoring",
            )
    if template is not ABSENT and (filler := _filler_of(template)):
        return filler(entry, node, template, path)
    kind = kind_of(node)
    if template is not ABSENT and not _can_fill(kind, template) and _holds_live_objects(template):
        entry.plan.mismatch(path, f"holds tensors or objects, but was saved as a {kind}")
        return template
    if kind == "value":
        return node
    if kind in _values.DECODERS:
        return _values.DECODERS[kind](node[kind])
    if kind == "tensor":
        maker = _frameworks.named(_frameworks.stand_in_for(framework_of(node)))
        return maker.DECODERS[kind](entry, node, template, path)
    if kind in FRAMEWORK_KINDS:
        return _frameworks.named(FRAMEWORK_KINDS[kind]).DECODERS[kind](entry, node, template, path)
    return _DECODERS[kind](entry, node, template, path)


def _filler_of(value: object) -> Decoder | None:
    kind: type = type(value)
    return _filler_for(kind)


@functools.lru_cache(maxsize=1024)
def _filler_for(kind: type) -> Decoder | None:
    if kind is random.Random:
        return _decode_generator
    for adapter in _frameworks.loaded():
        if filler := adapter.filler_for(kind):
            return filler
    return fill_stateful if _values.is_stateful(kind) else None


def _is_object(value: Any) -> bool:
    """A module, a parameter, a generator or the like, as against data."""
    is_tensor = any(isinstance(value, adapter.TENSOR) for adapter in _frameworks.loaded())
    return getattr(value, "requires_grad", False) if is_tensor else bool(_filler_of(value))


def _holds_live_objects(template: Any, counts: Callable[[Any], object] = _filler_of) -> bool:
    """Whether it has something in it that the caller expects to be filled where it is."""
    pending, seen = [template], set()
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

    Its `state_dict` may have effects, so that is called only to find objects or sharded tensors.
    """
    plan, live = entry.plan, None
    if not last:
        text = json.dumps(node)
        may_be_sharded = (plan.has_peers or plan.newcomer is not None) and '"tensor":' in text
        if may_be_sharded or '"object":' in text or _names_an_object(entry, node, target):
            live = target.state_dict()
            plan.likes.update(_leaves_of(live, path) if may_be_sharded else ())
    state = decode_for_loader(entry, state_dict_node(node), live, path)
    plan.loaders[path] = target

    def load() -> None:
        if path not in plan.left_out:
            with contextlib.ExitStack() as stack:
                for adapter in _frameworks.training():
                    stack.enter_context(adapter.loading(target))
                _values.load_state(target, state)

    plan.then(path, load, last=last)
    return target


def _names_an_object(entry: SavedEntry, node: Node, target: Any) -> bool:
    """Whether a saved key names an attribute with an object. Old checkpoints do not mark those."""
    attributes = getattr(target, "__dict__", {})
    named = [attributes[key] for key in entry.items(node) or () if key in attributes]
    return bool(held_by(named))


def decode_for_loader(entry: SavedEntry, node: Node, live: Any, path: str) -> Any:
    """Gives a new value to hand to an object's loader. `live` is what the object has there now.

    A saved object cannot be made anew, so the one at the same place in `live` is filled and given.
    """
    entry.plan.nested.update(
        (where, each) for where, each in _leaves_of(live, path) if _values.is_stateful(type(each))
    )
    with _for_loader(entry, True):
        return entry.decode(node, ABSENT, path)


def state_dict_node(node: Node) -> Node:
    """Gives the node of an object's state dict, which is the object's own without its mark."""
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
    if is_container and not _values.is_stateful(type(value)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves_of(item, join(path, key))
    else:
        yield path, value


def _decode_mapping(entry: SavedEntry, node: Node, template: Any, path: str) -> Any:
    saved = entry.items(node) or {}
    had = template if isinstance(template, dict) else {}
    unsaved = {k: v for k, v in had.items() if k not in saved and _holds_live_objects(v)}
    for key in unsaved:
        entry.plan.mismatch(join(path, key), "is not in the checkpoint")
    if unsaved:  # probably renamed, so say what else there is
        for key in (key for key in saved if key not in had):
            entry.plan.mismatch(join(path, key), "is not in the state")
        saved = {key: item for key, item in saved.items() if key in had}

    values = {k: entry.decode(item, had.get(k, ABSENT), join(path, k)) for k, item in saved.items()}
    kind = MAPPING_TYPES[kind_of(node)]
    factory = [_values.FACTORIES[node["factory"]]] if kind is collections.defaultdict else []
    mapping = kind(*factory, values | unsaved)
    if had:
        for adapter in _frameworks.training():
            adapter.follow_state_dict(entry.plan, had, path)
    if not entry.plan.claim(template, kind):
        return mapping
    entry.plan.then(path, lambda: _replace_items(template, mapping))
    return template


def _replace_items(target: Any, source: Mapping[Any, Any]) -> None:
    target.clear()
    for key, value in source.items():
        target[key] = value
    if isinstance(target, collections.defaultdict) and isinstance(source, collections.defaultdict):
        target.default_factory = source.default_factory


def _decode_items(entry: SavedEntry, nodes: list[Node], template: Any, path: str) -> list[Any]:
    had = list(template) if isinstance(template, list | tuple | collections.deque) else []
    items = [
        entry.decode(node, had[i] if i < len(had) else ABSENT, join(path, i))
        for i, node in enumerate(nodes)
    ]
    # A list of data may have had any length; another number of modules is another program.
    if len(had) != len(nodes) and _holds_live_objects(had[len(nodes) :] or had, _is_object):
        entry.plan.mismatch(path, f"has {len(had)} items, but was saved with {len(nodes)}")
        return items[: len(had)] + had[len(nodes) :]
    return items


def _decode_list(entry: SavedEntry, node: Node, template: Any, path: str) -> Any:
    items = _decode_items(entry, node, template, path)
    if not entry.plan.claim(template, list):
        return items
    entry.plan.then(path, lambda: template.__setitem__(slice(None), items))
    return template


def _decode_collection(entry: SavedEntry, node: Node, template: Any, path: str) -> Any:
    name = kind_of(node)
    kind = COLLECTION_TYPES[name]
    items = _decode_items(entry, node[name], template, path)
    value = kind(items, node["maxlen"]) if kind is collections.deque else kind(items)
    mutable = kind is set or getattr(template, "maxlen", ABSENT) == node.get("maxlen")
    if not (mutable and entry.plan.claim(template, kind)):
        return value
    entry.plan.then(path, template.clear)
    entry.plan.then(
        path,
        functools.partial(set.update if kind is set else collections.deque.extend, template, value),
    )
    return template


def _decode_named_tuple(entry: SavedEntry, node: Node, template: Any, path: str) -> Any:
    items = _decode_items(entry, node["named_tuple"], template, path)
    fields = tuple(node["fields"])
    # Importing the saved class would run code, so without a template it is a look-alike.
    fits = _values.is_named_tuple(type(template)) and template._fields == fields
    return (type(template) if fits else _named_tuple(node["type"], fields))._make(items)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)  # noqa: PYI024


def restore_generator(
    entry: SavedEntry,
    node: Node,
    path: str,
    name: str,
    generator: Any,
    put: Callable[[Any], object],
) -> Any:
    """Gives a generator of the type `name` its state, through `put`.

    That comes last, since other objects may draw as they load. One that is made for an object's
    loader gets its state first, since the loader may copy it.
    """
    if kind_of(node) == "generator" and node["type"] == name:
        state = entry.decode(node["generator"], ABSENT, path)
        entry.plan.then(path, lambda: put(state), last=not entry.is_for_loader)
    else:
        entry.plan.mismatch(path, f"is a generator of type {name}, but was not saved as one")
    return generator


def _decode_generator(entry: SavedEntry, node: Node, template: Any, path: str) -> Any:
    if type(template) is not random.Random:
        if (name := node["type"]) != "python":
            adapter = _frameworks.named("torch" if name.startswith("torch") else "numpy")
            return adapter.DECODERS["generator"](entry, node, ABSENT, path)
        template = random.Random()
    return restore_generator(entry, node, path, "python", template, template.setstate)


_DECODERS: dict[str, Decoder] = {
    "list": _decode_list,
    "named_tuple": _decode_named_tuple,
    "generator": _decode_generator,
    **dict.fromkeys(MAPPING_TYPES, _decode_mapping),
    **dict.fromkeys(COLLECTION_TYPES, _decode_collection),
}
