"""Times real saves in a directory."""

import contextlib
import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from headrace import _native
from headrace._base._paths import is_url
from headrace._checkpoint._checkpointer import Checkpointer
from headrace.cli._terminal import progress

_TIMED_SAVES = 3
_PREFIX = ".headrace-doctor-"


def seconds_per_save(directory: Path, size: int) -> float:
    """Returns the median time of a save, including its commit and the deletion of the last one."""
    # The data is random, or a file system that compresses would seem faster than it is.
    state = {"probe": np.random.default_rng().integers(0, 2**64, -(-size // 8), np.uint64)}
    times = []
    with (
        _scratch_in(directory) as scratch,
        Checkpointer(scratch, keep=1, distributed=False) as checkpointer,
        progress("timing saves", (1 + _TIMED_SAVES) * size) as advance,
    ):
        for step in range(1 + _TIMED_SAVES):
            start = time.perf_counter()
            checkpointer.save(step, state)
            checkpointer.wait()
            times.append(time.perf_counter() - start)
            advance(size)
    return statistics.median(times[1:])  # the first also errors in its staging memory


@contextlib.contextmanager
def _scratch_in(directory: Path) -> Iterator[Path]:
    if not is_url(directory):
        with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=directory) as name:
            yield Path(name)
        return
    scratch = directory / f"{_PREFIX}{secrets.token_hex(8)}"
    try:
        yield scratch
    finally:
        _native.remove_tree(scratch)
