"""Plans the filling of a framework's tensors, where they are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from headrace._errors import UsageError
from headrace._layouts import Parts
from headrace._nodes import kind_of
from headrace._plan import SavedEntry, Stored
from headrace._values import Node


@dataclass(frozen=True)
class Filler:
    parameter: type[Any]
    dtypes: Mapping[str, Any]  # by their names in a manifest
    # What this rank holds of a distributed tensor, and where that lies in the whole.
    local: Callable[[Any], Any]
    parts_of: Callable[[Any], Parts]
    # Why a tensor cannot be written in place, as what the tensor is.
    obstacle: Callable[[Any], str | None]

    def fill_tensor(self, entry: SavedEntry, node: Node, tensor: Any, path: str) -> Any:
        if (stored := entry.stored(node)) is None or "dtype" in node:
            entry.plan.mismatch(path, f"is a tensor, but was saved as a {kind_of(node)}")
        else:
            self.fill_elements(entry, tensor, stored, path)
        if isinstance(tensor, self.parameter):
            entry.plan.parameters[path] = tensor
            if stored is None or self.dtypes.get(stored.dtype) != tensor.dtype:
                entry.plan.unfit.add(id(tensor))
        return tensor

    def fill_elements(self, entry: SavedEntry, tensor: Any, stored: Stored, path: str) -> None:
        piece = self.local(tensor)
        try:
            parts = None if piece is tensor else self.parts_of(tensor)
        except UsageError as error:
            entry.plan.mismatch(path, f"cannot be filled: {error}")
            return
        if reason := self.obstacle(piece):
            entry.plan.mismatch(path, f"is {reason}")
        else:
            entry.fill(piece, stored, path, parts)
