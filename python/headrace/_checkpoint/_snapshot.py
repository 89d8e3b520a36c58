"""Decides how a save captures a state's tensors: which are fenced, and what each device lends."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from headrace import _native
from headrace._base._errors import UsageError
from headrace._framework import _frameworks
from headrace._framework._frameworks import TrainingFramework
from headrace._framework._memory_headroom import SnapshotBuffer
from headrace._state._flatten import FlatState
from headrace._state._overlapping_views import merge_overlapping

# The address, size and stream of a `SnapshotBuffer`.
_BufferFields = tuple[int, int, _native.Stream] | None
# A device's current stream, and its buffer or a function that takes one of a given size.
_DeviceUse = tuple[_native.Stream, _BufferFields | Callable[[int], _BufferFields]]


class SnapshotOptions(NamedTuple):
    budget: int | None
    fenced: bool
    incremental: bool

    def prepare(
        self,
        flat: FlatState,
        adapters: tuple[TrainingFramework, ...],
        buffers: list[SnapshotBuffer],
        saver: _native.Checkpointer,
        ranks: int,
    ) -> tuple[_native.Views, list[bool], list[_DeviceUse]]:
        """Returns the tensors' views, which of them are fenced, and how to use each device.

        It adds the snapshot buffers that it takes to `buffers`.
        """
        tensors = flat.tensors()
        views, devices = _frameworks.describe(tensors)
        _native.wait_until_filled(views)
        owners = _owners(tensors, devices, adapters)
        room = math.inf if self.budget is None else self.budget - views.nbytes
        fenced = {key for each in adapters for key in each.fence(flat, views, saver, room)}
        uses: list[_DeviceUse] = []
        for device, adapter in owners.items():
            stream = adapter.streams.current_stream(device)
            take = functools.partial(_take_buffer, adapter, device, buffers)
            if self.incremental:  # Only the save knows how much it will copy.
                uses.append((stream, take))
                continue
            # A rank's part of the state has to fit in the budget, or the buffer would go unused.
            fits = self.budget is None or views.nbytes <= self.budget * ranks
            uses.append((stream, take(views.snapshot_bytes(stream.device)) if fits else None))
        is_fenced = [id(tensor) in fenced or id(tensor) in flat.constant for tensor in tensors]
        for index in merge_overlapping(flat, views):
            is_fenced[index] = False
        return views, is_fenced, uses


def _take_buffer(
    adapter: TrainingFramework, device: str, buffers: list[SnapshotBuffer], wanted: int
) -> _BufferFields:
    """Takes device memory for a snapshot, if some is spare, and adds it to `buffers`."""
    buffer = adapter.snapshot_buffer(device, wanted)
    if buffer is None:
        return None
    buffers.append(buffer)
    return buffer[:3]


def _owners(
    tensors: list[Any], devices: list[str], adapters: tuple[TrainingFramework, ...]
) -> dict[str, TrainingFramework]:
    """Returns, for each device, the framework whose current stream the save follows."""
    if not devices:
        return {}
    if len(adapters) == 1:
        return dict.fromkeys(devices, adapters[0])
    owners: dict[str, TrainingFramework] = {}
    for adapter in adapters:
        own = [tensor for tensor in tensors if isinstance(tensor, adapter.tensor_type)]
        for device in _frameworks.describe(own)[1]:
            if owners.setdefault(device, adapter) is not adapter:
                raise UsageError(
                    f"the state has tensors of both PyTorch and Paddle on {device}, and a save "
                    "can follow only one stream there; give each a checkpointer of its own"
                )
    return owners
