"""Flattens a state into a tree and a list of tensors for each entry. It copies no elements."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace._base._checks import is_text, printable
from headrace._base._errors import UsageError
from headrace._runtime._trace import Span
from headrace._state._type_registry import TYPES, Node, is_stateful

MAX_DEPTH = 64

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else f"{key}"


@dataclass(eq=False)
class FlatState:
    """The entries of a flattened state, and what the type handlers learned about its tensors."""

    ranks: int = 1  # The number of ranks that save together.
    entries: list["FlatEntry"] = field(default_factory=list)
    # The full path of each parameter, by its id. Optimizers name their state by these paths.
    parameter_names: dict[int, str] = field(default_factory=dict)
    # The ids of the tensors that only an optimizer's step is expected to write.
    optimized: set[int] = field(default_factory=set)
    # By a tensor's id, how many references to it and views of its memory the framework itself has.
    known_holders: dict[int, int] = field(default_factory=dict)
    known_views: dict[int, int] = field(default_factory=dict)
    # Work that runs after the walk, when every parameter has its name.
    postponed: list[Callable[[], None]] = field(default_factory=list)

    @classmethod
    def of(cls, state: Mapping[Any, Any], ranks: int = 1) -> "FlatState":
        flat = cls(ranks)
        with Span("walk the state"):
            for key, value in state.items():
                entry = FlatEntry(flat, entry_name(key))
                flat.entries.append(entry)
                entry.tree = entry.flatten(value, "")
            while flat.postponed:
                flat.postponed.pop(0)()
        return flat

    def tensors(self) -> list[Any]:
        return [tensor for entry in self.entries for tensor in entry.tensors.values()]

    def parameter_flags(self) -> list[bool]:
        """Returns, for each tensor, whether it is a parameter.

        A state dict or a tree of arrays does not show which tensors are parameters. So if the entry
        "model" has no known parameter, all of its tensors count as parameters.
        """
        known = self.parameter_names
        paths = set(known.values())  # a shard is another object than its parameter
        flags: list[bool] = []
        for entry in self.entries:
            own = [
                id(tensor) in known or (name in entry.parts and entry.full_path(name) in paths)
                for name, tensor in entry.tensors.items()
            ]
            flags += [True] * len(own) if entry.name == "model" and not any(own) else own
        return flags

    def parts(self) -> list[Any]:
        """Returns, for each tensor, its `LocalShards`, or None if it is not sharded."""
        return [entry.parts.get(name) for entry in self.entries for name in entry.tensors]

    def outline(self) -> list[tuple[str, str, list[str]]]:
        """Returns each entry's name, its tree as JSON, and the names of its tensors."""
        return [(entry.name, to_json(entry.tree), list(entry.tensors)) for entry in self.entries]

    def release(self) -> None:
        """Breaks the cycle with the entries, so that tensors need not wait for the collector."""
        self.entries.clear()
        self.postponed.clear()


class FlatEntry:
    """One top-level item of a state. Type handlers call it to flatten what a value holds."""

    __slots__ = ("_depth", "name", "parts", "state", "tensors", "tree", "types")

    def __init__(self, state: FlatState, name: str) -> None:
        self.state = state
        self.name = name
        self.types = TYPES  # A handler may choose another registry for the entry's values.
        self.tree: Node = None
        self.tensors: dict[str, Any] = {}
        self.parts: dict[str, Any] = {}  # For each shard, where it lies in the whole tensor.
        self._depth = 0

    def flatten(self, value: Any, path: str) -> Node:
        handler = self.types[type(value)]
        if handler.is_scalar:
            return handler.flatten(self, value, path)
        if self._depth == MAX_DEPTH:
            raise self.refusal(path, f"it is nested over {MAX_DEPTH} deep, or contains itself")
        self._depth += 1
        node = handler.flatten(self, value, path)
        self._depth -= 1
        if handler.is_object and self._depth and type(node) is dict:
            node["object"] = True
        return node

    def flatten_all(self, values: Iterable[Any], path: str) -> list[Node]:
        nodes: list[Node] = []
        kind = None
        for value in values:
            if type(value) is not kind:  # Long lists mostly hold one type.
                kind = type(value)
                handler = self.types[kind]
                is_scalar, flatten = handler.is_scalar, handler.flatten
            if is_scalar:
                nodes.append(flatten(self, value, path))
            else:
                nodes.append(self.flatten(value, join(path, len(nodes))))
        return nodes

    def flatten_key(self, key: Any, path: str) -> Node:
        """Flattens a key or a set's member. A restore hashes those before it reads any tensor."""
        tensors_before = len(self.tensors)
        node = self.flatten(key, path)
        if len(self.tensors) != tensors_before or is_stateful(type(key)):
            raise self.refusal(path, f"a {type(key).__qualname__} cannot be a key or be in a set")
        return node

    def add(self, tensor: Any, path: str) -> str:
        """Adds a tensor to the entry, and returns the unique name that it is stored under."""
        name = printable(path)
        while name in self.tensors:
            name = f"{name}#{len(self.tensors)}"
        self.tensors[name] = tensor
        return name

    def full_path(self, path: str) -> str:
        return printable(f"{self.name}.{path}" if path else self.name)

    def refusal(self, path: str, reason: str) -> UsageError:
        return UsageError(f"cannot save {self.full_path(path)[:500]}: {reason}")


def entry_name(key: Any) -> str:
    """Returns the name that a top-level key of a state is stored under."""
    if type(key) is str and is_text(key) and not key.startswith("#"):
        return key
    return "#" + to_json(FlatEntry(FlatState(), "the state").flatten_key(key, ""))
