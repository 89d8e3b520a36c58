"""Walks a state, and gives each entry's tree and tensors. It copies no elements."""

import abc
import functools
import json
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace import _frameworks, _values
from headrace._checks import is_text, printable
from headrace._errors import UsageError
from headrace._trace import Span
from headrace._values import Node

MAX_DEPTH = 64

# Takes the entry, the value, and its path within the entry.
Encoder = Callable[["Entry", Any, str], Node]

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_PLAIN = _values.ENCODERS


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else f"{key}"


@dataclass(eq=False)
class Capture:
    """One walk of a state."""

    ranks: int = 1  # that save together
    entries: list["Entry"] = field(default_factory=list)
    # The full path of each parameter by its id, for optimizers to name their state by.
    parameter_names: dict[int, str] = field(default_factory=dict)
    # The ids of tensors that only an optimizer's step is expected to write.
    optimized: set[int] = field(default_factory=set)
    # By a tensor's id: how many other users of it, and of its memory, are the framework's own.
    known_holders: dict[int, int] = field(default_factory=dict)
    known_views: dict[int, int] = field(default_factory=dict)
    # What has to wait until every parameter has its name.
    postponed: list[Callable[[], None]] = field(default_factory=list)

    @classmethod
    def of(cls, state: Mapping[Any, Any], ranks: int = 1) -> "Capture":
        capture = cls(ranks)
        with Span("walk the state"):
            for key, value in state.items():
                entry = Entry(capture, entry_name(key))
                capture.entries.append(entry)
                entry.tree = entry.encode(value, "")
            while capture.postponed:
                capture.postponed.pop(0)()
        return capture

    def tensors(self) -> list[Any]:
        return [tensor for entry in self.entries for tensor in entry.tensors.values()]

    def parameter_flags(self) -> list[bool]:
        """For each tensor, whether it is a parameter.

        A state dict or a tree of arrays does not tell. If the state has no other parameters, the
        tensors of its entry "model" count.
        """
        if not self.parameter_names:
            return [entry.name == "model" for entry in self.entries for _ in entry.tensors]
        known = self.parameter_names
        paths = set(known.values())  # a shard is another object than its parameter
        return [
            id(tensor) in known or (name in entry.parts and entry.full_path(name) in paths)
            for entry in self.entries
            for name, tensor in entry.tensors.items()
        ]

    def parts(self) -> list[Any]:
        return [entry.parts.get(name) for entry in self.entries for name in entry.tensors]

    def outline(self) -> list[tuple[str, str, list[str]]]:
        return [(entry.name, _to_json(entry.tree), list(entry.tensors)) for entry in self.entries]

    def release(self) -> None:
        """Entries refer back to the capture, and the tensors must not wait for the collector."""
        self.entries.clear()
        self.postponed.clear()


class Entry:
    """One top-level item of a state."""

    __slots__ = ("_depth", "capture", "name", "parts", "tensors", "tree")

    def __init__(self, capture: Capture, name: str) -> None:
        self.capture = capture
        self.name = name
        self.tree: Node = None
        self.tensors: dict[str, Any] = {}
        self.parts: dict[str, Any] = {}  # for a shard, where it lies in the whole tensor
        self._depth = 0

    def encode(self, value: Any, path: str) -> Node:
        kind: type = type(value)
        if plain := _PLAIN.get(kind):
            return plain(value)
        if self._depth == MAX_DEPTH:
            raise self.refusal(path, f"it is nested over {MAX_DEPTH} deep, or contains itself")
        self._depth += 1
        encoder, is_object = _treatment_of(kind)
        node = encoder(self, value, path)
        self._depth -= 1
        if is_object and self._depth and type(node) is dict:
            node["object"] = True
        return node

    def encode_all(self, values: Iterable[Any], path: str) -> list[Node]:
        return [
            plain(value)
            if (plain := _PLAIN.get(type(value)))
            else self.encode(value, join(path, i))
            for i, value in enumerate(values)
        ]

    def encode_key(self, key: Any, path: str) -> Node:
        """A key or a member of a set, which has to be whole before any tensor is read."""
        tensors_before = len(self.tensors)
        node = self.encode(key, path)
        if len(self.tensors) != tensors_before or _values.is_stateful(type(key)):
            raise self.refusal(path, f"a {type(key).__qualname__} cannot be a key or be in a set")
        return node

    def add(self, tensor: Any, path: str) -> str:
        """Gives the name under which `tensor` is stored."""
        name = printable(path)
        while name in self.tensors:
            name = f"{name}#{len(self.tensors)}"
        self.tensors[name] = tensor
        return name

    def full_path(self, path: str) -> str:
        return printable(f"{self.name}.{path}" if path else self.name)

    def refusal(self, path: str, reason: str) -> UsageError:
        return UsageError(f"cannot save {self.full_path(path)[:500]}: {reason}")


