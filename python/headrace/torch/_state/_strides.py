"""Gives a new tensor the strides that the saved one had.

Kernels choose their order of summation by their operands' strides, so exact results depend on them.
"""

import math
from collections.abc import Sequence

# A slice of a larger tensor keeps its gaps if its memory spans at most this many times its
# elements, plus `_SLACK`. Many slices of one tensor must not each take the memory of the whole.
_WIDEST_SPAN = 4
_SLACK = 1 << 14


def strides_for(shape: Sequence[int], saved: Sequence[int] | None) -> tuple[int, ...]:
    """Gives the `saved` strides, or dense ones in their order if they overlap or waste memory.

    None stands for row-major strides.
    """
    axes = list(reversed(range(len(shape))))
    if saved is not None:
        if len(saved) != len(shape):
            raise ValueError(f"the strides {saved} do not fit the shape {list(shape)}")
        if min(saved, default=0) > 0:  # An expanded tensor becomes row-major.
            axes.sort(key=saved.__getitem__)
            span = _span(shape, saved, axes)
            if span is not None and span <= _WIDEST_SPAN * math.prod(shape) + _SLACK:
                return tuple(saved)
    strides, size = [0] * len(shape), 1
    for axis in axes:
        strides[axis] = size
        size *= max(shape[axis], 1)
    return tuple(strides)


def _span(shape: Sequence[int], strides: Sequence[int], axes: list[int]) -> int | None:
    """Counts the elements from the first to the last, or gives None if some may overlap."""
    span = 1
    for axis in axes:
        if shape[axis] > 1 and strides[axis] < span:
            return None
        span += strides[axis] * (shape[axis] - 1)
    return span
