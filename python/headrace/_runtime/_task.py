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
    """The end of one operation. Dropping it cancels nothing."""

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
        make_value: Callable[[], T],
        device: str | None = None,
        on_device: bool = False,
        owner: object = None,
    ) -> None:
        self._native = native
        self._make_value: Callable[[], T] | None = make_value
        self._value: T
        self._device = device  # the one that takes part, if not only the host does
        self._on_device = on_device  # whether the value is there
        self._owner = owner  # what would wait for the work if it were dropped

    def done(self) -> bool:
        """Whether the work has ended, well or not. Never blocks."""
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

        Work on the host alone has no current stream but the caller, so there the default waits.
        """
        if stream is not None:
            self._native.wait_on(native_stream(stream))
        elif self._device is not None:
            for current in _frameworks.current_streams(self._device):
                self._native.wait_on(current)
            self._native.release_device_memory()
        else:
            self.wait()

    def result(self) -> T:
        """The value, safe to use: waits for host data, and orders the current stream otherwise."""
        if self._owner is None:  # a copy's value is known already, and the copy hides its making
            self._make()
        if self._on_device:
            self.wait_on()
        else:
            self.wait()
        self._make()
        return self._value

    def _make(self) -> None:
        if self._make_value is not None:
            self._value, self._make_value = self._make_value(), None

    def _giving(self, make_value: Callable[[], U]) -> "Task[U]":
        return Task(self._native, make_value, self._device, self._on_device, self._owner)
