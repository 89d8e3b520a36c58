"""Follows optimizer steps, to place the fence before each and to refuse a save during one.

The fence is the wait that keeps a step from overwriting tensors that a save is still copying.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from headrace import _native
from headrace._base._errors import UsageError


@functools.cache
def between_steps() -> AbstractContextManager[object]:
    """Returns a lock. While one thread holds it, no other thread begins an optimizer step."""
    return threading.RLock()


os.register_at_fork(after_in_child=between_steps.cache_clear)


@dataclass(eq=False)
class OptimizerStepTracker:
    """Tracks the optimizers of one framework, whose hooks call `begin` and `end`."""

    # Returns the values that an optimizer's step writes.
    written_by: Callable[[Any], Iterable[Any]]
    # Returns an identifier for the memory of each value that is one of the framework's tensors.
    storages: Callable[[Iterable[Any]], set[int]]
    current_stream: Callable[[str], _native.Stream]
    # Whether the current stream is capturing a graph, in which case it cannot wait for a save.
    is_capturing: Callable[[], bool]

    # For each live checkpointer, a function to call with it and the optimizer after every step.
    after_each: weakref.WeakKeyDictionary[
        _native.Checkpointer, Callable[[_native.Checkpointer, Any], None]
    ] = field(default_factory=weakref.WeakKeyDictionary)
    # Checkpointers whose snapshot may still be reading, and the devices that it reads.
    _unfenced: weakref.WeakKeyDictionary[_native.Checkpointer, list[str]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    # Optimizers in a step, or left in one by an exception.
    _stepping: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

    def begin(self, optimizer: Any) -> None:
        with between_steps():
            self.fence()
            self._stepping.add(optimizer)

    def end(self, optimizer: Any) -> None:
        self._stepping.discard(optimizer)
        for saver, call in list(self.after_each.items()):
            call(saver, optimizer)

    def fence_before_next(self, saver: _native.Checkpointer, devices: list[str]) -> None:
        self._unfenced[saver] = devices

    def fence(self) -> None:
        """Orders later work after the pending snapshots. Call it before writing parameters."""
        with between_steps():
            if self._unfenced and not self.is_capturing():
                for saver, devices in list(self._unfenced.items()):
                    saver.fence(list(map(self.current_stream, devices)))
                    self._unfenced.pop(saver, None)

    def refuse_unfinished(self, tensors: Iterable[Any]) -> None:
        for optimizer in self._unfinished(tensors):
            raise UsageError(
                f"cannot save in the middle of a step of {type(optimizer).__name__}, or after an "
                "exception interrupted one, because only some parameters may have been updated; "
                "save after a whole step, or restore a checkpoint first"
            )

    def forget_unfinished(self, tensors: Iterable[Any]) -> None:
        self._stepping.difference_update(self._unfinished(tensors))

    def _unfinished(self, tensors: Iterable[Any]) -> list[Any]:
        """Returns the optimizers that write the memory of these tensors and are still in a step."""
        storages = self.storages(tensors) if self._stepping else set()
        return [
            each
            for each in self._stepping
            if not storages.isdisjoint(self.storages(self.written_by(each)))
        ]
