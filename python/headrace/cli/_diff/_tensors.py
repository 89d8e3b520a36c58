"""Measures how much pairs of stored tensors differ, a bounded box at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import _native
from headrace.cli._terminal import progress
from headrace.cli._weights import FLOATS, floats_in, host_views, in_groups

# The most elements to read from each side at once. Their arithmetic is in 8 or 16 bytes each.
_BOX_ELEMENTS = 1 << 20
_NUMBERS: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.uint8),
    **{f"{kind}{8 * n}": np.dtype(f"{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
    "C64": np.dtype(np.complex64),
    "C128": np.dtype(np.complex128),
}

Dims = tuple[int, ...]
Bytes = NDArray[np.uint8]  # It has a row for each element.


@dataclass(frozen=True)
class Operand:
    """A stored tensor, a strided view within one, or the bytes of a flat value from a tree."""

    dtype: str
    shape: Dims
    width: int  # of an element, in bytes
    id: int = -1
    whole: Dims = ()  # The shape of the stored tensor.
    view: tuple[int, Dims] | None = None  # The offset and strides, in elements.
    data: bytes | None = None

    def stored_box(self, origin: Dims, shape: Dims) -> tuple[Dims, Dims, int]:
        """Returns the origin and shape of what has to be read for one box of the operand.

        For a view, that is a contiguous part of the stored tensor, and the third item says how many
        of its elements come before the box.
        """
        if self.view is None:
            return origin, shape, 0
        offset, strides = self.view
        first = offset + sum(at * stride for at, stride in zip(origin, strides, strict=True))
        last = first + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        starts: list[int] = []
        extents: list[int] = []
        for axis in range(len(self.whole)):
            inner = self.whole[axis + 1 :]
            (low, first), (high, last) = (divmod(each, math.prod(inner)) for each in (first, last))
            starts.append(low)
            extents.append(high - low + 1)
            if low != high:
                return (*starts, *[0] * len(inner)), (*extents, *inner), first
        return tuple(starts), tuple(extents), 0


Pair = tuple[Operand, Operand]  # The two have one shape.


@dataclass(frozen=True)
class _Box:
    pair: Pair
    origin: Dims
    shape: Dims

    def most_read(self) -> int:
        return max(math.prod(each.stored_box(self.origin, self.shape)[1]) for each in self.pair)


@dataclass
class _Totals:
    differing: int = 0
    not_finite: int = 0
    largest: float = 0.0
    # The Euclidean norms of the difference and of the first tensor, over their finite elements.
    norms: list[float] = field(default_factory=lambda: [0.0, 0.0])

    def add(self, pair: Pair, rows: tuple[Bytes, Bytes], is_only_box: bool) -> None:
        same_dtype = pair[0].dtype == pair[1].dtype
        if same_dtype:
            unit = f"u{min(pair[0].width, 8)}"
            differs = rows[0].view(unit) != rows[1].view(unit)
            if not differs.any():
                if not is_only_box:  # Another box may differ, relative to the whole tensor.
                    self._add_to_norm(1, _numbers(rows[0], pair[0].dtype))
                return
            differs = np.logical_or(differs[:, 0], differs[:, -1])
        a, b = _numbers(rows[0], pair[0].dtype), _numbers(rows[1], pair[1].dtype)
        if not same_dtype:
            differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        self.differing += int(np.count_nonzero(differs))
        distance = np.abs(b - a)
        if same_dtype and pair[0].dtype in {"I64", "U64"}:  # These may not fit in a double.
            x, y = (each.view(_NUMBERS[pair[0].dtype]).ravel() for each in rows)
            distance = (np.maximum(x, y) - np.minimum(x, y)).view(np.uint64).astype(np.float64)
        if not (finite := np.isfinite(distance)).all():
            self.not_finite += int(np.count_nonzero(differs & ~finite))
            distance = distance[finite]
        self.largest = max(self.largest, float(distance.max(initial=0)))
        self._add_to_norm(0, distance)
        self._add_to_norm(1, a)

    def _add_to_norm(self, index: int, values: NDArray[Any]) -> None:
        norm = _norm(values)
        # With NaN or infinity, or squares beyond a double's range, a slower way is needed.
        if not 0 < norm < math.inf and values.any():
            values = values[np.isfinite(values)]
            scale = float(np.abs(values).max(initial=0))
            norm = scale and scale * _norm(values / scale)
        self.norms[index] = math.hypot(self.norms[index], norm)

    def figures(self, pair: Pair) -> dict[str, Any]:
        has_values = pair[0].dtype != "F4X2"
        return {
            "elements": math.prod(pair[0].shape),
            "differing": self.differing,
            "largest": self.largest if has_values else None,
            "relative": self.norms[0] / self.norms[1] if has_values and self.norms[1] else None,
            "not_finite": self.not_finite,
        }


def measure(
    a: _native.Checkpoint, b: _native.Checkpoint, pairs: list[Pair]
) -> list[dict[str, Any]]:
    """Returns the figures of each pair. Tied tensors are read once."""
    totals = {pair: _Totals() for pair in pairs}
    whole = (_Box(pair, (0,) * len(pair[0].shape), pair[0].shape) for pair in totals)
    boxes = (box for each in whole if 0 not in each.shape for box in _split(each))
    size = sum(math.prod(first.shape) * first.width for first, _ in totals)
    with progress("diff", size) as advance, np.errstate(all="ignore"):
        for group in in_groups(boxes, _Box.most_read, _BOX_ELEMENTS):
            for box, old, new in zip(group, _read(a, group, 0), _read(b, group, 1), strict=True):
                totals[box.pair].add(box.pair, (old, new), box.shape == box.pair[0].shape)
                advance(old.size)
    return [totals[pair].figures(pair) for pair in pairs]


def _split(box: _Box) -> Iterator[_Box]:
    """Halves a box until it is small enough, first along the axis that is outermost in storage."""
    if max(box.most_read(), math.prod(box.shape)) <= _BOX_ELEMENTS:
        yield box
        return
    axes = [axis for axis, extent in enumerate(box.shape) if extent > 1]
    spans = [
        (math.prod(x.stored_box(box.origin, box.shape)[1]), x.view) for x in box.pair if x.view
    ]
    if spans and (strides := max(spans)[1][1]):
        axes.sort(key=lambda axis: -strides[axis] * (box.shape[axis] - 1))
    axis = axes[0]
    half = box.shape[axis] // 2
    for start, extent in ((0, half), (half, box.shape[axis] - half)):
        origin, shape = list(box.origin), list(box.shape)
        origin[axis], shape[axis] = origin[axis] + start, extent
        yield from _split(_Box(box.pair, tuple(origin), tuple(shape)))


def _read(checkpoint: _native.Checkpoint, boxes: list[_Box], side: int) -> Iterator[Bytes]:
    buffers, places, targets = [], [], []
    for box in boxes:
        operand = box.pair[side]
        origin, shape, skipped = operand.stored_box(box.origin, box.shape)
        if operand.data is None:
            rows = np.empty((math.prod(shape), operand.width), np.uint8)
            places.append((operand.id, operand.whole, origin))
            targets.append((rows.ctypes.data, operand.dtype, shape))
            buffers.append(rows[skipped:])
        else:
            rows = np.frombuffer(operand.data, np.uint8).reshape(-1, operand.width)
            buffers.append(rows[origin[0] :][: shape[0]])
    checkpoint.read(places, host_views(targets))
    for box, rows in zip(boxes, buffers, strict=True):
        if (view := box.pair[side].view) is None:
            yield rows
            continue
        width = rows.shape[1]
        strides = [stride * width for stride in view[1]]
        elements = np.ndarray(box.shape, f"V{width}", rows, 0, strides)
        yield elements.flatten().view(np.uint8).reshape(-1, width)


def _numbers(rows: Bytes, dtype: str) -> NDArray[Any]:
    """Returns the elements as doubles, or as complex numbers. A packed pair counts as its byte."""
    if dtype == "C32":
        return rows.view(np.float16).astype(np.float64).view(np.complex128).ravel()
    if dtype in FLOATS:
        return floats_in(np.ascontiguousarray(rows), dtype).astype(np.float64)
    values = rows.view(_NUMBERS.get(dtype, np.uint8)).ravel()
    return values.astype(np.complex128 if dtype.startswith("C") else np.float64)


def _norm(values: NDArray[Any]) -> float:
    parts = values.view(np.float64)
    return math.sqrt(np.einsum("i,i", parts, parts))  # `dot` would wake the threads of BLAS.
