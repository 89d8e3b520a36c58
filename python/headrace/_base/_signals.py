"""Protects saves from Python's signal handlers, which may run between any two bytecodes."""

import contextlib
import functools
import inspect
import signal
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_SIGNALS = tuple(signal.valid_signals())


@contextlib.contextmanager
def child_exits_deferred() -> Iterator[None]:
    """Defers the SIGCHLD handler until the block ends.

    A data loader's handler raises when a worker dies. Under preemption, workers may die during the
    last save, which has to complete.
    """
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    deliveries: list[FrameType | None] = []
    signal.signal(signal.SIGCHLD, lambda _, frame: deliveries.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        if deliveries:
            handler(signal.SIGCHLD, deliveries[-1])


def in_handler() -> bool:
    """Whether the caller is running inside a Python signal handler."""
    handlers = {_code_of(each) for each in map(signal.getsignal, _SIGNALS) if callable(each)}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (frame.f_code in handlers and _was_given_its_caller(frame)):
        frame = frame.f_back
    return frame is not None


def _was_given_its_caller(frame: FrameType) -> bool:
    """Tells a signal's delivery from an ordinary call: it passes the frame that it interrupted."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *(values.get(rest, ()) if rest else ())]
    return any(each is frame.f_back for each in given)


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
