"""The registry of types, which says how each type of value is stored and restored.

A value is stored as a tree of JSON nodes, as docs/format.md defines them. A node that is a JSON
object has one member, its tag, that tells what kind of value it stands for. A checkpoint names only
tags and never code, so it can build only what a registered handler builds.
"""

import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from headrace import _native
from headrace._framework import _frameworks
from headrace._state._user_types import _class_names

if TYPE_CHECKING:
    from headrace._state._flatten import FlatEntry
    from headrace._state._restore_plan import SavedEntry

Node = Any  # what `json` reads and writes
# Takes the entry, a value, and the value's path within the entry. Returns the value's node.
Flatten = Callable[["FlatEntry", Any, str], Node]
# Takes the entry, a node, the target that the state has there or `ABSENT`, and the full path.
# Returns the restored value, which is the target itself if that will be filled in place.
Unflatten = Callable[["SavedEntry", Node, Any, str], Any]

MAPPING_TYPES: dict[str, type[Any]] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
    "default_dict": collections.defaultdict,
}
COLLECTION_TYPES: dict[str, type[Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}
# A framework's adapter registers its handlers when it is imported, and these tags need that.
_FRAMEWORK_OF_TAG = {
    **dict.fromkeys(("sparse", "size", "torch_dtype", "torch_device"), "torch"),
    **dict.fromkeys(("subclass", "local"), "torch"),
    **dict.fromkeys(("array", "scalar", "numpy_dtype"), "numpy"),
}
_MOST_CACHED_TYPES = 1024


@dataclasses.dataclass(frozen=True, slots=True)
class TypeHandler:
    """Stores and restores the values of one type.

    Attributes:
        flatten: Turns a value into a node.
        fill: Restores a node into a live value of the type, such as a tensor or a module. A type
            without it is data, which the saved value replaces.
        builders: By tag, the functions that make a value from a node when no live one is filled.
            A tag that several frameworks write is qualified, as in "tensor:torch".
        is_scalar: Whether values hold no tensor or container.
        is_object: Whether the type has a state dict. The registry sets this.
        members: Returns what a value holds, by name. It marks a type that has `fill` but is data,
            as a dataclass is.
        unwrapped: Takes a live value and the keys that another tool has saved for it. Returns those
            without the parts that wrappers such as DDP had added.
    """

    flatten: Flatten
    fill: Unflatten | None = None
    builders: Mapping[str, Unflatten] = dataclasses.field(default_factory=dict)
    is_scalar: bool = False
    is_object: bool = False
    members: Callable[[Any], dict[Any, Any]] | None = None
    unwrapped: Callable[[Any, list[Any]], list[Any]] | None = None


class TypeRegistry(dict[type, TypeHandler]):
    """Finds the handler of a type, as `registry[kind]`. The dict itself is the cache.

    A handler that is registered for the exact type wins. Next comes the first one whose test the
    type passes, then the first such fallback, and then whatever the `parent` registry finds.
    """

    def __init__(self, parent: "TypeRegistry | None" = None) -> None:
        self.builders: dict[str, Unflatten] = {}
        self.tags = {"tensor", "list", *MAPPING_TYPES, *COLLECTION_TYPES, *_FRAMEWORK_OF_TAG}
        self._parent = parent
        self._exact: dict[type, TypeHandler] = {}
        self._tested: list[tuple[Callable[[type], bool], TypeHandler]] = []
        self._fallbacks: list[tuple[Callable[[type], bool], TypeHandler]] = []

    def register(
        self,
        kind: type | Callable[[type], bool],
        handler: TypeHandler,
        *,
        first: bool = False,
        fallback: bool = False,
    ) -> None:
        """Uses `handler` for exactly the type `kind`, or for each type that passes that test.

        With `first`, the test goes ahead of the others, as that of a subclass has to.
        """
        if isinstance(kind, type):
            self._exact[kind] = handler
        elif first:
            self._tested.insert(0, (kind, handler))
        else:
            (self._fallbacks if fallback else self._tested).append((kind, handler))
        self.builders.update(handler.builders)
        self.tags.update(tag.partition(":")[0] for tag in handler.builders)
        self.clear()

    def is_built_in(self, kind: type) -> bool:
        """Whether the type is a plain value, a container, a tensor or a generator."""
        handler = self[kind]
        has_handler = kind in self._exact or handler.fill is not None
        return has_handler and handler.members is None and not handler.is_object

    def supports(self, kind: type) -> bool:
        return self[kind].flatten is not _refuse

    def __missing__(self, kind: type) -> TypeHandler:
        if kind not in self._exact:
            list(_frameworks.loaded())  # Importing an adapter registers its handlers.
        passed = (handler for test, handler in (*self._tested, *self._fallbacks) if test(kind))
        handler = self._exact.get(kind) or next(passed, None)
        if self._parent is not None:
            handler = handler or self._parent[kind]
        else:
            handler = dataclasses.replace(handler or UNSUPPORTED, is_object=is_stateful(kind))
        if len(self) >= _MOST_CACHED_TYPES:  # A program may make classes without end.
            self.clear()
        self[kind] = handler
        return handler


def _refuse(entry: "FlatEntry", value: Any, path: str) -> Node:
    remedy = next(
        (words for kind, words in REMEDIES.items() if isinstance(value, kind)),
        f"call {_class_names.registering_line(value)} before saving and restoring",
    )
    raise entry.refusal(
        path,
        f"a {type(value).__qualname__} is not a tensor, a plain value, a config or an object with "
        f"a state dict; {remedy}, or leave it out",
    )


# What a refusal advises for the unsupported classes that registering would not help.
REMEDIES: dict[type, str] = {
    types.MethodType: "put the object that has this method in the state",
    types.GeneratorType: "put the object that it comes from, such as the module, in the state",
}
UNSUPPORTED = TypeHandler(_refuse)
TYPES = TypeRegistry()
register_type = TYPES.register


def tagged(tag: str, write: Callable[[Any], Node], parse: Callable[[Any], Any]) -> TypeHandler:
    """Returns the handler of a scalar that is stored as `{tag: write(value)}`."""
    builders = {tag: lambda _entry, node, _target, _path: parse(node[tag])}
    return TypeHandler(lambda _entry, value, _path: {tag: write(value)}, None, builders, True)


def subclass_of(base: type) -> Callable[[type], bool]:
    return lambda kind: issubclass(kind, base)


def is_stateful(kind: type) -> bool:
    """Whether the type has `state_dict` and a method to load one, under either framework's name."""
    return hasattr(kind, "state_dict") and (
        hasattr(kind, "load_state_dict") or hasattr(kind, "set_state_dict")
    )


# Returns a node's tag, or else "list" for a JSON list and "value" for any other JSON value.
kind_of: Callable[[Node], str] = functools.partial(_native.kind_of, TYPES.tags)


def framework_of(tensor: Node) -> str:
    """Returns the framework that saved a tensor's node."""
    return "paddle" if tensor.get("framework") == "paddle" else "torch"


def builder_for(node: Node, tag: str) -> Unflatten:
    """Returns the builder of a node with this tag, and imports the adapter that has it."""
    framework = _FRAMEWORK_OF_TAG.get(tag)
    if tag == "tensor":
        framework = _frameworks.installed_or_fallback(framework_of(node))
        tag = f"tensor:{framework}"
    elif tag == "generator" and node["type"] != "python":
        framework = "torch" if node["type"].startswith("torch") else "numpy"
        tag = f"generator:{framework}"
    if framework is not None:
        _frameworks.named(framework)
    return TYPES.builders[tag]
