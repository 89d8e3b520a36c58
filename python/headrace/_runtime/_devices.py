"""Devices by name, those of plug-ins among them."""

import functools
import os
from typing import TYPE_CHECKING

from headrace import _native
from headrace._base._errors import DeviceError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_ENTRY_POINTS = "headrace.backends"


def devices() -> dict[str, int | str]:
    """For each back end, how many devices it has here, or else why it has none. Opens them all."""
    refused = {name: why for name in _installed() if (why := _load(name))}
    found = {name: count or why for name, count, why in _native.available_backends()}
    return found | refused


def is_plugin(name: str) -> bool:
    """Whether a device is of a back end that is not built in, and has been installed or listed."""
    backend = name.partition(":")[0]
    if _native.is_built_in(backend):
        return False
    return backend in _installed() or bool(os.environ.get("HEADRACE_PLUGINS"))


def native(name: str) -> _native.Device:
    """Raises, with the reason, if it is not there."""
    backend = name.partition(":")[0]
    if not _native.is_built_in(backend) and (why := _load(backend)):
        raise DeviceError(why)
    return _native.Device(name)


@functools.cache
def _installed() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # slow to import

    return {each.name: each for each in entry_points(group=_ENTRY_POINTS)}


@functools.cache
def _load(backend: str) -> str | None:
    """Gives why an installed plug-in cannot be used."""
    if (entry_point := _installed().get(backend)) is None:
        return None
    try:
        path = entry_point.load()
        _native.load_plugin(os.fsencode(path() if callable(path) else path))
    except Exception as error:
        return f"{backend}, from the entry point {entry_point.value}: {error}"
    return None
