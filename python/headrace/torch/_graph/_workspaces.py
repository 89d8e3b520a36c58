"""Tells a CUDA graph that the cuBLAS workspaces of its streams have been freed.

Some releases of PyTorch keep a workspace for each stream. A graph points to those that its warm-up
has made, outside its own memory, and `torch.compile(mode="reduce-overhead")` frees them all.
"""

import functools
import weakref
from collections.abc import Callable, Iterable

from headrace.torch import _compat, _memory


class Workspaces:
    """Watches the streams with these handles. Make it after the warm-up."""

    def __init__(self, streams: Iterable[int]) -> None:
        self.streams, self.are_freed = set(streams), False
        _watch()
        _watched.add(self)


_watched: weakref.WeakSet[Workspaces] = weakref.WeakSet()


@functools.cache
def _watch() -> None:
    _compat.wrap_workspace_release(_release)


def _release(release: Callable[[], None]) -> None:
    before = _blocks_in_use() if _watched else set()
    release()
    streams = {stream for stream, _ in before - _blocks_in_use()} if before else set()
    for each in _watched:
        each.are_freed |= not streams.isdisjoint(each.streams)


def _blocks_in_use() -> set[tuple[int, int]]:
    """Returns the stream and the address of each."""
    return {
        (segment["stream"], block["address"])
        for segment in _memory.segments()
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
