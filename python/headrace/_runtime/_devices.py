"""Finds devices by name, and loads the plug-ins that provide them."""

import functools
import os
from typing import TYPE_CHECKING

from headrace import _native
from headrace._base._errors import DeviceError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_ENTRY_POINTS = "headrace.backends"


def devices() -> dict[str, int | str]:
    """Opens every back end, and returns for each its number of devices, or why it has none."""
    refused = {name: why for name in _installed() if (why := _load(name))}
    found = {name: count or why for name, count, why in _native.available_backends()}
    return found | refused


def is_plugin(name: str) -> bool:
    """Whether a device's back end is a plug-in that is installed or in `HEADRACE_PLUGINS`."""
    if _is_built_in(name):
        return False
    return name.partition(":")[0] in _installed() or bool(os.environ.get("HEADRACE_PLUGINS"))


def native(name: str) -> _native.Device:
    """Returns the named device, or raises `DeviceError` with the reason that it is missing."""
    if not _is_built_in(name) and (why := _load(name.partition(":")[0])):
        raise DeviceError(why)
    return _native.Device(name)


@functools.cache
def _is_built_in(name: str) -> bool:
    return _native.is_built_in(name.partition(":")[0])


@functools.cache
def _installed() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # slow to import

    return {each.name: each for each in entry_points(group=_ENTRY_POINTS)}


@functools.cache
def _load(backend: str) -> str | None:
    """Loads a back end's plug-in, if one is installed. Returns the reason if that fails."""
    if (entry_point := _installed().get(backend)) is None:
        return None
    try:
        path = entry_point.load()
        _native.load_plugin(os.fsencode(path() if callable(path) else path))
    except Exception as error:
        return f"{backend}, from the entry point {entry_point.value}: {error}"
    return None
