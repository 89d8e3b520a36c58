"""Flattens a state into a tree and a list of tensors for each entry. It copies no tensor.

The walk itself is in python/bindings/state/flattener.cpp.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace import _native
from headrace._base._checks import is_text, printable
from headrace._base._errors import UsageError
from headrace._runtime._trace import Span
from headrace._state._collector import collector_paused
from headrace._state._type_registry import TYPES, Node, is_stateful

# These start the names of stored tensors that are no tensors of the state: those that hold a long
# value, and those that hold the memory of overlapping views.
DATA_PREFIX, BASE_PREFIX = RESERVED_PREFIXES = "#data:", "#base:"

to_json = _native.to_json


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else f"{key}"


@dataclass(eq=False)
class FlatState:
    """The entries of a flattened state, and what the type handlers learned about its tensors."""

    ranks: int = 1  # The number of ranks that save together.
    entries: list["FlatEntry"] = field(default_factory=list)
    # The full path of each parameter, by its id. Optimizers name their state by these paths.
    parameter_names: dict[int, str] = field(default_factory=dict)
    models: list[Any] = field(default_factory=list)  # PyTorch's modules, without their layers.
    # The ids of the tensors that only an optimizer's step is expected to write.
    optimized: set[int] = field(default_factory=set)
    # By a tensor's id, how many references to it and views of its memory the framework itself has.
    known_holders: dict[int, int] = field(default_factory=dict)
    known_views: dict[int, int] = field(default_factory=dict)
    # Work that runs after the walk, when every parameter has its name.
    postponed: list[Callable[[], None]] = field(default_factory=list)
    # The ids of the arrays that hold long values. Nothing can change those.
    constant: set[int] = field(default_factory=set)
    walk: _native.Flattener = field(default_factory=_native.Flattener)

    @classmethod
    def of(cls, state: Mapping[Any, Any], ranks: int = 1) -> "FlatState":
        flat = cls(ranks)
        with Span("walk the state"), collector_paused():
            trees = []
            for key, value in state.items():
                entry = FlatEntry(flat, entry_name(key))
                flat.entries.append(entry)
                trees.append(entry.flatten(value, ""))
            while flat.postponed:
                flat.postponed.pop(0)()
            for entry in reversed(flat.entries):
                entry.text = flat.walk.text_of(trees.pop())
            flat.walk = _native.Flattener()  # The old one holds nodes and containers.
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
            if entry.name == "model" and not any(own):
                own = [id(tensor) not in self.constant for tensor in entry.tensors.values()]
            flags += own
        return flags

    def parts(self) -> list[Any]:
        """Returns, for each tensor, its `LocalShards`, or None if it is not sharded."""
        return [entry.parts.get(name) for entry in self.entries for name in entry.tensors]

    def outline(self) -> list[tuple[str, str, list[str]]]:
        """Returns each entry's name, its tree as JSON, and the names of its tensors."""
        return [(entry.name, entry.text, list(entry.tensors)) for entry in self.entries]

    def release(self) -> None:
        """Breaks the cycle with the entries, so that tensors need not wait for the collector."""
        self.entries.clear()
        self.postponed.clear()


class FlatEntry:
    """One top-level item of a state. Type handlers call it to flatten what a value holds."""

    __slots__ = ("is_key", "name", "parts", "state", "tensors", "text", "types")

    def __init__(self, state: FlatState, name: str) -> None:
        self.state = state
        self.name = name
        self.types = TYPES  # A handler may choose another registry for the entry's values.
        self.text = ""  # The tree as JSON, once the walk has ended.
        self.tensors: dict[str, Any] = {}
        self.parts: dict[str, Any] = {}  # For each shard, where it lies in the whole tensor.
        self.is_key = False  # Whether the value being flattened is a key or a set's member.

    def flatten(self, value: Any, path: str) -> Node:
        """Returns the value's node, which the caller may change only if `path` is its own."""
        return self.state.walk.flatten(self, value, path)

    def flatten_all(self, values: Iterable[Any], path: str) -> list[Node]:
        return self.state.walk.flatten_all(self, values, path)

    def flatten_key(self, key: Any, path: str) -> Node:
        """Flattens a key or a set's member. A restore hashes those before it reads any tensor."""
        if type(key) is str and key.isascii():
            return key
        tensors_before = len(self.tensors)
        was_key, self.is_key = self.is_key, True
        try:
            node = self.flatten(key, path)
        finally:
            self.is_key = was_key
        if len(self.tensors) != tensors_before or is_stateful(type(key)):
            raise self.refusal(path, f"a {type(key).__qualname__} cannot be a key or be in a set")
        return node

    def add(self, tensor: Any, path: str) -> str:
        """Adds a tensor to the entry, and returns the unique name that it is stored under."""
        return self._add(tensor, f"#{path}" if path.startswith(RESERVED_PREFIXES) else path)

    def add_data(self, data: bytes, dtype: str, path: str) -> Node:
        """Stores the bytes of a long value as a tensor, and returns a node that refers to it."""
        import numpy as np

        array = np.frombuffer(data, dtype)
        self.state.constant.add(id(array))
        return {"data": self._add(array, DATA_PREFIX + path)}

    def _add(self, tensor: Any, name: str) -> str:
        name = printable(name)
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
