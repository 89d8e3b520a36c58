"""`Task`, the handle that every asynchronous call returns."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from headrace import _native
from headrace._base._errors import UsageError, WaitTimeoutError
from headrace._framework import _frameworks
from headrace._runtime._stream import native_stream

T = TypeVar("T")
U = TypeVar("U")


class Task(Generic[T]):
    """A handle to one asynchronous operation. Dropping it does not cancel the operation."""

    __slots__ = (
        "__weakref__",
        "_device",
        "_make_value",
        "_native",
        "_on_device",
        "_owner",
        "_value",
    )

    def __init__(
        self,
        native: _native.Task,
        make_value: Callable[[], T] | None,
        device: str | None = None,
        on_device: bool = False,
        owner: object = None,
        value: Any = None,
    ) -> None:
        self._native = native
        self._make_value = make_value  # If this is not None, the value is yet to be built.
        self._value: T = value
        self._device = device  # The device involved, or None for work on the host alone.
        self._on_device = on_device  # Whether the value is on that device.
        self._owner = owner  # Kept alive, since its destructor would block on the work.

    def done(self) -> bool:
        """Whether the work has succeeded or failed. This never blocks."""
        return self._native.done()

    def wait(self, timeout: float | None = None) -> None:
        """Blocks until the work has ended, and raises its failure.

        Raises `WaitTimeoutError` if it is still going after `timeout` seconds.
        """
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"timeout must be None or at least 0, not {timeout!r}")
        if not self._native.wait(math.inf if timeout is None else timeout):
            raise WaitTimeoutError(f"the task is still running after {timeout} s")

    def wait_on(self, stream: Any = None) -> None:
        """Orders a stream, by default the framework's current one, after this task.

        Work that involves only the host has no current stream, so by default the caller waits for
        it.
        """
        if stream is not None:
            self._native.wait_on(native_stream(stream))
        elif self._device is not None:
            self._native.wait_on_current(_frameworks.current_streams(self._device))
        else:
            self.wait()

    def result(self) -> T:
        """Returns the value, ready to use.

        This blocks for a value on the host. For one on a device, it orders the current stream after
        the task.
        """
        # A copy's result can be built while the copy runs.
        if self._make_value is not None and self._owner is None:
            self._make()
        if self._on_device:
            self.wait_on()
        else:
            self._native.wait(math.inf)
        if self._make_value is not None:
            self._make()
        return self._value

    def _make(self) -> None:
        if self._make_value is not None:
            self._value, self._make_value = self._make_value(), None

    def _giving(self, make_value: Callable[[], U]) -> "Task[U]":
        """Returns a task for the same work that has another value."""
        return Task(self._native, make_value, self._device, self._on_device, self._owner)
