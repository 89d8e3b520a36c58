"""`Stream`, and the conversion of users' devices and streams to the runtime's."""

import contextlib
import functools
import math
import sys
from typing import Any

from headrace import _native
from headrace._base._checks import int32
from headrace._base._errors import DeviceError, UsageError
from headrace._framework import _frameworks
from headrace._runtime import _devices


class Stream:
    """A queue of work on a device such as "cuda:0". On "cpu" it is a thread.

    A lower `priority` is more urgent.
    """

    def __init__(self, device: Any, priority: int = 0) -> None:
        priority = int32("priority", priority)
        self._native = _native.Stream(_native.Device(device_name(device)), priority)

    @property
    def device(self) -> str:
        return self._native.device.name

    def synchronize(self) -> None:
        """Blocks until the work queued so far has ended."""
        self._native.mark().wait(math.inf)

    def __repr__(self) -> str:
        return f"Stream({self.device!r})"


def device_name(device: Any) -> str:
    """Returns a device's name with its index. "cuda" alone means the framework's current device."""
    if type(device) is str and device == "cpu":
        return device
    adapters = _frameworks.training()
    # Of the frameworks, only Paddle can know of a plug-in's devices.
    if isinstance(device, str) and _devices.is_plugin(device) and not sys.modules.get("paddle"):
        adapters = ()
    for adapter in adapters[:-1]:
        with contextlib.suppress(UsageError):  # it may be a name that only the next one knows
            return adapter.streams.device_name(device)
    return (
        adapters[-1].streams.device_name(device) if adapters else _devices.native(str(device)).name
    )


def native_stream(stream: Any) -> _native.Stream:
    """Converts an `hr.Stream` or a framework's stream to the runtime's."""
    if isinstance(stream, Stream):
        return stream._native
    for adapter in _frameworks.training():
        if borrowed := adapter.streams.borrow(stream):
            return borrowed
    raise UsageError(f"expected a stream, not {stream!r}")


def load_kernels() -> None:
    """Loads our kernels on the devices in use, at a point where the job can afford to wait.

    Loading waits for the device, so in the middle of a step it could deadlock with a collective.
    """
    for adapter in _frameworks.training():
        for device in adapter.streams.devices_in_use():
            _load_kernels_on(device)


@functools.cache
def _load_kernels_on(device: str) -> None:
    # A back end loads them before its first stream. A failure is left to the device's first use.
    with contextlib.suppress(DeviceError):
        _native.Stream(_native.Device(device), 0)
