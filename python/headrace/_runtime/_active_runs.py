"""Tracks the running host programs, so that a save or a restore can wait for them.

Their operations may change Python objects too, which the scheduler's address ranges do not cover.
"""

import collections
import os

from headrace import _native

_runs: collections.deque[_native.Task] = collections.deque()
os.register_at_fork(after_in_child=_runs.clear)


def add(run: _native.Task) -> None:
    _runs.append(run)
    _forget_ended()


def settle(call: str) -> None:
    """Blocks until every running host program has ended. `call` names the caller, for errors."""
    _native.refuse_inside_operation(call)
    for run in _runs.copy():
        run.settle_interruptibly()
    _forget_ended()


def _forget_ended() -> None:
    for _ in range(len(_runs)):
        try:
            oldest = _runs.popleft()
        except IndexError:  # Another thread took the last one.
            return
        if not oldest.done():
            _runs.appendleft(oldest)
            return
