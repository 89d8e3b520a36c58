"""Launches the copies of an offload, in the order of the current stream."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from headrace import _native
from headrace.torch import _compat, _memory


def moves_host_tensors() -> bool:
    """Whether the host stands in for a device, so that tests can run the copies on its streams."""
    return bool(os.environ.get("HEADRACE_REORDER"))


def native_device(device: torch.device) -> _native.Device:
    return _native.Device(_memory.device_name(device))


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def first_bytes(buffer: _native.HostBuffer, count: int) -> Tensor:
    """Returns a tensor whose storage is the start of `buffer`, and keeps it alive."""
    return torch.frombuffer(buffer, dtype=torch.uint8, count=count)


def is_capturing(device: torch.device) -> bool:
    """Whether the work is being recorded for a replay, which would lack the copies."""
    if any(type(mode).__module__.startswith("headrace.") for mode in _compat.dispatch_modes()):
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Copy:
    """One batched copy between a device and the host, which follows the current stream."""

    def __init__(
        self, on_device: Sequence[Tensor], on_host: Sequence[Tensor], to_host: bool
    ) -> None:
        self._task = _native.copy_in_stream_order(on_device, on_host, to_host)
        self._device = None if on_device[0].is_cpu else _memory.device_name(on_device[0].device)

    def join(self) -> None:
        """Orders the current stream after the copy, so the allocator may reuse the device's end."""
        if self._device is None:
            self.wait()
        else:
            self._task.wait_on(_memory.current_stream(self._device))

    def wait(self) -> None:
        self._task.wait(float("inf"))

    def has_succeeded(self) -> bool:
        """Returns False while the copy runs, and raises its failure."""
        return self._task.done() and self._task.wait(0)
