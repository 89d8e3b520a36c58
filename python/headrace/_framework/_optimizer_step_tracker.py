"""Follows optimizer steps: the fence goes before each, and no save starts in the middle of one."""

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
    """While one thread holds this, no other begins a step."""
    return threading.RLock()


os.register_at_fork(after_in_child=between_steps.cache_clear)


@dataclass(eq=False)
class OptimizerStepTracker:
    """Those of one framework's optimizers."""

    written_by: Callable[[Any], Iterable[Any]]
    # Something that tells apart the memory of those values that are the framework's tensors.
    storages: Callable[[Iterable[Any]], set[int]]
    current_stream: Callable[[str], _native.Stream]
    # Then the stream runs nothing now, and cannot wait for outside work.
    is_capturing: Callable[[], bool]

    # What to call with a checkpointer, while it lives, and each optimizer that finishes a step.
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
        """Call before parameters or optimizer state are written."""
        with between_steps():
            if self._unfenced and not self.is_capturing():
                for saver, devices in list(self._unfenced.items()):
                    saver.fence(list(map(self.current_stream, devices)))
                    self._unfenced.pop(saver, None)

    def refuse_unfinished(self, tensors: Iterable[Any]) -> None:
        for optimizer in self._unfinished(tensors):
            raise UsageError(
                f"cannot save in the middle of a step of {type(optimizer).__name__}, or after an "
                "exception has cut one short: only some parameters may have been updated"
            )

    def forget_unfinished(self, tensors: Iterable[Any]) -> None:
        self._stepping.difference_update(self._unfinished(tensors))

    def _unfinished(self, tensors: Iterable[Any]) -> list[Any]:
        """The optimizers that may have updated only some of these tensors, or what they view."""
        storages = self.storages(tensors) if self._stepping else set()
        return [
            each
            for each in self._stepping
            if not storages.isdisjoint(self.storages(self.written_by(each)))
        ]
