"""Finishes work in flight when the process ends."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

from headrace import _native

_before_draining: list[Callable[[], None]] = []


def before_draining(function: Callable[[], None]) -> None:
    """Registers a function to run at exit, before the wait for the tasks in flight."""
    _before_draining.append(function)


@atexit.register
def _drain() -> None:
    """Waits for the tasks in flight, while the interpreter and the drivers still work.

    If a task failed and nobody saw its error, the C++ library later makes the process fail, after
    every other exit handler.
    """
    for function in _before_draining:
        function()
    _native.drain_at_exit()


class _LastAtExit:
    """Ends all requests to object stores, after the exit handlers of the program, which may save.

    The interpreter frees the arguments of its exit handlers once all of them have run.
    """

    def __del__(self) -> None:
        if "headrace._base._object_client" in sys.modules:
            _drain()
            _native.close_object_stores()


atexit.register(id, _LastAtExit())


def _check_at_child_exit(_module: object = None) -> None:
    """Adds the exit check to a `multiprocessing` child, whose `os._exit` skips `atexit`."""
    multiprocessing.util.Finalize(None, _finish_or_fail, exitpriority=-sys.maxsize)


def _finish_or_fail() -> None:
    for function in _before_draining:
        function()
    # A child that is ending with an exception has yet to print it, and fails in any case.
    error = sys.exception()
    is_failing = error is not None and getattr(error, "code", 1) not in (0, None)
    if not _native.finish_saves() and not is_failing:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


multiprocessing.util.register_after_fork(_native, _check_at_child_exit)
if multiprocessing.parent_process():
    _check_at_child_exit()
