"""Finds the objects that another keeps in its attributes, such as a scheduler's optimizer."""

from typing import Any

from headrace._state._type_registry import is_stateful

# A longer container holds data, and searching it could take longer than the restore.
_LONGEST_CONTAINER = 256


def held_by(owner: Any) -> list[Any]:
    """Gives the objects with a state dict among `owner` and all that it holds, at any depth.

    The layers of a model are not searched.
    """
    found, pending, seen = [], [owner], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_stateful(type(value)):
            found.append(value)
            attributes = getattr(value, "__dict__", {})
            pending += [v for k, v in attributes.items() if k not in {"_modules", "_sub_layers"}]
        elif type(value) in {dict, list, tuple} and len(value) <= _LONGEST_CONTAINER:
            pending += value.values() if isinstance(value, dict) else value
    return found
