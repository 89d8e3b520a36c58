"""Detects a declared tensor that was moved or resized after its operation was added."""

from typing import Any

from headrace import _native
from headrace._base._errors import UsageError
from headrace._framework import _frameworks


class AddressGuard:
    """Knows each of a program's tensors as it was first declared, and in that order."""

    def __init__(self) -> None:
        self._native = _native.DeclaredTensors()
        self._named: list[tuple[str, Any]] = []
        self._aliases: list[Any] = []

    def __len__(self) -> int:
        return len(self._named)

    def add(self, name: str, tensors: list[Any]) -> None:
        for tensor in self._native.add(tensors):
            self._named.append((name, tensor))
            kind: type = type(tensor)
            self._aliases += _frameworks.of(kind).aliases([tensor])

    def on_host(self, count: int) -> _native.Views:
        """Returns the host tensors among the first `count`."""
        return self._native.on_host(count)

    def check(self, count: int) -> None:
        """Raises if one of the first `count` tensors has moved."""
        if (index := self._native.first_moved(count)) is not None:
            name, tensor = self._named[index]
            raise UsageError(
                f"a tensor of {name!r}, now of shape {list(tensor.shape)}, has been resized or "
                "moved since it was declared; update it in place, or make the program again"
            )
