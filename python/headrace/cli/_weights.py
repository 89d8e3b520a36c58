"""Writes stored tensors to a safetensors file, a bounded chunk at a time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from headrace import _native

Item = TypeVar("Item")

CHUNK_BYTES = 16 << 20
CASTS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
FLOATS: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
_HOST = _native.Device("cpu")


@dataclass(frozen=True)
class Weight:
    key: str
    id: int
    shape: tuple[int, ...]
    stored_dtype: str
    stored_width: int  # of an element, in bytes
    dtype: str

    @property
    def width(self) -> int:
        return FLOATS[self.dtype].itemsize if self.dtype in FLOATS else self.stored_width

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.width


@dataclass(frozen=True)
class _ExportChunk:
    """A part of a tensor that is contiguous in row-major order."""

    weight: Weight
    origin: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.weight.stored_width


def in_groups(
    items: Iterable[Item], size: Callable[[Item], int], most: int
) -> Iterator[list[Item]]:
    """Yields consecutive groups of at most `most` bytes. A larger item forms its own group."""
    group: list[Item] = []
    total = 0
    for item in items:
        if group and total + size(item) > most:
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group


def write(
    checkpoint: _native.Checkpoint,
    weights: list[Weight],
    path: Path,
    advance: Callable[[int], object],
) -> list[str]:
    """Writes one file. Returns the keys of the weights in which a cast overflowed to infinity."""
    weights = sorted(weights, key=lambda each: -each.width)  # so that each is aligned
    chunks = itertools.chain.from_iterable(map(_chunks, weights))
    overflowed = []
    with path.open("xb") as file:
        file.write(_header(weights))
        for group in in_groups(chunks, lambda each: each.stored_bytes, CHUNK_BYTES):
            for chunk, stored in zip(group, _read(checkpoint, group), strict=True):
                data, has_overflowed = _cast(stored, chunk.weight)
                if has_overflowed:
                    overflowed.append(chunk.weight.key)
                advance(file.write(data.data))
    return list(dict.fromkeys(overflowed))


def _header(weights: list[Weight]) -> bytes:
    views = host_views((0, each.dtype, each.shape) for each in weights)
    return _native.export_header([each.key for each in weights], views)


def _chunks(weight: Weight) -> Iterator[_ExportChunk]:
    shape = weight.shape
    if weight.bytes == 0:
        return
    if not shape:
        yield _ExportChunk(weight, (), ())
        return
    most = CHUNK_BYTES // max(weight.width, weight.stored_width)
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    inner = shape[axis + 1 :]
    rows = most // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            extent = min(rows, shape[axis] - start)
            yield _ExportChunk(
                weight, (*outer, start, *[0] * len(inner)), (*[1] * axis, extent, *inner)
            )


def _read(checkpoint: _native.Checkpoint, chunks: list[_ExportChunk]) -> list[NDArray[np.uint8]]:
    buffers = [np.empty(each.stored_bytes, np.uint8) for each in chunks]
    views = host_views(
        (buffer.ctypes.data, chunk.weight.stored_dtype, chunk.shape)
        for buffer, chunk in zip(buffers, chunks, strict=True)
    )
    checkpoint.read([(each.weight.id, each.weight.shape, each.origin) for each in chunks], views)
    return buffers


def host_views(tensors: Iterable[tuple[int, str, tuple[int, ...]]]) -> _native.Views:
    """Describes row-major host tensors, given their addresses, dtypes and shapes."""
    rows = (
        (address, dtype, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), _HOST)
        for address, dtype, shape in tensors
    )
    views = _native.Views()
    views.extend(rows, False, ())
    return views


def _cast(stored: NDArray[np.uint8], weight: Weight) -> tuple[NDArray[np.uint8], bool]:
    if weight.dtype == weight.stored_dtype:
        return stored, False
    values = stored.view(FLOATS[weight.stored_dtype])
    if values.itemsize == 1:
        values = values.astype(np.float32)  # exact; not every pair of narrow types has a cast
    with np.errstate(all="ignore"):
        result = values.astype(FLOATS[weight.dtype])
        has_overflowed = bool(np.isfinite(values[np.isinf(result)]).any())
    return result.view(np.uint8), has_overflowed
