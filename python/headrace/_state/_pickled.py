"""The type handler for an object that another tool has pickled."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import (
    TYPES,
    Node,
    TypeHandler,
    Unflatten,
    register_type,
    subclass_of,
)
from headrace._state._user_types import _class_names
from headrace._state._user_types._instances import is_record

# An adapter adds a function that builds a subclass of its tensors, or else returns `ABSENT`.
SUBCLASS_BUILDERS: list[Unflatten] = []


@dataclass(frozen=True, eq=False)
class Pickled:
    """What `load` gives for an object that only its own code could rebuild."""

    name: str  # of its class
    members: dict[str, Any] | None  # its attributes


def _refuse(entry: FlatEntry, value: Pickled, path: str) -> Node:
    raise entry.refusal(path, f"it only stands in for a pickled {value.name}; leave it out")


def _find(name: str, target: Any, accepts: Callable[[type], bool]) -> Any:
    if accepts(type(target)) and _class_names.has_name(type(target), name):
        return type(target)
    return _class_names.find_class(name, accepts)


def _build(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    """Builds a record or finds an enum's member, since neither runs code that the file chose."""
    name = node["pickled"]
    for build in SUBCLASS_BUILDERS if "form" in node else ():
        if (tensor := build(entry, node, target, path)) is not ABSENT:
            return tensor
    if "members" in node and _find(name, target, is_record):
        record = {"instance": node["members"], "class": name}
        return TYPES.builders["instance"](entry, record, target, path)
    if kind := _find(name, target, subclass_of(enum.Enum)):
        value = entry.unflatten(node.get("argument"), ABSENT, path)
        for key, member in kind.__members__.items():
            if key == node.get("attribute") or ("argument" in node and member.value == value):
                return member
    if not entry.plan.in_place:
        return Pickled(name, entry.unflatten(node.get("members"), ABSENT, path))
    entry.plan.mismatch(
        path,
        f"was pickled as {name}, which only its own code can rebuild; leave it out, or "
        "read it with torch.load",
    )
    return Pickled(name, None) if target is ABSENT else target


register_type(Pickled, TypeHandler(_refuse, builders={"pickled": _build}))
