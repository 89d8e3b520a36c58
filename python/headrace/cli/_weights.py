"""Writes stored tensors to a safetensors file, a bounded chunk at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace import _native

Item = TypeVar("Item")

CHUNK_BYTES = 16 << 20
CASTS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# The width of each floating-point type, in bytes.
FLOATS = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2} | dict.fromkeys(
    ("F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 1
)
_INFINITIES = {"F32": 0x7F80_0000, "F16": 0x7C00, "BF16": 0x7F80}
_HOST = _native.Device("cpu")


class Weight(NamedTuple):
    key: str
    id: int
    shape: tuple[int, ...]
    stored_dtype: str
    stored_width: int  # of an element, in bytes
    dtype: str

    @property
    def width(self) -> int:
        return FLOATS.get(self.dtype, self.stored_width)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.width


class _ExportChunk(NamedTuple):
    """A part of a tensor that is contiguous in row-major order."""

    weight: Weight
    origin: tuple[int, ...]
    shape: tuple[int, ...]
    stored_bytes: int


def in_groups(
    items: Iterable[Item], size: Callable[[Item], int], most: int
) -> Iterator[list[Item]]:
    """Yields consecutive groups of at most `most` bytes. A larger item forms its own group."""
    group: list[Item] = []
    total = 0
    for item in items:
        needed = size(item)
        if group and total + needed > most:
            yield group
            group, total = [], 0
        group.append(item)
        total += needed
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
            for run, stored in _read(checkpoint, group):
                data, keys = _cast(stored, run)
                overflowed += keys
                advance(file.write(data.data))
    return list(dict.fromkeys(overflowed))


def _header(weights: list[Weight]) -> bytes:
    views = host_views((0, each.dtype, each.shape) for each in weights)
    return _native.export_header([each.key for each in weights], views)


def _chunks(weight: Weight) -> Iterator[_ExportChunk]:
    shape = weight.shape
    count, most = math.prod(shape), CHUNK_BYTES // max(weight.width, weight.stored_width, 1)
    if count <= most:
        if count:
            yield _ExportChunk(weight, (0,) * len(shape), shape, count * weight.stored_width)
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    inner = shape[axis + 1 :]
    rows = most // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            extent = min(rows, shape[axis] - start)
            yield _ExportChunk(
                weight,
                (*outer, start, *[0] * len(inner)),
                (*[1] * axis, extent, *inner),
                extent * math.prod(inner) * weight.stored_width,
            )


def _read(
    checkpoint: _native.Checkpoint, chunks: list[_ExportChunk]
) -> list[tuple[list[_ExportChunk], NDArray[np.uint8]]]:
    """Returns each run of chunks that are cast alike, with their stored bytes end to end."""
    runs, targets = [], []
    for _, alike in itertools.groupby(chunks, lambda c: (c.weight.stored_dtype, c.weight.dtype)):
        run = list(alike)
        buffer = np.empty(sum(each.stored_bytes for each in run), np.uint8)
        runs.append((run, buffer))
        address = buffer.ctypes.data
        for each in run:
            targets.append((address, each.weight.stored_dtype, each.shape))
            address += each.stored_bytes
    boxes = [(each.weight.id, each.weight.shape, each.origin) for each in chunks]
    checkpoint.read(boxes, host_views(targets))
    return runs


def host_views(tensors: Iterable[tuple[int, str, tuple[int, ...]]]) -> _native.Views:
    """Describes row-major host tensors, given their addresses, dtypes and shapes."""
    rows = ((address, dtype, shape, _strides(shape), _HOST) for address, dtype, shape in tensors)
    views = _native.Views()
    views.extend(rows, False, ())
    return views


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def floats_in(stored: NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    """Returns the values of contiguous bytes of a floating-point type, as floats or doubles."""
    stored = stored.reshape(-1)
    if dtype in {"F64", "F32"}:
        return stored.view(f"f{FLOATS[dtype]}")
    if dtype == "F8_E8M0":  # This type is an exponent alone.
        powers = np.ldexp(np.float32(1), np.minimum(stored, 254).astype(np.int32) - 127)
        return np.where(stored == 255, np.float32(np.nan), powers)
    return _converted(stored, dtype, "F32").view(np.float32)


def _converted(stored: NDArray[np.uint8], dtype: str, wanted: str) -> NDArray[np.uint8]:
    if dtype == "F8_E8M0":
        stored, dtype = floats_in(stored, dtype).view(np.uint8), "F32"
    result = np.empty(stored.size // FLOATS[dtype] * FLOATS[wanted], np.uint8)
    _native.cast(result, wanted, stored, dtype)
    return result


def _cast(
    stored: NDArray[np.uint8], run: list[_ExportChunk]
) -> tuple[NDArray[np.uint8], list[str]]:
    """Returns the bytes to write, and the keys of the chunks in which a value became infinite."""
    first = run[0].weight
    if first.dtype == first.stored_dtype:
        return stored, []
    result = _converted(stored, first.stored_dtype, first.dtype)
    bits = result.view(f"u{first.width}")
    magnitude = (1 << (8 * first.width - 1)) - 1
    infinite = np.flatnonzero(bits & magnitude == _INFINITIES[first.dtype])
    before = floats_in(stored.reshape(-1, first.stored_width)[infinite], first.stored_dtype)
    ends = np.cumsum([each.stored_bytes // first.stored_width for each in run])
    indices = np.searchsorted(ends, infinite[np.isfinite(before)], "right")
    return result, [run[index].weight.key for index in sorted(set(indices.tolist()))]
