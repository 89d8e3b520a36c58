"""Plans the reads that fill a framework's tensors in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from headrace._base._errors import UsageError
from headrace._state._restore_plan import SavedEntry, TensorMetadata
from headrace._state._sharding import LocalShards
from headrace._state._type_registry import Node, kind_of


@dataclass(frozen=True)
class TensorLoader:
    """Checks live tensors against stored ones, with the few calls that differ by framework."""

    parameter: type[Any]
    dtypes: Mapping[str, Any]  # The keys are the names in a manifest.
    # These return this rank's piece of a distributed tensor, and where that lies in the whole.
    local: Callable[[Any], Any]
    parts_of: Callable[[Any], LocalShards]
    # Returns why a tensor cannot be written in place, as words that follow "is", or None.
    unsupported_reason: Callable[[Any], str | None]

    def fill_tensor(self, entry: SavedEntry, node: Node, tensor: Any, path: str) -> Any:
        if (stored := entry.stored(node)) is None or "dtype" in node:
            kind = kind_of(node)
            if kind == "pickled":
                kind = f"{node[kind]}, which only its own code can rebuild; read it with torch.load"
            entry.plan.mismatch(path, f"is a tensor, but was saved as a {kind}")
        else:
            self.fill_elements(entry, tensor, stored, path)
        if isinstance(tensor, self.parameter):
            entry.plan.parameters[path] = tensor
            if stored is None or self.dtypes.get(stored.dtype) != tensor.dtype:
                if stored and entry.plan.cast:
                    entry.plan.cast_from[id(tensor)] = stored.dtype
                else:
                    entry.plan.unfit.add(id(tensor))
        return tensor

    def fill_elements(
        self, entry: SavedEntry, tensor: Any, stored: TensorMetadata, path: str
    ) -> None:
        piece = self.local(tensor)
        try:
            parts = None if piece is tensor else self.parts_of(tensor)
        except UsageError as error:
            entry.plan.mismatch(path, f"cannot be filled: {error}")
            return
        if reason := self.unsupported_reason(piece):
            entry.plan.mismatch(path, f"is {reason}")
        else:
            entry.fill(piece, stored, path, parts)
