"""Tells a restore of the job's own state from one into other objects, such as a reference model."""

import weakref
from collections.abc import Mapping
from typing import Any


class TrainedObjects:
    """Remembers the state that a job last restored or saved, without keeping it alive."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._keys = set(state)
        owners = (each for each in state.values() if hasattr(each, "state_dict"))
        self._objects = [weakref.ref(each) for each in owners if hasattr(each, "__weakref__")]

    def differs_from(self, state: Mapping[Any, Any]) -> bool:
        """Whether `state` lacks some of the remembered keys, or shares none of its objects."""
        alive = {id(each) for reference in self._objects if (each := reference()) is not None}
        shares_none = bool(alive) and alive.isdisjoint(map(id, state.values()))
        return shares_none or not self._keys <= state.keys()
