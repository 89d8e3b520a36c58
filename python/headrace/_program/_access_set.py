"""Resolves an operation's `reads` or `writes` into tensors, resources and earlier operations."""

import functools
from collections.abc import Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from typing import Any, Self

from headrace import _native
from headrace._base._errors import UsageError
from headrace._distributed._group import Group
from headrace._framework import _frameworks
from headrace._program import _rng_ordering

_DEEPEST = 32


@dataclass(eq=False, slots=True)
class AccessSet:
    """Everything that one operation reads, or everything that it writes."""

    tensors: list[Any] = field(default_factory=list)
    resources: set[int] = field(default_factory=set)  # Generators and groups, by address.
    after: set[int] = field(default_factory=set)  # The indices of the listed operations.
    # The addresses of the listed parameters' gradients and the listed optimizers' state. The
    # framework may free those tensors, so they are not kept alive.
    implied: set[int] = field(default_factory=set)
    generators: list[Any] = field(default_factory=list)
    # The objects behind `resources`, kept alive so that their addresses are not reused.
    kept: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, listed: Any, indices: Mapping[Any, int]) -> Self:
        declared = cls()
        declared._add(listed, indices, 0)
        return declared

    @classmethod
    def of_tensors(cls, tensors: Any) -> Self:
        return cls(list(tensors) if isinstance(tensors, list | tuple) else [tensors])

    def views(self, *, writable: bool) -> _native.Views:
        return _frameworks.describe(self.tensors, writable=writable, tracked=False)[0]

    def _add(self, item: Any, indices: Mapping[Any, int], depth: int) -> None:
        if depth > _DEEPEST:
            raise UsageError(f"reads and writes can be nested at most {_DEEPEST} deep")
        kind: type = type(item)
        if kind is list or kind is tuple:
            for each in item:
                self._add(each, indices, depth + 1)
        elif _is_tensor(kind):
            self._add_tensor(item)
        elif kind.__hash__ is not None and not issubclass(kind, tuple) and item in indices:
            self.after.add(indices[item])
        elif item is not None:
            self._add_other(item, indices, depth)

    def _add_tensor(self, tensor: Any) -> None:
        if adapter := _frameworks.executor():
            self.implied.update(adapter.implied_by(tensor))
            self.tensors += adapter.members(tensor) or [tensor]
        else:
            self.tensors.append(tensor)

    def _add_other(self, item: Any, indices: Mapping[Any, int], depth: int) -> None:
        adapter = _frameworks.executor()
        if adapter:
            self.implied.update(adapter.implied_by(item))
        if (resource := _rng_ordering.resource_of(item)) is not None:
            self.resources.add(resource)
            self.generators.append(item)
        elif isinstance(item, Group):
            self.resources.add(item._native.resource)
            self.kept.append(item)
        elif adapter and (members := adapter.members(item)) is not None:
            self._add(members, indices, depth + 1)
            if not members:  # An empty module still orders the operations that list it.
                self.resources.add(id(item))
                self.kept.append(item)
        elif isinstance(item, Mapping):
            self._add(item.values(), indices, depth + 1)
        elif isinstance(item, list | tuple | set | ValuesView | Iterator):
            self._add(list(item), indices, depth)
        else:
            raise UsageError(
                "reads and writes list tensors, arrays, modules, optimizers, random generators, "
                f"groups and earlier operations of the same program, not {item!r:.200}"
            )


@functools.lru_cache(maxsize=256)
def _is_tensor(kind: type) -> bool:
    return any(issubclass(kind, each.tensor_type) for each in _frameworks.loaded())
