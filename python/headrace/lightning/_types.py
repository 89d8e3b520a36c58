"""The types of Lightning's checkpoint dict, which is loaded with no live objects to fill."""

import dataclasses
import enum
from typing import Any

from headrace._state._flatten import FlatEntry
from headrace._state._type_registry import TYPES, Node, TypeHandler, TypeRegistry, is_stateful
from headrace._state._user_types import _class_names
from headrace._state._user_types._instances import register_type
from headrace.lightning._package import pl

# These handlers refuse what such a load would not give back unchanged.
LIGHTNING_TYPES = TypeRegistry(parent=TYPES)

_ADVICE = "leave it out, as with save_hyperparameters(ignore=...), or save plain values"


def _refuse_object(entry: FlatEntry, value: Any, path: str) -> Node:
    reason = f"a {type(value).__qualname__} would be loaded as its state dict"
    raise entry.refusal(path, f"{reason}; {_ADVICE}")


def _is_found_by_name(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)


def _flatten_if_found(entry: FlatEntry, value: Any, path: str) -> Node:
    kind = type(value)
    name = _class_names.name_of(kind)
    if _class_names.find_class(name, _is_found_by_name) is not kind:
        raise entry.refusal(
            path,
            f"its class {name} is not at the top level of a module; call "
            f"hr.register_type({_class_names.source_name(kind)}) before saving and loading, or "
            f"{_ADVICE}",
        )
    return TYPES[kind].flatten(entry, value, path)


LIGHTNING_TYPES.register(is_stateful, TypeHandler(_refuse_object))
LIGHTNING_TYPES.register(_is_found_by_name, TypeHandler(_flatten_if_found))
# Both of Lightning's packages have this class, and read each other's checkpoints.
register_type(
    pl.utilities.AttributeDict, dict, pl.utilities.AttributeDict, name="lightning:AttributeDict"
)
