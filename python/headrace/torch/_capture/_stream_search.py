"""Chooses the streams of a CUDA graph, by capturing several and measuring their time and memory."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from headrace.torch._capture._cuda_graph import LEAST_BYTES_PER_STREAM, Streams

_GREATEST_PEAK_RATIO = 1.5
# Several streams have to take less than the first share of the time of one. To keep to that ratio,
# fewer streams may take up to the second share of the time of more.
_GAIN, _LOSS = 0.99, 1.03


class Measurement(NamedTuple):
    streams: Streams
    seconds: float
    pool_bytes: int
    shrinkable: frozenset[int]


def best_streams(measure: Callable[[Streams], Measurement], most: int, given_bytes: int) -> Streams:
    """`given_bytes` is the size of the tensors that the graph uses outside its pool."""
    if most == 1:
        return Streams(1)
    one = measure(Streams(1))
    limit = _GREATEST_PEAK_RATIO * (one.pool_bytes + given_bytes) - given_bytes
    best, slowest = one.streams, _GAIN * one.seconds
    while most > 1:
        try:
            tried = _smallest(measure, most, limit)
        except torch.OutOfMemoryError:
            break
        if tried.seconds >= slowest:
            break
        if tried.pool_bytes <= limit:
            return tried.streams
        # A small model may exceed the limit by what each stream needs at the least.
        if tried.pool_bytes <= one.pool_bytes + tried.streams.most * LEAST_BYTES_PER_STREAM:
            best, slowest = tried.streams, min(slowest, _LOSS * tried.seconds)
        most = tried.streams.most // 2
    return best


def _smallest(measure: Callable[[Streams], Measurement], most: int, limit: float) -> Measurement:
    """Shrinks the segments of a pool that is too large, except on streams that outgrow them."""
    tried = measure(Streams(most))
    shrunk = tried.shrinkable
    while tried.pool_bytes > limit and shrunk != tried.streams.shrunk:
        tried = measure(Streams(most, shrunk))
        shrunk &= tried.shrinkable
    return tried
