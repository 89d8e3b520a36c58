"""The type handlers for Python's own values: scalars, containers, generators and plain objects."""

import base64
import collections
import functools
import math
import random
import struct
from collections.abc import Callable, Mapping
from pathlib import Path, PosixPath
from typing import Any

from headrace._base._checks import is_text
from headrace._state._flatten import FlatEntry, join, to_json
from headrace._state._restore_plan import ABSENT, RestorePlan, SavedEntry
from headrace._state._type_registry import (
    MAPPING_TYPES,
    Flatten,
    Node,
    TypeHandler,
    is_stateful,
    kind_of,
    register_type,
)
from headrace._state._unflatten import (
    fill_stateful,
    holds_live_objects,
    is_live_object,
    restore_generator,
)

COLLECTION_TYPES: dict[str, type[Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}
_TAG_OF = {kind: tag for tag, kind in (MAPPING_TYPES | COLLECTION_TYPES).items()}
# The factories of a defaultdict that a checkpoint can name without naming code.
_FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind for kind in (bool, bytes, dict, float, int, list, set, str, tuple)
}
# Each of these is called with a dict that a restore will fill, and the dict's path. An adapter adds
# one if it can recognize the state dicts of its framework's objects.
DICT_OBSERVERS: list[Callable[[RestorePlan, dict[Any, Any], str], None]] = []

# Scalars

_SCALAR_PARSERS: dict[str, Callable[[Any], Any]] = {}


def parse_scalar(node: Node) -> Any:
    """Returns the value of a scalar's node. It needs no checkpoint, and raises on other nodes."""
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    return _SCALAR_PARSERS[tag](content)


def to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _register_scalar(
    kind: type, flatten: Flatten, parse: Callable[[Any], Any], tag: str = ""
) -> None:
    """Registers a scalar type. `parse` takes the member `tag`, by default the type's name."""
    tag = tag or kind.__name__
    _SCALAR_PARSERS[tag] = parse
    builders = {tag: lambda _entry, node, _target, _path: parse(node[tag])}
    register_type(kind, TypeHandler(flatten, builders=builders, is_scalar=True))


def _flatten_int(_entry: FlatEntry, value: int, _path: str) -> Node:
    return value if -(2**63) <= value < 2**63 else {"int": hex(value)}


def _flatten_float(_entry: FlatEntry, value: float, _path: str) -> Node:
    return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}


def _flatten_str(_entry: FlatEntry, value: str, _path: str) -> Node:
    return value if is_text(value) else {"str": to_base64(value.encode(errors="surrogatepass"))}


def _flatten_complex(_entry: FlatEntry, value: complex, _path: str) -> Node:
    return {"complex": struct.pack(">dd", value.real, value.imag).hex()}


def _flatten_bytes(_entry: FlatEntry, value: bytes | bytearray, _path: str) -> Node:
    return {type(value).__name__: to_base64(value)}


def _flatten_range(entry: FlatEntry, value: range, path: str) -> Node:
    return {"range": entry.flatten_all((value.start, value.stop, value.step), path)}


def _flatten_path(entry: FlatEntry, value: Path, path: str) -> Node:
    return {"path": _flatten_str(entry, str(value), path)}


_AS_IT_IS = TypeHandler(lambda _entry, value, _path: value, is_scalar=True)
register_type(type(None), _AS_IT_IS)
register_type(bool, _AS_IT_IS)
_register_scalar(int, _flatten_int, lambda digits: int(digits, 16))
_register_scalar(float, _flatten_float, lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0])
_register_scalar(str, _flatten_str, lambda s: base64.b64decode(s).decode(errors="surrogatepass"))
_register_scalar(
    complex, _flatten_complex, lambda s: complex(*struct.unpack(">dd", bytes.fromhex(s)))
)
_register_scalar(bytes, _flatten_bytes, base64.b64decode)
_register_scalar(bytearray, _flatten_bytes, lambda data: bytearray(base64.b64decode(data)))
_register_scalar(range, _flatten_range, lambda bounds: range(*map(parse_scalar, bounds)))
_register_scalar(PosixPath, _flatten_path, lambda text: Path(parse_scalar(text)), "path")


# Mappings


def flatten_mapping(entry: FlatEntry, value: Any, path: str) -> Node:
    items: list[Node] = []
    prefix, types = path and f"{path}.", entry.types
    for key, item in value.items():
        items.append(key if type(key) is str and key.isascii() else entry.flatten_key(key, path))
        handler = types[type(item)]
        if handler.is_scalar:
            items.append(handler.flatten(entry, item, path))
        else:
            items.append(entry.flatten(item, f"{prefix}{key}"))
    tag = _TAG_OF[type(value)]
    if tag != "default_dict":
        return {tag: items}
    factory = getattr(value.default_factory, "__name__", None)
    if _FACTORIES.get(factory) is not value.default_factory:
        raise entry.refusal(path, "a defaultdict's factory must be a built-in type, such as list")
    return {tag: items, "factory": factory}


