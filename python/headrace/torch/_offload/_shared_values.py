"""The values that an optimizer keeps for more than one parameter, such as a group's step counter.

Each piece of a step must see them as they were before the step, and they must advance only once.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from headrace._base._errors import UsageError
from headrace.torch import _compat

_ABSENT: Any = object()
_NUMBERS = bool | int | float | complex | str | bytes | None


class SharedValues:
    """Undoes what each piece does to them, and applies that once after the last piece.

    Lists and dicts among them are taken for caches, which every piece may add to.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._name = type(optimizer).__name__
        self._tables: list[dict[Any, Any]] = [
            *optimizer.param_groups,
            vars(optimizer),
            optimizer.state,
        ]
        self._before = [dict(_entries(table)) for table in self._tables]
        self._tensors = {
            id(value): (value.clone(), _compat.version_of(value))
            for table in self._before
            for value in table.values()
            if isinstance(value, Tensor) and not value.requires_grad and not value.is_inference()
        }
        self._after: dict[tuple[int, Any], Any] = {}
        self._written: dict[int, tuple[Tensor, Tensor]] = {}

    def rewind(self, idle_groups: Collection[int]) -> None:
        """Notes what a piece has changed, except in `idle_groups`, and puts the old values back."""
        for index, (table, before) in enumerate(zip(self._tables, self._before, strict=True)):
            counts = index not in idle_groups
            now = dict(_entries(table))
            for key in now.keys() | before.keys():
                old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
                if new is old:
                    if id(old) in self._tensors:
                        self._rewind_tensor(key, old, counts)
                elif isinstance(new, _NUMBERS | Tensor | tuple) or new is _ABSENT:
                    if counts:
                        self._check(key, self._after.setdefault((index, key), new), new)
                    _set(table, key, old)

    def advance(self) -> None:
        for (index, key), value in self._after.items():
            _set(self._tables[index], key, value)
        for tensor, value in self._written.values():
            tensor.copy_(value)

    def _rewind_tensor(self, key: Any, tensor: Tensor, counts: bool) -> None:
        old, version = self._tensors[id(tensor)]
        if _compat.version_of(tensor) != version:
            if counts:
                first = self._written.setdefault(id(tensor), (tensor, tensor.clone()))[1]
                self._check(key, first, tensor)
            tensor.copy_(old)
            self._tensors[id(tensor)] = old, _compat.version_of(tensor)

    def _check(self, key: Any, first: Any, later: Any) -> None:
        if not are_equal(first, later):
            raise UsageError(
                f"cannot offload {self._name}: its {key!r} depends on which parameters a step "
                "updates, so it does not update each separately; use it without offload_optimizer"
            )


def are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        second = second.to(first.device)
        same = first.shape == second.shape
        return same and bool(torch.all((first == second) | (first.isnan() & second.isnan())))
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, float) and isinstance(second, float) and math.isnan(first):
        return math.isnan(second)
    return bool(first == second) if isinstance(first, _NUMBERS) else type(first) is type(second)


def _entries(table: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    return (item for item in dict.items(table) if type(item[0]) is str and item[0] != "params")


def _set(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value
