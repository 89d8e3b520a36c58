"""Copies of PyTorch's tensors and NumPy's arrays."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.wide import copy_cases
from benchmarks.wide.case import Calls, Case, Inputs
from benchmarks.wide.library import NUMPY
from benchmarks.wide.race import race
from benchmarks.wide.torch_library import TORCH

TORCH_TARGETS = {
    "copy of 1 KiB": 8,
    "copy of 1,000 x 1 KiB": 1.5,
    "copy of 64 MiB, transposed": 0.5,
    "concat of 4 small tensors": 4,
    "concat of 1,000 x 1 KiB": 1.5,
    "concat of narrow columns": 0.5,
    "split of 1,000 x 1 KiB": 1,
}


def _concat_on_one_core(inputs: Inputs) -> Calls:
    cores = os.sched_getaffinity(0)
    inputs.at_end(torch.set_num_threads, torch.get_num_threads())
    inputs.at_end(_move_threads, cores)
    torch.set_num_threads(1)
    _move_threads({max(cores)})
    return copy_cases.concat(TORCH, copy_cases.large_pieces, 0, inputs)


def _move_threads(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


CASES = [
    *copy_cases.cases(TORCH, TORCH_TARGETS),
    Case("PyTorch: concat of 200 x 512 KiB on one core", "its concat", _concat_on_one_core, 0.83),
    *copy_cases.cases(NUMPY, {}),
]


def measure(settings: Settings) -> Iterator[Figure]:
    return race(CASES, settings)
