"""Decides how much device memory a snapshot takes from a framework's caching allocator."""

from typing import Any, NamedTuple

from headrace import _native

# The allocator gives up its cache only to the framework. So this share of the device stays free for
# libraries that allocate for themselves, such as NCCL and cuBLAS.
_FREE_SHARE = 0.1
# Emptying the cache costs the job time, so it is not done for a smaller gain than this.
_WORTHWHILE_GROWTH = 1.125
_GRANULE = 2 << 20


class SnapshotBuffer(NamedTuple):
    """Device memory for a snapshot: see `DeviceUse::buffer` in checkpointer.h.

    Dropping `owner` frees the memory.
    """

    address: int
    size: int
    stream: _native.Stream
    owner: Any


class Request(NamedTuple):
    size: int
    empties_cache: bool  # Whether to free the cached blocks of earlier snapshots first.


def plan_request(
    wanted: int, cached: int, held: int, free: int, total: int, allowed: int
) -> Request:
    """Sizes a snapshot of `wanted` bytes.

    Of earlier snapshots, the allocator's cache still has `held` bytes, whose largest block has
    `cached`. `free` and `total` are the driver's figures, and `allowed` is how much more the
    allocator may reserve.
    """
    wanted += -wanted % _GRANULE
    margin = int(total * _FREE_SHARE)
    room = min(free - margin, allowed)
    largest = max(0, min(wanted, held + room)) // _GRANULE * _GRANULE
    if cached == 0:
        return Request(largest, False)
    if free < margin // 2:  # the job has grown since the block was taken
        return Request(largest, True)
    if cached < wanted <= room:
        return Request(wanted, False)
    if largest > cached * _WORTHWHILE_GROWTH:
        return Request(largest, True)
    return Request(min(cached, wanted), False)
