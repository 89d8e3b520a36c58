"""Runs of host programs. Their operations change Python's objects too, which no range declares."""

import collections
import os

from headrace import _native

_runs: collections.deque[_native.Task] = collections.deque()
os.register_at_fork(after_in_child=_runs.clear)


def add(run: _native.Task) -> None:
    _runs.append(run)
    _forget_ended()


def settle(call: str) -> None:
    """Blocks until they have ended, before a call that reads or writes a whole state."""
    _native.refuse_inside_operation(call)
    for run in _runs.copy():
        run.settle_interruptibly()
    _forget_ended()


def _forget_ended() -> None:
    for _ in range(len(_runs)):
        try:
            oldest = _runs.popleft()
        except IndexError:  # another thread has
            return
        if not oldest.done():
            _runs.appendleft(oldest)
            return
