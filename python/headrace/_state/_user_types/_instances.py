"""The type handlers for instances of the user's classes, and the public `register_type`.

An instance is stored as the name of its class and a state. The state of a *record*, such as a
dataclass, is its attributes, and a restore fills those in place. Any other instance is *converted*
to its state and back by a pair of functions, and a restore replaces it.
"""

import argparse
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from headrace._base._checks import is_text
from headrace._base._errors import UsageError
from headrace._state._flatten import FlatEntry, join
from headrace._state._restore_plan import ABSENT, RestorePlan, SavedEntry
from headrace._state._type_registry import (
    MAPPING_TYPES,
    TYPES,
    Node,
    TypeHandler,
    Unflatten,
    is_stateful,
    kind_of,
)
from headrace._state._unflatten import holds_live_objects
from headrace._state._user_types import _class_names
from headrace._state._user_types._named_values import CLASS_TESTS, substitute

Registered = TypeVar("Registered", bound=Callable[..., Any])


class _Conversion(NamedTuple):
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


_CONVERSIONS: dict[type, _Conversion] = {}
_RECORDS: set[type] = set()


def register_type(
    kind: Registered,
    to_state: Callable[[Any], Any] | None = None,
    from_state: Callable[[Any], Any] | None = None,
    *,
    name: str | None = None,
) -> Registered:
    """Lets a state hold instances of the class `kind`. It returns `kind`, so it can decorate one.

    Args:
        kind: The exact class. A state may then hold the class itself too, and likewise a function.
        to_state: Returns an instance's content, as tensors and plain values. Without the two
            functions, an instance is taken apart as pickle would.
        from_state: Makes an instance from that content.
        name: What checkpoints call it; by default `module:qualified.name`. Give a renamed class its
            old name.
    """
    is_class = isinstance(kind, type)
    if not (is_class or isinstance(kind, types.FunctionType | types.BuiltinFunctionType)):
        raise UsageError(f"register_type takes a class or a function, not {kind!r}")
    if name is not None and not (is_text(name) and name):
        raise UsageError(f"name must be text, not {name!r}")
    if name is None and kind.__name__ == "<lambda>":
        raise UsageError("a lambda has no name of its own; pass name=")
    cls: Any = kind
    if to_state is not None or from_state is not None:
        if not (is_class and callable(to_state) and callable(from_state)):
            raise UsageError("to_state and from_state must both be functions, given with a class")
        if TYPES.is_built_in(cls):
            raise UsageError(f"the way in which a {cls.__qualname__} is stored cannot be changed")
        register_conversion(cls, to_state, from_state)
    elif is_class and not TYPES.supports(cls):
        if _has_only_attributes(cls):
            _RECORDS.add(cls)
            TYPES.register(cls, _RECORD)
        else:
            register_conversion(cls, _reduced, functools.partial(_from_reduced, cls))
    _class_names.register_name(kind, name)
    return kind


def _is_instance_type(kind: type) -> bool:
    return kind in _CONVERSIONS or kind in _RECORDS or _is_config(kind)


def is_record(kind: type) -> bool:
    """Whether the state that is stored of an instance is the one that pickle takes."""
    return _is_instance_type(kind) and kind not in _CONVERSIONS


