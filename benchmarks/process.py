"""New processes, and their memory."""

import ctypes
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def in_new_process(function: Callable[[], T], *, cuda: bool = False) -> T:
    """Calls `function` where no pool, thread or allocator has been used before."""
    # A server that has done nothing but import saves seconds each time. CUDA cannot be forked.
    context = multiprocessing.get_context("spawn" if cuda else "forkserver")
    context.set_forkserver_preload([getattr(function, "func", function).__module__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function).result()


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, as the allocators that CPU training is run with do.

    Otherwise every step faults its gradients in afresh, which adds noise, and so does every peer
    that allocates for each save, which adds to its cost.
    """
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    if not (libc.mallopt(trim_threshold, -1) and libc.mallopt(mmap_max, 0)):
        raise OSError("mallopt was refused")


def resident_bytes() -> int:
    return _status("VmRSS")


class PeakMemory:
    """How far this process's resident memory has risen since this object was made."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        self._start = resident_bytes()

    def extra_bytes(self) -> int:
        return _status("VmHWM") - self._start


def _status(field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
