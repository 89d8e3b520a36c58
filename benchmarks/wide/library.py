"""An array library's own ways to copy and save, so that one case serves every library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Library:
    name: str
    tensor: Callable[[np.ndarray], Any]  # A copy in the library's own memory.
    clear: Callable[[Any], object]
    clone: Callable[[Any], Any]  # Gives a contiguous tensor.
    copy: Callable[[Any, Any], object]
    copy_all: Callable[[list[Any], list[Any]], object]
    concat: Callable[..., Any]  # Takes the pieces, the axis and perhaps `out`.
    split: Callable[[Any, Sequence[int], int, list[Any]], object]
    add_to: Callable[[Any, Any], object]
    sin: Callable[[Any], Any]
    save: Callable[[Any, Path], object]
    load: Callable[[Path], Any]


def _copy_all(destinations: Sequence[np.ndarray], sources: Sequence[np.ndarray]) -> None:
    for dst, src in zip(destinations, sources, strict=True):
        dst[...] = src


def _split(whole: np.ndarray, sizes: Sequence[int], axis: int, outs: Sequence[np.ndarray]) -> None:
    start, before = 0, (slice(None),) * axis
    for size, out in zip(sizes, outs, strict=True):
        out[...] = whole[*before, start : start + size]
        start += size


def _save(state: Any, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, **state["entry"])


def _load(path: Path) -> Any:
    with np.load(path) as file:
        return {"entry": dict(file)}


NUMPY = Library(
    "NumPy",
    tensor=np.array,
    clear=lambda array: array.fill(0),
    clone=np.ndarray.copy,
    copy=np.copyto,
    copy_all=_copy_all,
    concat=np.concatenate,
    split=_split,
    add_to=np.ndarray.__iadd__,
    sin=np.sin,
    save=_save,
    load=_load,
)
