"""The type handler for a pickled object, which only its own code could rebuild."""

from dataclasses import dataclass
from typing import Any

from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import Node, TypeHandler, register_type


@dataclass(frozen=True, eq=False)
class Pickled:
    """What `load` gives for such an object: the name of its class, and its attributes if any."""

    name: str
    members: dict[str, Any] | None


def _refuse(entry: FlatEntry, value: Pickled, path: str) -> Node:
    raise entry.refusal(path, f"it only stands in for a pickled {value.name}; leave it out")


def _build(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    if not entry.plan.in_place:
        return Pickled(node["pickled"], entry.unflatten(node.get("members"), ABSENT, path))
    entry.plan.mismatch(
        path,
        f"was pickled as {node['pickled']}, which only its own code can rebuild; leave it out, or "
        "read it with torch.load",
    )
    return Pickled(node["pickled"], None) if target is ABSENT else target


register_type(Pickled, TypeHandler(_refuse, builders={"pickled": _build}))
