"""Names classes and functions in a checkpoint, and finds them again without importing anything.

A name only selects among what the program has already registered or imported. Each handler says
which kinds of class it accepts, and calls a class's code only if the program has registered it.
"""

import contextlib
import contextvars
import copyreg
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# While this is true, `load` raises for an unknown class, as `restore` always does.
CLASSES_REQUIRED = contextvars.ContextVar("CLASSES_REQUIRED", default=False)
# Each of these returns what a program has registered with its framework, which counts here too.
ALLOW_LISTS: list[Callable[[], Iterable[Any]]] = []

_BY_NAME: dict[str, Any] = {}
_NAMES: dict[Any, str] = {}


@contextlib.contextmanager
def classes_required() -> Iterator[None]:
    token = CLASSES_REQUIRED.set(True)
    try:
        yield
    finally:
        CLASSES_REQUIRED.reset(token)


def register_name(named: Any, name: str | None = None) -> None:
    """Registers a class or a function. Its earlier names still find it."""
    _NAMES[named] = name or name_of(named)
    _BY_NAME[_NAMES[named]] = named


def name_of(named: Any) -> str:
    """Returns the name in a checkpoint, which by default is `module:qualified.name`."""
    if named in _NAMES:
        return _NAMES[named]
    # A spawned process has its script under this name as well.
    module = "__main__" if named.__module__ == "__mp_main__" else named.__module__
    return f"{module}:{named.__qualname__}"


def has_name(kind: type, name: str) -> bool:
    """Whether the class is the one that was saved as `name`, even if it has changed its module."""
    return name_of(kind) == name or kind.__qualname__ == name.partition(":")[2]


def registered(name: str) -> Any:
    """Returns the class or function that is registered under this name, or None."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    allowed = (each for listed in ALLOW_LISTS for each in listed() if hasattr(each, "__qualname__"))
    return next((each for each in allowed if name_of(each) == name), None)


def imported(name: str) -> Any:
    """Returns what has this name in a module that is already imported, or None."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        # The real type is tested, and `getattr` avoided, because a lazy module imports on access.
        if issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(part)
        else:
            found = vars(found).get(part) if issubclass(type(found), type) else None
    return found


def find_class(name: str, accepts: Callable[[type], bool]) -> Any:
    """Returns the registered or imported class of this name, or None unless it is accepted."""
    found = _BY_NAME.get(name) or imported(name)
    return found if issubclass(type(found), type) and accepts(found) else None


def class_for(name: str, live: type, accepts: Callable[[type], bool]) -> Any:
    """Returns the class of a saved value, given that of the value in its place, or None."""
    is_alike = accepts(live) and has_name(live, name)
    if is_alike and (name_of(live) == name or name.startswith("__main__:")):
        return live
    return find_class(name, accepts) or (live if is_alike else None)


def reduction_of(value: Any) -> tuple[Any, ...]:
    """Returns the five parts of `__reduce_ex__`. It raises unless the class alone can undo them."""
    kind, reduced = type(value), value.__reduce_ex__(4)
    if isinstance(reduced, tuple) and len(reduced) <= 5:
        make, arguments = reduced[:2]
        if make is kind or (make is vars(copyreg)["__newobj__"] and arguments[0] is kind):
            return (*reduced, None, None, None)[:5]
    raise TypeError(f"a {kind.__qualname__} is rebuilt by a function other than its class")


def source_name(named: Any) -> str:
    """Returns how a program refers to a class or a function."""
    local, _, name = str(named.__qualname__).rpartition("<locals>.")
    if isinstance(named, types.BuiltinFunctionType):
        name = named.__name__  # Its qualified name may have a class that its module hides.
    is_bare = local or named.__module__ in {None, "builtins", "__main__", "__mp_main__"}
    return name if is_bare else f"{named.__module__}.{name}"


def registering_line(value: Any) -> str:
    """Returns the call of `register_type` that lets a state hold this value."""
    try:
        reduction_of(value)
    except Exception:
        return f"hr.register_type({source_name(type(value))}, to_state, from_state)"
    return f"hr.register_type({source_name(type(value))})"
