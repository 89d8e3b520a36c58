"""Orders the use of pinned host memory after the frameworks' current streams.

A device reads and writes pinned memory in the order of a stream, as in `copy_(non_blocking=True)`,
so a pinned tensor may not have its values yet. Pageable memory always has, and waits for nothing.
"""

import math

from headrace import _native
from headrace._framework import _frameworks


def streams_to_follow(*views: _native.Views | None) -> list[_native.Stream]:
    """Returns the current stream of each device in use, if any of these tensors is pinned."""
    streams = _frameworks.streams_in_use()
    if streams and any(each and each.has_pinned(streams[0].device) for each in views):
        return _running(streams)
    return []


def wait_until_filled(views: _native.Views) -> None:
    """Blocks until the host may read these tensors."""
    _synchronize(streams_to_follow(views))


def wait_for_current_streams() -> None:
    """Blocks until the host may write any pinned memory. Use it when the tensors are unknown."""
    _synchronize(_running(_frameworks.streams_in_use()))


def _running(streams: list[_native.Stream]) -> list[_native.Stream]:
    """Drops the streams that are capturing a graph, whose work does not run now."""
    return [stream for stream in streams if not stream.is_capturing()]


def _synchronize(streams: list[_native.Stream]) -> None:
    for mark in [stream.mark() for stream in streams]:
        mark.wait(math.inf)
