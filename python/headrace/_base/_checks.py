"""Checks arguments, so that an error names a bad one before it reaches the bindings."""

import operator
import os
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from headrace import _native
from headrace._base._errors import UsageError


def whole_number(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    """Returns `value` as an int within the bounds. A whole float such as `64e6` is accepted."""
    try:
        is_whole_float = isinstance(value, float) and value.is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        shown = f"a {type(value).__name__}" if isinstance(value, dict | list) else repr(value)
        raise UsageError(f"{name} must be an integer, not {shown}")
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise UsageError(f"{name} must be {bound}, not {number}")
    return number


def int32(name: str, value: Any, least: int = -(2**31)) -> int:
    return whole_number(name, value, least, 2**31 - 1)


def seconds(name: str, value: Any, may_be_zero: bool = False) -> float:
    """Returns a number of seconds or a `timedelta` as a float."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if not (isinstance(number, int | float) and (number > 0 or (may_be_zero and number == 0))):
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(number)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def expanded_path(name: str, value: Any, *, takes_urls: bool = False) -> str:
    """Returns a local path. `takes_urls` says that the caller has dealt with object stores."""
    try:
        path = os.fsdecode(value)
    except TypeError as error:
        raise UsageError(f"{name} must be a path, not {value!r}") from error
    if "\0" in path:
        raise UsageError(f"{name} cannot hold a null character, as {path!r} does")
    if takes_urls and ":" in path:
        _native.absolute_location(os.fsencode(path))  # Its refusal names the URLs that work.
    _native.refuse_url(os.fsencode(path))
    return os.path.expanduser(path)  # noqa: PTH111 (Path would read "" as ".")


def is_text(value: Any) -> bool:
    """Whether `value` is a string that UTF-8 can encode, which excludes lone surrogates."""
    return isinstance(value, str) and (value.isascii() or printable(value) == value)


def printable(text: str) -> str:
    """Escapes lone surrogates, which C++ cannot take."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
