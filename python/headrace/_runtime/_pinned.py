"""Orders the use of pinned host memory after the frameworks' current streams.

A device reads and writes pinned memory in the order of a stream, as in `copy_(non_blocking=True)`,
so a pinned tensor may not have its values yet. Pageable memory always has, and waits for nothing.
"""

from headrace._native import streams_to_follow, wait_for_current_streams, wait_until_filled

__all__ = ["streams_to_follow", "wait_for_current_streams", "wait_until_filled"]
