"""Takes a snapshot's device memory from PyTorch's allocator, which can take it back."""

import functools
from dataclasses import dataclass

import torch

from headrace import _native
from headrace._framework import _memory_headroom
from headrace._runtime import _devices
from headrace.torch import _memory


@dataclass
class _Cache:
    """Our record of the allocator's cache on one device, and the streams that use it."""

    # The allocator keeps a cache for each stream. Nothing else allocates on this one, so no tensor
    # of the job can settle in a snapshot's block and keep it from being freed.
    allocating: _native.Stream
    offload: _native.Stream
    largest: int = 0  # This is the size of the largest cached snapshot block.
    held: int = 0  # This is the total size of the cached snapshot blocks.
    frees: int = 0  # This counts the allocator's frees to the driver, as of the last refresh.

    def refresh(self, device: str) -> int:
        """Returns the allocator's reserved bytes, and forgets our blocks if it has freed any."""
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        if stats["num_device_free"] != self.frees:
            self.largest, self.held, self.frees = 0, 0, stats["num_device_free"]
        return int(stats["reserved_bytes"]["all"]["current"])


@functools.cache
def _cache_of(name: str) -> _Cache:
    device = _devices.native(name)
    return _Cache(_native.Stream(device, 0), _native.Stream(device, 0, "checkpoint offload"))


def take(name: str, wanted: int) -> _memory_headroom.SnapshotBuffer | None:
    """Allocates up to `wanted` bytes of spare memory on a device, or returns None.

    This needs PyTorch's native allocator. Only that one waits for recorded streams, and so reclaims
    the buffer, before it reports that it is out of memory.
    """
    if torch.cuda.get_allocator_backend() != "native" or torch.cuda.is_current_stream_capturing():
        return None
    cache, device = _cache_of(name), _memory.torch_name(name)
    allocating = _memory.stream_at(name, cache.allocating.handle)
    offload = _memory.stream_at(name, cache.offload.handle)

    reserved = cache.refresh(device)
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device)) - reserved
    # Another checkpointer may still be offloading from the blocks.
    cached, held = (cache.largest, cache.held) if offload.query() else (0, 0)
    size, empties_cache = _memory_headroom.plan_request(wanted, cached, held, free, total, allowed)
    if empties_cache:
        torch.cuda.empty_cache()
    if size == 0:
        return None

    try:
        # Without `device`, leaving `stream` could create a context on an unused device.
        with torch.cuda.device(device), torch.cuda.stream(allocating):
            memory = torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:  # Another process has taken the memory meanwhile.
        return None
    # With deterministic algorithms, `empty` fills the memory.
    torch.cuda.current_stream(device).wait_stream(allocating)
    memory.record_stream(offload)
    grown = cache.refresh(device) - reserved
    cache.largest = max(cache.largest, size)
    cache.held = max(cache.held + grown, size) if cache.held else size
    return _memory_headroom.SnapshotBuffer(memory.data_ptr(), size, cache.offload, memory)
