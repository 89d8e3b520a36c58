"""Pins staging memory ahead of the first save, for a job that trains on a device."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from headrace import _native
from headrace._base._errors import DeviceError, UsageError
from headrace._framework import _frameworks
from headrace._framework._frameworks import TrainingFramework
from headrace._runtime import _devices


def reserve_for(state: Mapping[Any, Any], saver: _native.Checkpointer, ranks: int) -> None:
    """Reserves staging memory for `state`, and again after each optimizer's first step.

    It does nothing for a state with no optimizer, which will probably never be saved.
    """
    values = _native.leaves_in(dict(state))
    for adapter in _frameworks.training():
        if optimizers := [value for value in values if isinstance(value, adapter.optimizer_type)]:
            estimate = _StateSizeEstimate(adapter, optimizers, ranks)
            estimate.reserve(saver, values)
            adapter.steps.after_each[saver] = estimate.after_step


class _StateSizeEstimate:
    """Estimates the size of a state, without keeping any of it alive."""

    def __init__(self, adapter: TrainingFramework, optimizers: list[Any], ranks: int) -> None:
        self._adapter = adapter
        self._optimizers = list(map(weakref.ref, optimizers))
        self._ranks = ranks
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._tensors: dict[int, tuple[str, int]] = {}

    def reserve(self, saver: _native.Checkpointer, values: Iterable[Any]) -> None:
        # If a device cannot be used, the save will say so.
        with contextlib.suppress(DeviceError, UsageError):
            for value in values:
                self._tensors.update(self._adapter.tensor_sizes(value))
            sizes = self._tensors.values()
            if device := next((device for device, _ in sizes if device != "cpu"), None):
                # Sharded or replicated, each rank writes an equal part.
                share = sum(size for _, size in sizes) // self._ranks
                saver.reserve_staging(share, _devices.native(device))

    def after_step(self, saver: _native.Checkpointer, optimizer: Any) -> None:
        """Updates the estimate after an optimizer's first step, which creates its state.

        The optimizer that stepped may be wrapped by one in the state, so all are measured again.
        """
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            self.reserve(saver, [each() for each in self._optimizers])
