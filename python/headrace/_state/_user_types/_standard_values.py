"""Registers the values of the standard library that configs hold, such as dates and decimals."""

import array
import datetime as dt
import decimal
import fractions
import functools
import operator
import pathlib
import re
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from headrace._state._user_types._instances import register_conversion

_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_known_zones = functools.cache(zoneinfo.available_timezones)


def _by_attributes(kind: type, *names: str, make: Callable[..., Any] | None = None) -> None:
    """Stores a value as the attributes that `make`, or else its class, takes as arguments."""
    register_conversion(kind, operator.attrgetter(*names), lambda state: (make or kind)(*state))


def _with_fold(kind: type) -> Callable[..., Any]:
    return lambda *fields: kind(*fields[:-1], fold=fields[-1])


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    # ZoneInfo may import a package that is named after the key, so only listed keys are used.
    if zone.key not in _known_zones():
        raise ValueError(f"{zone} is not in the time zone database")
    return zone.key


def _zone(key: str) -> zoneinfo.ZoneInfo:
    if key not in _known_zones():
        raise ValueError(f"{key} is not in the time zone database")
    return zoneinfo.ZoneInfo(key)


def _parts_of(partial: Any) -> dict[str, Any]:
    return {"func": partial.func, "args": partial.args, "keywords": partial.keywords}


def _partial(parts: dict[str, Any]) -> Any:
    if isinstance(parts["func"], str):  # A function that is not known here is loaded as its name.
        return parts
    return functools.partial(parts["func"], *parts["args"], **parts["keywords"])


_by_attributes(dt.timedelta, "days", "seconds", "microseconds")
_by_attributes(dt.date, *_DATE)
_by_attributes(dt.time, *_TIME, make=_with_fold(dt.time))
_by_attributes(dt.datetime, *_DATE, *_TIME, make=_with_fold(dt.datetime))
_by_attributes(fractions.Fraction, "numerator", "denominator")
_by_attributes(re.Pattern, "pattern", "flags", make=re.compile)
_by_attributes(slice, "start", "stop", "step")
register_conversion(functools.partial, _parts_of, _partial)
register_conversion(dt.timezone, lambda zone: zone.__reduce__()[1], lambda s: dt.timezone(*s))
register_conversion(zoneinfo.ZoneInfo, _zone_key, _zone)
register_conversion(
    array.array, lambda each: (each.typecode, each.tobytes()), lambda s: array.array(*s)
)
register_conversion(types.MappingProxyType, dict, types.MappingProxyType)
register_conversion(types.EllipsisType, lambda _: None, lambda _: ...)
for _kind in (decimal.Decimal, uuid.UUID, pathlib.PurePosixPath, pathlib.PureWindowsPath):
    # Some releases of Python define these classes in private modules.
    _name = f"{_kind.__module__.partition('.')[0]}:{_kind.__name__}"
    register_conversion(_kind, str, _kind, name=_name)
