"""What a case is, and the inputs that it draws."""

import math
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np

from benchmarks.settings import Settings

T = TypeVar("T")

KIB, MIB = 1 << 10, 1 << 20


class Inputs:
    """The random numbers, folder and resources of one case.

    The numbers depend on the seed and the case's name alone, and not on which other cases run.
    """

    def __init__(self, settings: Settings, name: str, stack: ExitStack, ranks: Any) -> None:
        self.settings = settings
        self.tiny = settings.tiny
        self.size = settings.size
        self.ranks = ranks  # The `Lockstep` of the case's process.
        self.rng = np.random.default_rng([settings.seed, zlib.crc32(name.encode())])
        self.at_end = stack.callback
        self._stack = stack
        self.folder = Path(self.enter(TemporaryDirectory(dir=settings.directory)))

    def enter(self, resource: AbstractContextManager[T]) -> T:
        """Enters a context that lasts until the case ends."""
        return self._stack.enter_context(resource)

    def between(self, low: int, high: int) -> int:
        """A whole number, with each order of magnitude equally likely."""
        return round(math.exp(self.rng.uniform(math.log(low), math.log(high))))

    def array(self, *shape: int, dtype: str = "float32") -> np.ndarray:
        values = self.rng.random(shape, np.float32)
        return values if dtype == "float32" else (100 * values).astype(dtype)

    def matrix(self, nbytes: int) -> np.ndarray:
        """A float32 matrix of about that size, whose sides differ by a factor of 4 at most."""
        side = math.isqrt(nbytes // 4)
        rows = self.between(max(1, side // 2), 2 * side)
        return self.array(rows, max(1, nbytes // 4 // rows))

    def mixed(self, count: int) -> list[np.ndarray]:
        """Matrices of 16 bytes to 1 MiB, of several dtypes."""
        dtypes = self.rng.choice(["float32", "float32", "float16", "int64", "uint8"], count)
        shapes = (self.matrix(self.between(16, MIB)).shape for _ in dtypes)
        return [
            self.array(*shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
        ]


@dataclass(frozen=True)
class Calls:
    """Two calls that do the same work, and are timed.

    Each is first called once after `reset`, and the `outcome`s of what they return must be equal.
    """

    ours: Callable[[], Any]
    peer: Callable[[], Any]
    reset: Callable[[], object] = lambda: None
    outcome: Callable[[Any], Any] = lambda returned: returned


@dataclass(frozen=True)
class Costs:
    """Two functions that each take a sample of a cost, and check their own work."""

    ours: Callable[[], float]
    peer: Callable[[], float]
    unit: str = "s"


@dataclass(frozen=True)
class Case:
    name: str
    peer: str
    prepare: Callable[[Inputs], Calls | Costs]
    target: float | None = None  # For our cost over the peer's. None is the usual one.
