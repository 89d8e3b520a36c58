"""A few numbers that tell one batch from another, at a cost that does not grow with the batch."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MOST_LEAVES, _MOST_ELEMENTS = 8, 256
# Another kind of processor may round a transform's results differently.
_TOLERANCE = 1e-4


def fingerprint(batch: Any) -> list[float]:
    """Samples the batch's arrays. Text counts only without those, since it may be a local path."""
    leaves = list(itertools.islice(_leaves(batch), 8 * _MOST_LEAVES))
    arrays = [each for each in leaves if not isinstance(each, str | int)]
    if arrays:
        return list(map(_of_array, arrays[:_MOST_LEAVES]))
    return [zlib.crc32(ascii(each).encode()) for each in leaves[:_MOST_LEAVES]]


def agree(saved: list[float] | None, now: list[float] | None) -> bool:
    if saved is None or now is None or len(saved) != len(now):
        return saved == now
    return all(
        a == b if type(a) is int else math.isclose(a, b, rel_tol=_TOLERANCE)
        for a, b in zip(saved, now, strict=True)
    )


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) is torch.Tensor:
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
        if is_dense and value.is_cpu and not value.is_complex():
            yield value
    elif type(value) in {str, int} or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)


def _of_array(array: Any) -> float:
    size = math.prod(array.shape)
    positions = np.arange(0, size, size // _MOST_ELEMENTS | 1)
    if type(array) is torch.Tensor:
        try:  # The batch's own `numpy` would forbid resizing it.
            taken = array.detach().take(torch.from_numpy(positions))
            sample = (taken.double() if taken.is_floating_point() else taken).numpy()
        except (TypeError, RuntimeError):  # Some dtypes lack these operations.
            return int(size)
    else:
        sample = array.flat[positions]
    if sample.dtype.kind != "f":
        return zlib.crc32(sample.tobytes())
    return float(np.abs(sample[np.isfinite(sample)], dtype=np.float64).sum())
