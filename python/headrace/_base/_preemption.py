"""Handles a scheduler's signal in Python. `src/checkpoint/signals/signals.h` has the rules.

The native handler records a signal, and passes it on to the program's Python handler. This module
keeps the Python handler from interrupting a step with an exception, or replacing the native one.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from headrace import _native
from headrace._base._checks import whole_number
from headrace._base._errors import UsageError

Signals = Iterable[int | str] | int | str

# `signal.signal` calls into this module, however its caller has imported it.
_builtin_signal: Any = sys.modules["_signal"]
_set_handler = _builtin_signal.signal

_armed: weakref.WeakSet["SignalListener"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_armed.clear)


def signal_numbers(signals: Signals | None) -> list[int]:
    """Converts one signal or several, each a number or a name, to sorted numbers."""
    if signals is None:
        return []
    several = isinstance(signals, Iterable) and not isinstance(signals, str | bytes)
    given: list[Any] = list(signals) if several else [signals]  # type: ignore[arg-type]
    if not given:
        raise UsageError('signals is empty; list at least one, such as "SIGTERM", or pass None')
    return sorted(set(map(_signal_number, given)))


def _signal_number(value: Any) -> int:
    if not isinstance(value, str):
        return whole_number("a signal", value, least=1, most=signal.NSIG - 1)
    if value not in signal.Signals.__members__:
        raise UsageError(f'{value!r} is not a signal; use a name such as "SIGTERM" or "SIGUSR1"')
    return signal.Signals[value].value


def armed_signals() -> set[int]:
    """Returns the signals that an open checkpointer listens for."""
    return {number for listener in _armed for number in listener.signals}


class SignalListener:
    """Postpones an exception from a Python handler of its signals until the checkpointer closes."""

    def __init__(self, signals: list[int]) -> None:
        self.signals = signals or [signal.SIGTERM.value]
        self.postponed: BaseException | None = None
        self._may_arm = True

    def arm(self) -> None:
        """Starts to postpone exceptions. Call it after the native checkpointer begins to listen."""
        if self._may_arm:
            self._may_arm = False
            _armed.add(self)
            _builtin_signal.signal = _set_handler_and_keep_ours
            _update_handlers(self.signals)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Wraps the native `close`, which may deliver a signal and so end the process."""
        self._may_arm = False
        if self in _armed and _native.has_unreported_signal():
            _write_pending_output()
        try:
            yield
        finally:
            if self in _armed:
                _armed.remove(self)
                _update_handlers(self.signals)
            postponed, self.postponed = self.postponed, None
        if postponed:
            if isinstance(postponed, SystemExit):
                _write_pending_output()
            raise postponed


def _write_pending_output() -> None:
    """Prints the current exception and flushes buffers, which a fatal signal would lose."""
    if isinstance(error := sys.exception(), Exception):
        traceback.print_exception(error)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):  # its reader may have had the signal too
            stream.flush()


class _PostponingHandler:
    """Runs the program's own handler, and saves any exception, even `SystemExit`, for `close`."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            listeners = [each for each in _armed if number in each.signals]
            if not listeners:
                raise
            for listener in listeners:
                listener.postponed = listener.postponed or error


def _update_handlers(signals: Iterable[int]) -> None:
    """Wraps the Python handlers of armed signals, and unwraps those of the others."""
    if threading.current_thread() is not threading.main_thread():
        return  # only that thread may set a handler
    for number in signals:
        handler = signal.getsignal(number)
        if isinstance(handler, _PostponingHandler):
            if number not in armed_signals():
                _set_handler(number, handler.handler)
        elif callable(handler) and number in armed_signals():
            _set_handler(number, _PostponingHandler(handler))
    _native.reinstall_signal_handlers()


@functools.wraps(_set_handler)
def _set_handler_and_keep_ours(number: int, handler: Any, /) -> Any:
    """Replaces `signal.signal`, and reinstalls our handler at once so that no signal is missed."""
    before = _set_handler(number, handler)
    if number in armed_signals():
        _update_handlers([number])
    return before.handler if isinstance(before, _PostponingHandler) else before
