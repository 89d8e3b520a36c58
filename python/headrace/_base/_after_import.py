"""Calls a function with a module as soon as the program has imported that module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, Callable[[Any], None]] = {}


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Calls `callback` with the module: now if it is imported, and otherwise when it is."""
    if module := sys.modules.get(name):
        callback(module)
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _callbacks[name] = callback


class _Finder:
    """Lets the other finders find an awaited module, and adds the callback to its loader."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        others = (each for each in sys.meta_path if each is not cls and hasattr(each, "find_spec"))
        callback = _callbacks.pop(name)  # Another finder of this kind asks this one in turn.
        try:
            spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        finally:
            _callbacks[name] = callback
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # An archive has one loader for all its modules.
                    callback(module)

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