def _build_instance(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    name, state = node["class"], node["instance"]
    kind = _class_names.class_for(name, type(target), _is_instance_type)
    if kind is None:
        return substitute(entry, name, entry.unflatten(state, ABSENT, path), target, path)
    if kind in _CONVERSIONS:
        return build_now(entry, state, _CONVERSIONS[kind].from_state, target, path)
    if _has_own(kind, "__setstate__"):
        return _set_state(entry, state, kind, target, path)
    return _restore_record(entry, state, kind, target, path)


def _fill_instance(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    kind = type(target)
    if kind_of(node) in {"instance", "pickled"}:
        return TYPES.builders[kind_of(node)](entry, node, target, path)
    has_attributes = is_record(kind) and not _has_own(kind, "__setstate__")
    if has_attributes and kind_of(node) in MAPPING_TYPES:  # It was saved as `vars(config)`.
        return _restore_record(entry, node, kind, target, path)
    return replace(entry, node, target, path)


def replace(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    """Builds a node in place of a target of another type, unless that holds live objects."""
    if not holds_live_objects(target):
        return entry.unflatten(node, ABSENT, path)
    entry.plan.mismatch(path, f"holds tensors or objects, but was saved as a {kind_of(node)}")
    return target


# Records


def _has_own(kind: type, method: str) -> bool:
    """Whether the class overrides a method of pickle's, other than `dataclasses` does for slots."""
    found = getattr(kind, method, None)
    return (
        found is not getattr(object, method, None)
        and getattr(found, "__module__", None) != "dataclasses"
    )


def _has_only_attributes(kind: type) -> bool:
    if issubclass(kind, types.SimpleNamespace):
        return True
    return not any(_has_own(kind, each) for each in ("__new__", "__reduce__", "__reduce_ex__"))


def _is_config(kind: type) -> bool:
    """Whether it is a record with no need to register, since building it runs none of its code."""
    return (
        (
            dataclasses.is_dataclass(kind)
            or issubclass(kind, argparse.Namespace | types.SimpleNamespace)
        )
        and _has_only_attributes(kind)
        and not is_stateful(kind)
        and not _has_own(kind, "__setstate__")
    )


def _merged(state: Any) -> dict[str, Any]:
    """Joins the attributes and the slots in what `object.__getstate__` returns."""
    parts = state if isinstance(state, tuple) else (state,)
    return {key: value for part in parts for key, value in (part or {}).items()}


def _state_of(record: Any) -> Any:
    kind = type(record)
    state = record.__getstate__() if _has_own(kind, "__getstate__") else object.__getstate__(record)
    return state if _has_own(kind, "__setstate__") else _merged(state)


def _attributes_of(record: Any) -> dict[str, Any]:
    state = _state_of(record)
    return dict(state) if isinstance(state, dict) else {}


def _flatten_record(entry: FlatEntry, record: Any, path: str) -> Node:
    name = _class_names.name_of(type(record))
    return {"instance": entry.flatten(_state_of(record), path), "class": name}


def _slot(kind: type, name: str) -> Any:
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return found if isinstance(found, types.MemberDescriptorType) else None


def _set_attributes(record: Any, attributes: dict[str, Any]) -> Any:
    """Stores attributes directly, so neither a property nor a frozen class interferes."""
    for name, value in attributes.items():
        if slot := _slot(type(record), name):
            slot.__set__(record, value)
        else:
            vars(record)[name] = value
    return record


def _blank(kind: Any) -> Any:
    is_namespace = issubclass(kind, types.SimpleNamespace)
    return (types.SimpleNamespace if is_namespace else object).__new__(kind)


def claim(plan: RestorePlan, target: Any, node: Node) -> bool:
    """Whether to fill the target in place. It cannot take two values that differ."""
    return bool(plan.made.setdefault(("filled", id(target)), (target, node))[1] == node)


def _restore_record(entry: SavedEntry, node: Node, kind: Any, target: Any, path: str) -> Any:
    plan, saved = entry.plan, entry.items(node)
    if saved is None:
        plan.mismatch(path, f"is a {kind.__qualname__}, but was not saved as its attributes")
        return None if target is ABSENT else target
    members = TYPES[type(target)].members
    had = members(target) if members else target if isinstance(target, dict) else {}

    values = {}
    for name, item in saved.items():
        if type(name) is str and (kind.__dictoffset__ or _slot(kind, name)):
            values[name] = entry.unflatten(item, had.get(name, ABSENT), join(path, name))
        else:
            plan.mismatch(join(path, name), f"is not an attribute of {kind.__qualname__}")
    unsaved = {name: value for name, value in had.items() if name not in saved}
    for name in [name for name, value in unsaved.items() if holds_live_objects(value)]:
        plan.mismatch(join(path, name), "is not in the checkpoint")

    if type(target) is not kind:
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        added = {
            each.name: _default_of(each) for each in fields if each.init and each.name not in saved
        }
        plan.warn_of_unsaved(
            path, added, "each has its default, or is unset if that needs a factory of the class's"
        )
        defaults = {k: v for k, v in added.items() if v is not dataclasses.MISSING}
        return _set_attributes(_blank(kind), values | defaults)
    plan.warn_of_unsaved(path, unsaved, "each keeps its present value")
    if all(value is had.get(name, ABSENT) for name, value in values.items()):
        if claim(plan, target, node):
            return target
    elif not _is_immutable(kind) and claim(plan, target, node):
        plan.then(path, lambda: _set_attributes(target, values))
        return target
    return _set_attributes(_blank(kind), _merged(object.__getstate__(target)) | values)


def _default_of(field: dataclasses.Field[Any]) -> Any:
    """Returns a field's default, unless only the class's own code could make it."""
    factory: Any = field.default_factory
    return factory() if factory in (list, dict, set, tuple) else field.default


def _is_immutable(kind: Any) -> bool:
    """Whether it is a frozen dataclass, or likewise has a hash and guards its attributes."""
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    is_hashed = issubclass(kind, Hashable) and _has_own(kind, "__hash__")
    return is_frozen or (is_hashed and _has_own(kind, "__setattr__"))


def _set_state(entry: SavedEntry, node: Node, kind: Any, target: Any, path: str) -> Any:
    """Restores a registered record through its own `__setstate__`."""
    if type(target) is kind and not _is_immutable(kind) and claim(entry.plan, target, node):
        state = entry.unflatten(node, copy.copy(_state_of(target)), path)
        entry.plan.then(path, lambda: target.__setstate__(state))
        return target

    def build(state: Any) -> Any:
        record = _blank(kind)
        record.__setstate__(state)
        return record

    return build_now(entry, node, build, target, path)


# Converted values


def register_conversion(
    kind: type,
    to_state: Callable[[Any], Any],
    from_state: Callable[[Any], Any],
    name: str | None = None,
) -> None:
    """Registers a converted type. Unlike `register_type`, it imports no framework's adapter."""
    _class_names.register_name(kind, name)
    _CONVERSIONS[kind] = _Conversion(to_state, from_state)
    TYPES.register(kind, _CONVERTED)


def _flatten_converted(entry: FlatEntry, value: Any, path: str) -> Node:
    kind = type(value)
    try:
        state = _CONVERSIONS[kind].to_state(value)
    except Exception as error:
        reason = f"a {kind.__qualname__} could not be taken apart: {type(error).__name__}: {error}"
        raise entry.refusal(path, reason) from error
    if holds_live_objects(state, _cannot_be_rebuilt):
        raise entry.refusal(
            path,
            f"a restore makes a new {kind.__qualname__}, and so would not reach the module, "
            f"parameter or other object in it; put that in a dict or a dataclass instead",
        )
    return {"instance": entry.flatten(state, path), "class": _class_names.name_of(kind)}


def _cannot_be_rebuilt(value: Any) -> bool:
    handler = TYPES[type(value)]
    is_tensor = handler.fill is not None and handler.members is None
    return handler.is_object or (is_tensor and getattr(value, "requires_grad", False))


def _reduced(value: Any) -> dict[str, Any]:
    try:
        make, arguments, state, items, pairs = _class_names.reduction_of(value)
    except TypeError as error:
        raise TypeError(f"{error}; call {_class_names.registering_line(value)}") from error
    parts = {"call": arguments} if make is type(value) else {"new": arguments[1:]}
    rest = {"state": state, "items": list(items or ()), "pairs": dict(pairs or ())}
    return parts | {k: v for k, v in rest.items() if (v is not None if k == "state" else v)}


def _from_reduced(kind: Any, parts: dict[str, Any]) -> Any:
    value = kind(*parts["call"]) if "call" in parts else kind.__new__(kind, *parts["new"])
    for item in parts.get("items", ()):
        value.append(item)
    for key, item in parts.get("pairs", {}).items():
        value[key] = item
    if "state" in parts and hasattr(kind, "__setstate__"):
        value.__setstate__(parts["state"])
    elif "state" in parts:
        _set_attributes(value, _merged(parts["state"]))
    return value


def build_now(
    entry: SavedEntry, node: Node, build: Callable[[Any], Any], target: Any, path: str
) -> Any:
    """Returns what `build` makes of a node's value, or the target if that fails.

    `build` may look at the value's tensors, so they are read during the planning. They are all new,
    so the caller's state is still unchanged.
    """
    side = copy.copy(entry)
    side.plan = plan = entry.plan.side_plan()
    side.is_for_loader = plan.in_place
    state = side.unflatten(node, ABSENT, path)
    if not plan.mismatches:
        plan.read_now()
        try:
            return build(state)
        except Exception as error:
            plan.mismatch(path, f"cannot be rebuilt: {type(error).__name__}: {error}")
    entry.plan.mismatches.extend(plan.mismatches)
    return None if target is ABSENT else target


_BUILDERS: dict[str, Unflatten] = {"instance": _build_instance}
_RECORD = TypeHandler(_flatten_record, _fill_instance, _BUILDERS, members=_attributes_of)
_CONVERTED = TypeHandler(_flatten_converted, _fill_instance, members=lambda _value: {})
TYPES.register(_is_config, _RECORD, fallback=True)
CLASS_TESTS.append(dataclasses.is_dataclass)
