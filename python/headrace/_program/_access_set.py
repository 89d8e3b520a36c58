"""Resolves an operation's `reads` or `writes` into tensors, resources and earlier operations."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from typing import Any, Self

from headrace import _native
from headrace._base._errors import UsageError
from headrace._distributed._group import Group
from headrace._framework import _frameworks
from headrace._program import _rng_ordering

_DEEPEST = 32


@dataclass(eq=False)
class AccessSet:
    """Everything that one operation reads, or everything that it writes."""

    tensors: list[Any] = field(default_factory=list)
    resources: set[int] = field(default_factory=set)  # Generators and groups, by address.
    after: set[int] = field(default_factory=set)  # The indices of the listed operations.
    # The addresses of the listed parameters' gradients and the listed optimizers' state. The
    # framework may free those tensors, so they are not kept alive.
    implied: set[int] = field(default_factory=set)
    generators: list[Any] = field(default_factory=list)
    # The address, shape and strides of each tensor, which `views` records.
    places: list[Any] = field(default_factory=list)
    # The host tensors. A run checks whether any of them is pinned.
    on_host: _native.Views = field(default_factory=_native.Views)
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
        views, _ = _frameworks.describe(self.tensors, writable=writable, tracked=False)
        self.on_host.add_host_tensors(views)
        for adapter, run in _by_adapter(self.tensors):
            self.places += adapter.places(run)
            views.hold(adapter.aliases(run))
        return views

    def _add(self, item: Any, indices: Mapping[Any, int], depth: int) -> None:
        if depth > _DEEPEST:
            raise UsageError(f"reads and writes can be nested at most {_DEEPEST} deep")
        if item is None:
            return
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
        elif any(isinstance(item, each.tensor_type) for each in _frameworks.loaded()):
            self.tensors.append(item)
        elif isinstance(item, Mapping):
            self._add(item.values(), indices, depth + 1)
        elif isinstance(item, list | tuple | set | ValuesView | Iterator):
            for each in item:
                self._add(each, indices, depth + 1)
        elif type(item).__hash__ is not None and item in indices:
            self.after.add(indices[item])
        else:
            raise UsageError(
                "reads and writes list tensors, arrays, modules, optimizers, random generators, "
                f"groups and earlier operations of the same program, not {item!r:.200}"
            )


class AddressGuard:
    """Detects a declared tensor that was moved or resized after its operation was added."""

    def __init__(self, declarations: Iterable[tuple[str, AccessSet]]) -> None:
        # The first declaration of each tensor is enough: a later one that differs means a move.
        first: dict[int, tuple[str, Any, Any]] = {}
        for name, declared in declarations:
            for tensor, place in zip(declared.tensors, declared.places, strict=True):
                first.setdefault(id(tensor), (name, tensor, place))
        seen = sorted(first.values(), key=lambda each: id(_adapter_of(each[1])))
        self._named = [(name, tensor) for name, tensor, _ in seen]
        self._places = [place for _, _, place in seen]
        self._runs = list(_by_adapter([tensor for _, tensor, _ in seen]))

    def check(self) -> None:
        places = []
        for adapter, run in self._runs:
            places += adapter.places(run)
        if places == self._places:
            return
        for (name, tensor), then, now in zip(self._named, self._places, places, strict=True):
            if then != now:
                raise UsageError(
                    f"a tensor of {name!r}, now of shape {list(tensor.shape)}, has been resized or "
                    "moved since it was declared; update it in place, or make the program again"
                )


def _adapter_of(tensor: Any) -> _frameworks.Tensors:
    kind: type = type(tensor)
    return _frameworks.of(kind)


def _by_adapter(tensors: list[Any]) -> Iterator[tuple[_frameworks.Tensors, list[Any]]]:
    runs = itertools.groupby(tensors, _adapter_of)
    return ((adapter, list(run)) for adapter, run in runs)
