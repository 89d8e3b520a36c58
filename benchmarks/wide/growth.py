"""How time and peak memory grow when the job is ten times as large."""

import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import headrace as hr
from benchmarks.disk import cache
from benchmarks.figure import Figure
from benchmarks.process import PeakMemory, in_new_process
from benchmarks.settings import Settings
from benchmarks.timing import timed
from benchmarks.wide.case import Calls, Case, Costs, Inputs
from benchmarks.wide.race import race
from benchmarks.wide.state_cases import named, save_durably
from benchmarks.wide.torch_library import TORCH

TENFOLD = "10 x a tenth of it"
UNITS = {"save": "s", "restore": "s", "peak memory of a save": "MB", "peak memory in all": "MB"}
# The number of tensors, and their mean number of elements.
MANY, LARGE = (200_000, 64), (60, 4_000_000)
KEPT_STEPS = 2000

Sizes = tuple[int, int]


def _costs_here(directory: Path, seed: int, sizes: Sizes, is_ours: bool) -> dict[str, float]:
    count, mean = sizes
    lengths = np.random.default_rng(seed).integers(mean // 2, mean * 3 // 2 + 1, count).tolist()
    tensors = [torch.full((length,), index + 1.0) for index, length in enumerate(lengths)]
    state = {"tensors": named(tensors)}
    with TemporaryDirectory(dir=directory) as folder, hr.Checkpointer(folder) as checkpointer:
        peak = PeakMemory()
        if not is_ours:
            save_durably(TORCH, state, Path(folder, "peer"))
            return {"peak memory of a save": peak.extra_bytes() / 1e6}
        costs = {"save": timed(lambda: checkpointer.save(0, state).wait())}
        costs["peak memory of a save"] = peak.extra_bytes() / 1e6
        torch._foreach_zero_(tensors)
        cache(Path(folder))
        costs["restore"] = timed(lambda: checkpointer.restore(state))
        costs["peak memory in all"] = peak.extra_bytes() / 1e6
    if any(tensors[index][-1] != index + 1 for index in range(0, count, max(1, count // 1000))):
        raise AssertionError("the restored tensors are not the saved ones")
    return costs


@functools.cache
def _costs(
    directory: Path, seed: int, sizes: Sizes, is_ours: bool, _round: int
) -> dict[str, float]:
    """One new process gives a sample to each of several cases."""
    return in_new_process(partial(_costs_here, directory, seed, sizes, is_ours))


def _sampler(
    inputs: Inputs, cost: str, sizes: Sizes, *, is_ours: bool = True, times: int = 1
) -> Callable[[], float]:
    settings, rounds = inputs.settings, itertools.count()
    count, mean = sizes
    sizes = (inputs.size(count), mean) if count > mean else (count, inputs.size(mean))
    take = partial(_costs, settings.directory, settings.seed, sizes, is_ours)
    return lambda: times * take(next(rounds))[cost]


def _tenfold(cost: str, whole: Sizes, tenth: Sizes, inputs: Inputs) -> Costs:
    return Costs(
        _sampler(inputs, cost, whole), _sampler(inputs, cost, tenth, times=10), UNITS[cost]
    )


def _memory_beside_torch(inputs: Inputs) -> Costs:
    sampler = partial(_sampler, inputs, "peak memory of a save", MANY)
    return Costs(sampler(), sampler(is_ours=False), "MB")


@functools.cache
def _long_run(directory: Path, steps: int) -> Path:
    run = directory / f"run-{steps}"
    with hr.Checkpointer(run, keep=steps) as checkpointer:
        for step in range(steps):
            checkpointer.save(step, {"weights": torch.ones(64)}, {"loss": 1 / (step + 1)})
    return run


def _long_runs(inputs: Inputs) -> list[tuple[Path, int]]:
    counts = (inputs.size(KEPT_STEPS), inputs.size(KEPT_STEPS // 10))
    return [(_long_run(inputs.settings.directory, count), count) for count in counts]


def _next_save(inputs: Inputs) -> Calls:
    def saver(run: Path, kept: int) -> Callable[[], bool]:
        checkpointer = inputs.enter(hr.Checkpointer(run, keep=kept))
        state = {"weights": torch.ones(64)}
        steps = itertools.count(1 + (checkpointer.restore(state) or 0))

        def save() -> bool:
            folder = checkpointer.save(next(steps), state).result()
            checkpointer.wait()
            return folder.is_dir()

        return save

    whole, tenth = itertools.starmap(saver, _long_runs(inputs))
    return Calls(whole, tenth)


def _resume_long_run(inputs: Inputs) -> Calls:
    def resume(run: Path) -> torch.Tensor:
        state = {"weights": torch.zeros(64)}
        with hr.Checkpointer(run) as checkpointer:
            checkpointer.restore(state)
        return state["weights"]

    (whole, _), (tenth, _) = _long_runs(inputs)
    return Calls(partial(resume, whole), lambda: [resume(tenth) for _ in range(10)][-1])


CASES = [
    *(
        Case(f"growth: {cost}, {name}", TENFOLD, partial(_tenfold, cost, whole, tenth))
        for name, whole, tenth in (
            ("200,000 tensors", MANY, (MANY[0] // 10, MANY[1])),
            ("60 x 16 MB", LARGE, (LARGE[0], LARGE[1] // 10)),
        )
        for cost in UNITS
    ),
    Case("PyTorch: peak memory of a save of 200,000 tensors", "its save", _memory_beside_torch),
    Case("growth: a save beside 2,000 kept steps", "one beside 200", _next_save),
    Case("growth: a resume among 2,000 kept steps", TENFOLD, _resume_long_run),
]


def measure(settings: Settings) -> Iterator[Figure]:
    return race(CASES, settings)
