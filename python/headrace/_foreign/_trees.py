"""Turns a parsed state into an entry's tree and tensors, as docs/format.md defines them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace._base._checks import printable
from headrace._foreign import _torch_save
from headrace._foreign._files import DTYPES, File, Location, StoredTensor, shape_of, whole_numbers
from headrace._foreign._pickles import StandIn, bytes_of, items_of, name_of
from headrace._state._flatten import FlatEntry, FlatState, join
from headrace._state._type_registry import Node

# The file that stands for the bytes that were inside a pickle. C++ knows it by its empty name.
EMBEDDED = File(Path(), 0)

_FACTORIES = {None, "bool", "bytes", "dict", "float", "int", "list", "set", "str", "tuple"}
_MAPPINGS = {"collections.OrderedDict": "ordered_dict", "collections.Counter": "counter"}
# A small pickle can repeat a container within another, level by level, to stand for any size.
_MOST_REPEATED_NODES = 1 << 20
_BYTES_PER_NODE = 256
_ARGUMENT_LEVELS = 3  # An array has a state, in which a call makes bytes of text.
_SIZED = {str, bytes, bytearray, list, tuple, dict, set, frozenset}
_MAX_DEPTH = 64
_SCALARS = (int, float, str, bytes, bytearray)


class Flattened(dict[Any, Any]):
    """A mapping of which DCP has turned the keys into text, and dropped the empty members."""

    __slots__ = ()


@dataclass
class Shared:
    """What the entries of one checkpoint share."""

    embedded: bytearray = field(default_factory=bytearray)
    seen: dict[int, Any] = field(default_factory=dict)  # The values with parts, by their ids.
    arguments: dict[int, Any] = field(default_factory=dict)  # The long ones, by their ids.
    repeated_nodes: int = 0


class TreeBuilder:
    """Builds one entry. An object that only its own code could rebuild becomes a "pickled" node."""

    def __init__(self, shared: Shared) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._shared = shared
        self._enclosing: set[int] = set()
        self._is_repeat = False

    def node(self, value: Any, path: str) -> Node:
        kind = type(value)
        is_text = kind in {str, bytes, bytearray}
        if self._is_repeat or (is_text and len(value) > _BYTES_PER_NODE and self._was_seen(value)):
            self._count_repeats(len(value) if is_text else 0)
        if value is None or kind is bool or (kind is str and value.isascii()):
            return value
        if (kind is int and abs(value) < 2**63) or (kind is float and math.isfinite(value)):
            return value
        if kind in _SCALARS:
            return _scalar(value)
        if tensor := value if kind is StoredTensor else _torch_save.tensor_of(value):
            return self._add("tensor", tensor, path)
        if id(value) in self._enclosing or len(self._enclosing) == _MAX_DEPTH:
            return {"pickled": name_of(value) or kind.__name__}
        self._enclosing.add(id(value))
        was_repeat, self._is_repeat = self._is_repeat, self._is_repeat or self._was_seen(value)
        if isinstance(value, StandIn) and not self._is_repeat:
            self._count_arguments(value, _ARGUMENT_LEVELS)
        node = self._compound(value, path)
        self._is_repeat = was_repeat
        self._enclosing.remove(id(value))
        return node

    def _was_seen(self, value: Any) -> bool:
        was_seen = id(value) in self._shared.seen
        self._shared.seen[id(value)] = value
        return was_seen

    def _count_repeats(self, size: int) -> None:
        """Counts a node that the pickle has only once, and `size` bytes that belong to it."""
        self._shared.repeated_nodes += 1 + size // _BYTES_PER_NODE
        if self._shared.repeated_nodes > _MOST_REPEATED_NODES:
            raise ValueError(f"its pickle repeats over {_MOST_REPEATED_NODES} of its own values")

    def _count_arguments(self, value: Any, levels: int) -> None:
        """Counts the long values that an earlier call in the pickle was given as well."""
        if type(value) in _SIZED and len(value) > _BYTES_PER_NODE:
            if id(value) in self._shared.arguments:
                self._count_repeats(
                    len(value) * (1 if type(value) in _SCALARS else _BYTES_PER_NODE)
                )
            self._shared.arguments[id(value)] = value
        elif levels and (type(value) is tuple or isinstance(value, StandIn)):
            parts = (*value.arguments[:8], value.state) if isinstance(value, StandIn) else value
            for each in parts[:9]:
                self._count_arguments(each, levels - 1)

    def _compound(self, value: Any, path: str) -> Node:
        kind, name = type(value), name_of(value)
        if kind is list:
            return self._nodes(value, path)
        if kind in {tuple, set, frozenset}:
            return {kind.__name__: self._nodes(value, path)}
        if kind is Flattened:
            return self._mapping("dict", value.items(), path) | {"flattened": True}
        if (items := items_of(value)) is not None:
            return self._dict(value, items, path)
        if isinstance(value, StandIn):
            return self._object(value, path)
        if name is not None and name.removeprefix("torch.") in DTYPES:
            return {"torch_dtype": name.removeprefix("torch.")}
        return {"pickled": name or "torch.Storage"}

    def _nodes(self, values: Iterable[Any], path: str) -> list[Node]:
        return [self.node(each, join(path, index)) for index, each in enumerate(values)]

    def _mapping(self, tag: str, items: Iterable[tuple[Any, Any]], path: str) -> Node:
        flat: list[Node] = []
        for key, value in items:
            before = len(self.tensors)
            key_node = self.node(key, path)
            if len(self.tensors) > before or (type(key_node) is dict and "members" in key_node):
                return {"pickled": "dict"}  # A restore hashes keys before it reads any tensor.
            label = key if type(key) in _SCALARS else len(flat) // 2
            flat += [key_node, self.node(value, join(path, label))]
        return {tag: flat}

    def _dict(self, value: Any, items: list[tuple[Any, Any]], path: str) -> Node:
        name = name_of(value) or ""
        if name == "collections.defaultdict":
            factory = value.arguments and name_of(value.arguments[0])
            factory = factory.removeprefix("builtins.").replace("long", "int") if factory else None
            if factory in _FACTORIES:
                return self._mapping("default_dict", items, path) | {"factory": factory}
        node = self._mapping(_MAPPINGS.get(name, "dict"), items, path)
        if "ordered_dict" in node and type(value.state) is dict and "_metadata" in value.state:
            node["metadata"] = self.node(value.state["_metadata"], path)
        return node

    def _object(self, value: StandIn, path: str) -> Node:
        name, arguments = value.name, value.arguments
        if name in _PLAIN_VALUES:
            return _scalar(_PLAIN_VALUES[name](value))
        if name.startswith("numpy.") and (built := self._numpy_value(value, path)):
            return built
        if name in {"builtins.set", "builtins.frozenset"}:
            return {name.removeprefix("builtins."): self._nodes(arguments[0], path)}
        if name == "collections.deque":
            limit = arguments[1] if len(arguments) > 1 else None
            return {"deque": self._nodes(value.elements, path), "maxlen": self.node(limit, path)}
        if name == "torch.Size":
            return {"size": list(shape_of(arguments[0]))}
        if name == "torch.device":
            return {"torch_device": ":".join(map(str, arguments))}
        if name == "torch._utils._rebuild_sparse_tensor":
            layout, parts = arguments
            if layout.arguments == ("torch.sparse_coo",):
                return {"sparse": self._nodes((*parts, False)[:4], path)}
        if name.startswith("omegaconf.") and type(value.state) is dict:
            return self.node(value.state.get("_content", value.state.get("_val")), path)
        # Python pickles an enum's member as one of these two calls, depending on its release.
        if name == "builtins.getattr" and name_of(arguments[0]) and type(arguments[1]) is str:
            return {"pickled": arguments[0].class_name, "attribute": arguments[1]}
        if name == "torch._tensor._rebuild_from_type_v2":
            return self._subclass(*arguments, path=path)
        node: Node = {"pickled": value.class_name}
        if len(arguments) == 1 and type(arguments[0]) in _SCALARS:
            node["argument"] = self.node(arguments[0], path)
        if type(value.state) is dict:
            node["members"] = self.node(value.state, path)
        elif type(value.state) is tuple and _are_attributes_and_slots(value.state):
            merged = {k: v for part in value.state for k, v in (part or {}).items()}
            node["members"] = self._mapping("dict", merged.items(), path)
        return node

    def _subclass(self, build: Any, kind: Any, form: Any, state: Any, *, path: str) -> Node:
        """Describes a subclass of Tensor. One that only wraps others also gets its form."""
        node: Node = {"pickled": kind.class_name}
        if name_of(build) == "torch._utils._rebuild_wrapper_subclass" and type(state) is dict:
            node["members"] = self.node(state, path)
            node["form"] = [self.node(form[1], path), *(list(whole_numbers(n)) for n in form[2:4])]
        return node

    def _numpy_value(self, value: StandIn, path: str) -> Node:
        from headrace._foreign import _arrays  # Importing NumPy is slow.

        if (array := _arrays.array_of(value)) is None:
            plain = _arrays.plain_value_of(value)
            return None if plain is None else _scalar(plain)
        dense, members = _arrays.as_stored(array)
        location = Location(len(self._shared.embedded), dense.strides)
        if self._is_repeat:
            self._count_repeats(dense.nbytes)
        self._shared.embedded += dense.tobytes()
        dtype = DTYPES[dense.dtype.name][0]
        stored = StoredTensor.whole(EMBEDDED, dtype, dense.shape, location, **members)
        return self._add("array", stored, path)

    def _add(self, tag: str, tensor: StoredTensor, path: str) -> Node:
        name = printable(path)
        while name in self.tensors:
            name = f"{name}#{len(self.tensors)}"
        self.tensors[name] = tensor
        return {tag: name, **tensor.members}


def _are_attributes_and_slots(state: tuple[Any, ...]) -> bool:
    return (
        len(state) == 2 and (state[0] is None or type(state[0]) is dict) and type(state[1]) is dict
    )


def _scalar(value: Any) -> Node:
    return FlatEntry(FlatState(), "").flatten_key(value, "")


# The functions that make a value with no parts, from the stand-in for the call that would have.
_PLAIN_VALUES: dict[str, Callable[[StandIn], Any]] = {
    "_codecs.encode": bytes_of,
    "builtins.bytes": bytes_of,
    "builtins.bytearray": lambda call: bytearray(b"".join(map(bytes_of, call.arguments[:1]))),
    "builtins.complex": lambda call: complex(*call.arguments),
    "builtins.range": lambda call: range(*call.arguments),
    "builtins.xrange": lambda call: range(*call.arguments),
    "pathlib.PosixPath": lambda call: Path(*call.arguments),
    "pathlib._local.PosixPath": lambda call: Path(*call.arguments),
}
