"""The type handlers for values that are stored as a name: enum members, classes and functions."""

import enum
import types
from collections.abc import Callable
from typing import Any

from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import (
    Node,
    TypeHandler,
    is_stateful,
    register_type,
    subclass_of,
)
from headrace._state._user_types import _class_names

_is_enum = subclass_of(enum.Enum)
_PLAIN_CLASSES = (bool, bytes, complex, dict, float, frozenset, int, list, set, str, tuple)
# A state may hold a class that passes one of these tests without registering it. Adapters add more.
CLASS_TESTS: list[Callable[[type], bool]] = [_is_enum, _PLAIN_CLASSES.__contains__]


def substitute(entry: SavedEntry, name: str, plain: Any, target: Any, path: str) -> Any:
    """Returns what stands for a value whose class is unknown. `load` warns, and `restore` fails."""
    remedy = f"import it, or call hr.register_type(its_class, name={name!r})"
    if not (entry.plan.in_place or _class_names.CLASSES_REQUIRED.get()):
        entry.plan.warn(f"{name} is not known here, so it is loaded as plain values; {remedy}")
        return plain
    entry.plan.mismatch(path, f"needs {name}, which is not known here; {remedy}")
    return plain if target is ABSENT else target


def _flatten_member(_entry: FlatEntry, member: enum.Enum, _path: str) -> Node:
    key = member.value if isinstance(member, enum.Flag) else member.name
    return {"enum": key, "class": _class_names.name_of(type(member))}


def _build_member(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    name, key = node["class"], node["enum"]
    kind = _class_names.class_for(name, type(target), _is_enum)
    if kind is None:
        return substitute(entry, name, key, target, path)
    if issubclass(kind, enum.Flag) and type(key) is int:
        return kind(key)
    if key in kind.__members__:
        return kind.__members__[key]
    entry.plan.mismatch(path, f"was saved as {key}, which {kind.__qualname__} no longer has")
    return key if target is ABSENT else target


def _is_nameable(kind: type) -> bool:
    return issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)


def needs_no_registering(kind: type) -> bool:
    return any(test(kind) for test in CLASS_TESTS)


def _find_reference(name: str) -> Any:
    return _class_names.find_class(name, needs_no_registering) or _class_names.registered(name)


def _flatten_reference(entry: FlatEntry, value: Any, path: str) -> Node:
    name = _class_names.name_of(value)
    if _find_reference(name) is value:
        return {"reference": name}
    line = _class_names.source_name(value)
    if is_stateful(value):
        raise entry.refusal(
            path,
            f"{value.__qualname__} is a class, which has no state; put an instance in the state, "
            f"or call hr.register_type({line}) if only the class's name is to be saved",
        )
    if value.__name__ == "<lambda>":
        line = 'the_lambda, name="..."'
    raise entry.refusal(
        path,
        f"a checkpoint holds no code, so it can only name {value.__qualname__}; call "
        f"hr.register_type({line}) before saving and restoring, or leave it out",
    )


def _build_reference(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    name = node["reference"]
    if _is_nameable(type(target)) and _class_names.name_of(target) == name:
        return target
    return _find_reference(name) or substitute(entry, name, name, target, path)


register_type(
    _is_enum,
    TypeHandler(_flatten_member, builders={"enum": _build_member}, is_scalar=True),
)
register_type(
    _is_nameable, TypeHandler(_flatten_reference, builders={"reference": _build_reference})
)
