"""Programs of PyTorch's and NumPy's operations, and traces."""

import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import headrace as hr
from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.wide import program_cases
from benchmarks.wide.case import Calls, Case, Inputs
from benchmarks.wide.library import NUMPY, Library
from benchmarks.wide.program_cases import Step
from benchmarks.wide.race import race
from benchmarks.wide.torch_library import TORCH

# Large operations must gain from a second core.
TARGETS = program_cases.SMALL_TARGETS | {"replay of 32 large operations": 0.75}


def _first_run(library: Library, inputs: Inputs) -> Calls:
    """A loop has nothing to build, so the peer is a pool, which is told of the chains."""
    steps = program_cases.STEPS["400 small operations"](library, inputs)

    def perform(step: Step, earlier: Future[None] | None) -> None:
        if earlier is not None:
            earlier.result()
        step.fn()

    def pooled() -> None:
        last: dict[int, Future[None]] = {}
        with ThreadPoolExecutor(2) as pool:
            for step in steps:
                chain = id(step.writes[0])
                last[chain] = pool.submit(perform, step, last.get(chain))

    calls = program_cases.beside_a_loop(
        library, steps, lambda: program_cases.program_of(steps).run().wait()
    )
    return Calls(calls.ours, pooled, calls.reset, calls.outcome)


def _training_step(width: int, inputs: Inputs) -> Calls:
    """Four branches of 25 layers, with an operation for each layer, and one for backward."""
    torch.manual_seed(inputs.between(1, 1 << 30))
    batch = torch.tensor(inputs.array(max(4, inputs.size(width // 2)), width))
    model = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(100))
    branches = [list(model)[start::4] for start in range(4)]

    def backward(ends: list[torch.Tensor]) -> Any:
        return torch.autograd.grad(torch.stack(ends).sum(), list(model.parameters()))

    def plain() -> Any:
        ends = [batch] * len(branches)
        for index, branch in enumerate(branches):
            for layer in branch:
                ends[index] = layer(ends[index]).tanh()
        return backward(ends)

    def after(earlier: hr.Operation[Any], layer: torch.nn.Module) -> hr.Operation[Any]:
        return program.add(lambda: layer(earlier.value).tanh(), [earlier, layer])

    program = hr.Program()
    tails = [program.add(lambda: batch, [batch])] * len(branches)
    for index, branch in enumerate(branches):
        for layer in branch:
            tails[index] = after(tails[index], layer)
    last = program.add(lambda: backward([tail.value for tail in tails]), tails)
    graph = program.capture()

    def replay() -> Any:
        graph.replay().wait()
        return last.value

    return Calls(replay, plain)


def _spans(inputs: Inputs) -> Calls:
    path, count = inputs.folder / "trace.json", inputs.size(5000)

    def ours() -> Path:
        with hr.trace(path) as trace:
            for _ in range(count):
                with trace.span("work"):
                    pass
        return path

    def peer() -> Path:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(count):
                with torch.profiler.record_function("work"):
                    pass
        profile.export_chrome_trace(str(path))
        return path

    def spans_in(file: Path) -> int:
        events = json.loads(file.read_text())
        events = events["traceEvents"] if isinstance(events, dict) else events
        return sum(event.get("name") == "work" for event in events)

    return Calls(ours, peer, outcome=spans_in)


CASES = [
    *program_cases.cases(TORCH, TARGETS),
    *program_cases.cases(NUMPY, TARGETS),
    *(
        Case(f"{each.name}: making and running a Program", "a pool", partial(_first_run, each))
        for each in (TORCH, NUMPY)
    ),
    Case("PyTorch: replay of a step of small layers", "a loop", partial(_training_step, 16), 2),
    Case("PyTorch: replay of a step of large layers", "a loop", partial(_training_step, 256), 1),
    Case("PyTorch: a trace of 5,000 spans", "its profiler", _spans),
]


def measure(settings: Settings) -> Iterator[Figure]:
    torch.set_num_threads(1)  # The program's streams take the other cores.
    return race(CASES, settings)
