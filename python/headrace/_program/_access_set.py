"""What an operation lists in `reads` or `writes`, as memory, resources and earlier operations."""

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
    tensors: list[Any] = field(default_factory=list)
    resources: set[int] = field(default_factory=set)
    after: set[int] = field(default_factory=set)
    # Where the gradients and optimizer state begin that its parameters stand for. They come and go,
    # so they are not held.
    implied: set[int] = field(default_factory=set)
    generators: list[Any] = field(default_factory=list)
    # Where the tensors were, once they have been described.
    places: list[Any] = field(default_factory=list)
    # Those on the host, to ask whether they are pinned.
    on_host: _native.Views = field(default_factory=_native.Views)
    # A resource is known by its address, so it has to stay.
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
            if not members:  # it still orders those that name it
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
    """Finds a declared tensor that is no longer where its operation saw it."""

    def __init__(self, declarations: Iterable[tuple[str, AccessSet]]) -> None:
        # The first sighting of each: if a later one differs, it has moved since.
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
