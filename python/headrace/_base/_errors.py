"""The package's errors. Each message names the file, entry, device or rank."""

import functools
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any


class Error(Exception):
    """The base of every error that headrace raises."""


class UsageError(Error, ValueError):
    """A bad argument, or a call that is not allowed now. Nothing was written."""


class MismatchError(Error, ValueError):
    """The state does not fit the checkpoint."""


class DamageError(Error):
    """Stored bytes are not the ones that were written."""


class StorageError(Error, OSError):
    """A call of a file system or an object store failed. `errno` says why."""


class DeviceError(Error):
    """A device or its driver failed, or is not there."""


class OutOfMemoryError(Error, MemoryError):
    """A budget, or the memory itself, ran out."""


class TornError(Error):
    """A tensor was written while a fenced snapshot was copying it, so the save was dropped."""


class RankError(Error, RuntimeError):
    """Another rank died, is late, or made a different call. `ranks` lists the ranks at fault."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class WaitTimeoutError(Error, TimeoutError):
    """A wait timed out. The work that it waited for continues."""


class OperationError(Error):
    """An operation of a program raised an exception, which is this error's `__cause__`.

    Where Python allows it, this error is also an instance of that exception's type.
    """

    _message = ""

    def __str__(self) -> str:
        return self._message or super().__str__()

    def __reduce__(self) -> Any:
        return OperationError, (str(self),)


def warn_caller(message: str) -> None:
    """Issues a warning that points at the nearest calling line outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("headrace."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def operation_error(operation: str, error: Exception, is_captured: bool) -> OperationError:
    """Wraps an operation's exception, and adds advice if it was raised during graph capture."""
    try:
        kind: type = type(error)
        failure = _also_operation_error(kind)(*error.args)
        vars(failure).update(vars(error))
    except Exception:
        failure = OperationError()
    words = f"{error}" if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    if is_captured:
        words = f"it cannot be captured: {words}"
    if is_captured and not isinstance(error, Error):
        words += (
            "; an operation of a graph cannot wait for the device, copy to or from pageable "
            "memory, or begin a capture, so pin that memory or move the call out of the program"
        )
        if "legacy stream" in words:
            words += "; and drop any loss from an earlier step, which ties backward to its stream"
    failure._message = f"in {operation!r}: {words}"
    return failure


@functools.lru_cache(maxsize=64)
def _also_operation_error(kind: type) -> type[OperationError]:
    if issubclass(kind, OperationError):
        return kind
    return type(
        f"OperationError[{kind.__name__}]", (OperationError, kind), {"__module__": "headrace"}
    )
