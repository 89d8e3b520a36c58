"""The type handlers for Python's own values: scalars, containers, generators and plain objects.

The walks in python/bindings/state handle the values that JSON has, and the built-in containers.
"""

import base64
import collections
import functools
import math
import random
import struct
from collections.abc import Callable
from pathlib import Path, PosixPath
from typing import Any

from headrace import _native
from headrace._base._checks import is_text
from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import SavedEntry
from headrace._state._type_registry import (
    COLLECTION_TYPES,
    MAPPING_TYPES,
    Flatten,
    Node,
    TypeHandler,
    is_stateful,
    register_type,
)
from headrace._state._unflatten import fill_stateful, restore_generator
from headrace._state._user_types._class_names import find_class, name_of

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


def _register_bytes(
    kind: type, encode: Callable[[Any], bytes], decode: Callable[[bytes], Any]
) -> None:
    """Registers a type that is stored as bytes: in a tensor if they are many, or else in base64."""
    tag = kind.__name__

    def flatten(entry: FlatEntry, value: Any, path: str) -> Node:
        if len(value) >= _native.FEWEST_DATA_BYTES and not entry.is_key:
            return {tag: entry.add_data(encode(value), "uint8", path)}
        return value if is_text(value) else {tag: to_base64(encode(value))}

    def build(entry: SavedEntry, node: Node, _target: Any, _path: str) -> Any:
        return decode(entry.data(node[tag])) if type(node[tag]) is dict else parse_scalar(node)

    _SCALAR_PARSERS[tag] = lambda content: decode(base64.b64decode(content))
    register_type(kind, TypeHandler(flatten, builders={tag: build}, is_scalar=True))


def _flatten_int(_entry: FlatEntry, value: int, _path: str) -> Node:
    return value if -(2**63) <= value < 2**63 else {"int": hex(value)}


def _flatten_float(_entry: FlatEntry, value: float, _path: str) -> Node:
    return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}


def _flatten_complex(_entry: FlatEntry, value: complex, _path: str) -> Node:
    return {"complex": struct.pack(">dd", value.real, value.imag).hex()}


def _flatten_range(entry: FlatEntry, value: range, path: str) -> Node:
    return {"range": entry.flatten_all((value.start, value.stop, value.step), path)}


def _flatten_path(entry: FlatEntry, value: Path, path: str) -> Node:
    return {"path": entry.flatten_key(str(value), path)}


_AS_IT_IS = TypeHandler(lambda _entry, value, _path: value, is_scalar=True)
register_type(type(None), _AS_IT_IS)
register_type(bool, _AS_IT_IS)
_register_scalar(int, _flatten_int, lambda digits: int(digits, 16))
_register_scalar(float, _flatten_float, lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0])
_register_scalar(
    complex, _flatten_complex, lambda s: complex(*struct.unpack(">dd", bytes.fromhex(s)))
)
_register_scalar(range, _flatten_range, lambda bounds: range(*map(parse_scalar, bounds)))
_register_scalar(PosixPath, _flatten_path, lambda text: Path(parse_scalar(text)), "path")
_register_bytes(bytes, bytes, bytes)
_register_bytes(bytearray, bytes, bytearray)
_register_bytes(
    str,
    lambda text: text.encode(errors="surrogatepass"),
    lambda data: data.decode(errors="surrogatepass"),
)


# Containers


def flatten_container(entry: FlatEntry, value: Any, path: str) -> Node:
    return entry.state.walk.flatten_container(entry, value, path)


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _flatten_named_tuple(entry: FlatEntry, value: Any, path: str) -> Node:
    items = entry.flatten_all(value, path)
    names = {"type": type(value).__name__, "class": name_of(type(value))}
    return {"named_tuple": items, **names, "fields": value._fields}


def _build_named_tuple(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    items = entry.unflatten_all(node["named_tuple"], target, path)
    fields = tuple(node["fields"])

    def fits(kind: Any) -> bool:
        return is_named_tuple(kind) and kind._fields == fields

    # Importing the saved class would run code, so a new class is made if it is not at hand.
    kind = type(target) if fits(type(target)) else find_class(node.get("class", ""), fits)
    if len(items) != len(fields):
        raise ValueError(f"{path} has {len(items)} items for the fields {fields}")
    return tuple.__new__(kind or _named_tuple_class(node["type"], fields), items)


@functools.cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)  # noqa: PYI024


for _kind in ({"list": list} | MAPPING_TYPES | COLLECTION_TYPES).values():
    register_type(_kind, TypeHandler(flatten_container))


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