def _build_mapping(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    saved = entry.items(node) or {}
    had = target if isinstance(target, dict) else {}
    unsaved = {k: v for k, v in had.items() if k not in saved and holds_live_objects(v)}
    for key in unsaved:
        entry.plan.mismatch(join(path, key), "is not in the checkpoint")
    if unsaved:  # The keys were probably renamed, so the error also lists the saved ones.
        for key in (key for key in saved if key not in had):
            entry.plan.mismatch(join(path, key), "is not in the state")
        saved = {key: item for key, item in saved.items() if key in had}

    values = {k: entry.unflatten(v, had.get(k, ABSENT), join(path, k)) for k, v in saved.items()}
    kind = MAPPING_TYPES[kind_of(node)]
    factory = [_FACTORIES[node["factory"]]] if kind is collections.defaultdict else []
    mapping = kind(*factory, values | unsaved)
    if had:
        for observer in DICT_OBSERVERS:
            observer(entry.plan, had, path)
    if not entry.plan.claim(target, kind):
        return mapping
    entry.plan.then(path, lambda: _replace_items(target, mapping))
    return target


def _replace_items(target: Any, source: Mapping[Any, Any]) -> None:
    target.clear()
    for key, value in source.items():
        target[key] = value
    if isinstance(target, collections.defaultdict) and isinstance(source, collections.defaultdict):
        target.default_factory = source.default_factory


for _tag, _kind in MAPPING_TYPES.items():
    register_type(_kind, TypeHandler(flatten_mapping, builders={_tag: _build_mapping}))


# Sequences and sets


def _unflatten_items(entry: SavedEntry, nodes: list[Node], target: Any, path: str) -> list[Any]:
    had = list(target) if isinstance(target, list | tuple | collections.deque) else []
    items = [
        entry.unflatten(node, had[i] if i < len(had) else ABSENT, join(path, i))
        for i, node in enumerate(nodes)
    ]
    # A list of data may change its length, but a list of modules or parameters may not.
    if len(had) != len(nodes) and holds_live_objects(had[len(nodes) :] or had, is_live_object):
        entry.plan.mismatch(path, f"has {len(had)} items, but was saved with {len(nodes)}")
        return items[: len(had)] + had[len(nodes) :]
    return items


def _build_list(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    items = _unflatten_items(entry, node, target, path)
    if not entry.plan.claim(target, list):
        return items
    entry.plan.then(path, lambda: target.__setitem__(slice(None), items))
    return target


def _flatten_collection(entry: FlatEntry, value: Any, path: str) -> Node:
    tag = _TAG_OF[type(value)]
    if tag in {"set", "frozenset"}:
        # A set's own order depends on the process, which would make equal ranks seem to differ.
        return {tag: sorted((entry.flatten_key(member, path) for member in value), key=to_json)}
    node: Node = {tag: entry.flatten_all(value, path)}
    return node | {"maxlen": value.maxlen} if tag == "deque" else node


def _build_collection(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    tag = kind_of(node)
    kind = COLLECTION_TYPES[tag]
    items = _unflatten_items(entry, node[tag], target, path)
    value = kind(items, node["maxlen"]) if kind is collections.deque else kind(items)
    mutable = kind is set or getattr(target, "maxlen", ABSENT) == node.get("maxlen")
    if not (mutable and entry.plan.claim(target, kind)):
        return value
    entry.plan.then(path, target.clear)
    entry.plan.then(path, functools.partial(target.update if kind is set else target.extend, value))
    return target


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _flatten_named_tuple(entry: FlatEntry, value: Any, path: str) -> Node:
    items = entry.flatten_all(value, path)
    return {"named_tuple": items, "type": type(value).__name__, "fields": value._fields}


def _build_named_tuple(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    items = _unflatten_items(entry, node["named_tuple"], target, path)
    fields = tuple(node["fields"])
    # Importing the saved class would run code. With no target to take it from, a new class is made.
    fits = is_named_tuple(type(target)) and target._fields == fields
    return (type(target) if fits else _named_tuple_class(node["type"], fields))._make(items)


@functools.cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)  # noqa: PYI024


register_type(list, TypeHandler(FlatEntry.flatten_all, builders={"list": _build_list}))
for _tag, _kind in COLLECTION_TYPES.items():
    register_type(_kind, TypeHandler(_flatten_collection, builders={_tag: _build_collection}))


# Generators, and objects with a state dict


def _flatten_generator(entry: FlatEntry, value: random.Random, path: str) -> Node:
    return {"generator": entry.flatten(value.getstate(), path), "type": "python"}


def _restore_generator(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    generator = target if type(target) is random.Random else random.Random()
    return restore_generator(entry, node, path, "python", generator, generator.setstate)


def flatten_stateful(entry: FlatEntry, value: Any, path: str) -> Node:
    return entry.flatten(value.state_dict(), path)


register_type(
    random.Random,
    TypeHandler(_flatten_generator, _restore_generator, {"generator": _restore_generator}),
)
register_type(is_stateful, TypeHandler(flatten_stateful, fill_stateful), fallback=True)
register_type(
    is_named_tuple,
    TypeHandler(_flatten_named_tuple, builders={"named_tuple": _build_named_tuple}),
    fallback=True,
)
