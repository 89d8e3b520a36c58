"""Saves, loads and restores of PyTorch's and NumPy's states, and of plain Python values."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import headrace as hr
from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.wide import state_cases
from benchmarks.wide.case import Calls, Case, Inputs
from benchmarks.wide.copy_cases import Draw
from benchmarks.wide.library import NUMPY
from benchmarks.wide.race import race
from benchmarks.wide.torch_library import TORCH

VALUES: dict[str, Draw] = {
    "100,000 small dicts": lambda i, _: [
        {"id": index, "loss": loss, "name": f"sample {index}"}
        for index, loss in enumerate(i.rng.random(i.size(100_000)).tolist())
    ],
    "a list of 1M ints": lambda i, _: i.rng.integers(1 << 30, size=i.size(1_000_000)).tolist(),
    "a list of 1M floats": lambda i, _: i.rng.random(i.size(1_000_000)).tolist(),
    "100 MB of bytes": lambda i, _: i.rng.bytes(i.size(100_000_000)),
    "a vocabulary of 200,000 strings": lambda i, _: {
        f"token {word:x}": index
        for index, word in enumerate(i.rng.integers(1 << 40, size=i.size(200_000)).tolist())
    },
    "100,000 tuples under int keys": lambda i, _: {
        index: (index % 7, score)
        for index, score in enumerate(i.rng.random(i.size(100_000)).tolist())
    },
}
TORCH_TARGETS = {
    "save of 100 MB of bytes": 1,
    "load of 100 MB of bytes": 1,
    "load of 20,000 small tensors": 0.5,
}
SMALL_TRANSPOSED: dict[str, Draw] = {
    "20,000 small transposed tensors": lambda i, wrap: state_cases.named(
        wrap(i.array(i.between(4, 16), i.between(4, 16))).T for _ in range(i.size(20_000))
    )
}
ARRAYS: dict[str, Draw] = {
    "5,000 small arrays": partial(state_cases.small_tensors, 5000),
    **{name: state_cases.TENSORS[name] for name in ("300 mixed tensors", "16 x 8 MiB, transposed")},
}


def _job(inputs: Inputs, layers: int, low: int, high: int) -> dict[str, Any]:
    widths = [inputs.between(low, high) for _ in range(inputs.size(layers) + 1)]
    model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
    optim = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(widths[0])).sum().backward()
    optim.step()
    return {"model": model, "optim": optim}


def _save_job(shape: tuple[int, int, int], inputs: Inputs) -> Calls:
    return state_cases.saves_of_job(TORCH, inputs, _job(inputs, *shape))


def _resume_job(shape: tuple[int, int, int], inputs: Inputs) -> Calls:
    job = _job(inputs, *shape)
    run, file = state_cases.saved(TORCH, inputs, job, state_cases.state_dicts(job))
    checkpointer = inputs.enter(hr.Checkpointer(run))

    def ours() -> None:
        job["optim"].state.clear()
        checkpointer.restore(job)

    def peer() -> None:
        job["optim"].state.clear()
        for name, state in TORCH.load(file).items():
            job[name].load_state_dict(state)

    return Calls(
        ours,
        peer,
        reset=lambda: [each.detach().zero_() for each in job["model"].parameters()],
        outcome=lambda _: state_cases.state_dicts(job),
    )


def _job_cases() -> Iterator[Case]:
    for name, shape in state_cases.MODELS.items():
        what = f"{name} and AdamW"
        yield Case(f"PyTorch: save of {what}", "its save, synced", partial(_save_job, shape))
        yield Case(f"PyTorch: resume of {what}", "load_state_dict", partial(_resume_job, shape))


CASES = [
    *state_cases.cases(TORCH, VALUES, TORCH_TARGETS, fills=False),
    *state_cases.cases(TORCH, state_cases.TENSORS, TORCH_TARGETS, fills=True),
    *state_cases.cases(TORCH, SMALL_TRANSPOSED, TORCH_TARGETS, fills=False),
    *_job_cases(),
    *state_cases.cases(NUMPY, ARRAYS, {}, fills=True),
]


def measure(settings: Settings) -> Iterator[Figure]:
    return race(CASES, settings)
