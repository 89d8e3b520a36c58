"""Looks up a framework's private functions, which any release may remove."""

from operator import attrgetter
from types import ModuleType
from typing import Any, NoReturn


def find_private(framework: ModuleType, path: str) -> Any:
    """Returns the function at a dotted `path`, or one that raises if the framework lacks it.

    A missing function thus breaks only the feature that calls it, and not the adapter's import.
    """

    def missing(*_: Any) -> NoReturn:
        name = framework.__name__
        raise AttributeError(
            f"headrace needs {name}.{path}, which {name} {framework.__version__} lacks; "
            f"upgrade headrace, or install another release of {name}"
        )

    try:
        return attrgetter(path)(framework)
    except AttributeError:
        return missing