class SelfEncoding(abc.ABC):
    """A value of an adapter's that makes its own node."""

    @abc.abstractmethod
    def encode(self, entry: Entry, path: str) -> Node: ...


def entry_name(key: Any) -> str:
    if type(key) is str and is_text(key) and not key.startswith("#"):
        return key
    return "#" + _to_json(Entry(Capture(), "the state").encode_key(key, ""))


@functools.lru_cache(maxsize=1024)
def _treatment_of(kind: type) -> tuple[Encoder, bool]:
    """Gives a type's encoder, and whether its instances are stored as their state dicts."""
    return _encoder_for(kind), _values.is_stateful(kind)


def _encoder_for(kind: type) -> Encoder:
    if kind is list:
        return Entry.encode_all
    if kind in _values.MAPPINGS:
        return _encode_mapping
    if kind in _values.COLLECTIONS:
        return _encode_collection
    if kind is random.Random:
        return _encode_generator
    if issubclass(kind, SelfEncoding):
        return lambda entry, value, path: value.encode(entry, path)
    for adapter in _frameworks.loaded():
        if encoder := adapter.encoder_for(kind):
            return encoder
    if _values.is_stateful(kind):
        return _encode_stateful
    return _encode_named_tuple if _values.is_named_tuple(kind) else _refuse


def _encode_mapping(entry: Entry, value: Any, path: str) -> Node:
    items: list[Node] = []
    prefix = path and f"{path}."
    for key, item in value.items():
        items.append(key if type(key) is str and key.isascii() else entry.encode_key(key, path))
        items.append(entry.encode(item, f"{prefix}{key}"))
    kind = _values.MAPPINGS[type(value)]
    if kind != "default_dict":
        return {kind: items}
    factory = getattr(value.default_factory, "__name__", None)
    if _values.FACTORIES.get(factory) is not value.default_factory:
        raise entry.refusal(path, "a defaultdict's factory must be a built-in type, such as list")
    return {kind: items, "factory": factory}


def _encode_collection(entry: Entry, value: Any, path: str) -> Node:
    kind = _values.COLLECTIONS[type(value)]
    if kind in {"set", "frozenset"}:
        # In an order that does not depend on the process, or ranks would seem to differ.
        return {kind: sorted((entry.encode_key(member, path) for member in value), key=_to_json)}
    node: Node = {kind: entry.encode_all(value, path)}
    return node | {"maxlen": value.maxlen} if kind == "deque" else node


def _encode_named_tuple(entry: Entry, value: Any, path: str) -> Node:
    items = entry.encode_all(value, path)
    return {"named_tuple": items, "type": type(value).__name__, "fields": value._fields}


def _encode_generator(entry: Entry, value: random.Random, path: str) -> Node:
    return {"generator": entry.encode(value.getstate(), path), "type": "python"}


def _encode_stateful(entry: Entry, value: Any, path: str) -> Node:
    return entry.encode(value.state_dict(), path)


def _refuse(entry: Entry, value: Any, path: str) -> Node:
    raise entry.refusal(
        path,
        f"a {type(value).__qualname__} is not a tensor, a plain value, a random generator, "
        "or an object with state_dict and load_state_dict",
    )
