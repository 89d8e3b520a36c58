"""`hr.torch.capture` beside eager PyTorch, and the compile back end beside Inductor."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import headrace as hr
from benchmarks.figure import Figure
from benchmarks.process import keep_freed_memory
from benchmarks.settings import Settings
from benchmarks.timing import timed
from benchmarks.wide.case import Calls, Case, Costs, Inputs
from benchmarks.wide.race import digest, race
from benchmarks.wide.steps import workloads as w
from benchmarks.wide.steps.workloads import Draw, Workload

# Each of these is captured whole.
WHOLE: dict[str, Draw] = {
    "one small layer": partial(w.forward, w.ONE_LAYER),
    "an LSTM cell in a loop": partial(w.forward, w.LSTM),
    "that loop at 4 lengths in turn": partial(w.forward, w.LSTM_OF_4_LENGTHS),
    "1,000 small layers": partial(w.forward, w.SMALL_LAYERS),
    "4,000 tiny operations": partial(w.chain, 4000),
    "500 writes to columns": partial(w.columns_written, 500),
    "3 arguments of 32 MiB": w.large_arguments,
    "500 small arguments": partial(w.many_arguments, 500),
    "500 small results": partial(w.many_results, 500),
    "6 branches": partial(w.forward, w.towers),
    "a decoder with a cache of 64 MiB": w.decoder,
    "a step of one small layer and SGD": partial(w.training, w.ONE_LAYER, w.SGD),
    "a step of the LSTM loop and Adam": partial(w.training, w.LSTM, w.ADAM),
    "a step of 1,000 tiny operations": partial(w.training, partial(w.recurrence, 500), w.SGD),
    "a step of 1,000 small layers and Adam": partial(w.training, w.SMALL_LAYERS, w.FUSED_ADAM),
    "a step of 4 large layers and Adam": partial(w.training, w.LARGE_LAYERS, w.FUSED_ADAM),
}
# Of these only the forward pass is given, and autograd calls the backward pass.
DIFFERENTIATED: dict[str, Draw] = {
    "one small layer": w.ONE_LAYER,
    "the LSTM loop": w.LSTM,
    "1,000 small layers": w.SMALL_LAYERS,
}
# Inductor's compilation sets the sizes of these.
COMPILED: dict[str, tuple[Draw, bool]] = {
    "one small layer": (partial(w.forward, w.ONE_LAYER), False),
    "an LSTM cell in a loop, at 2 lengths": (
        partial(w.forward, partial(w.cell_loop, (6, 8))),
        False,
    ),
    "3 arguments of 32 MiB": (w.large_arguments, False),
    "40 small results": (partial(w.many_results, 40), False),
    "6 branches": (partial(w.forward, w.towers), False),
    "one small layer, and backward": (w.ONE_LAYER, True),
    "40 small layers, and backward": (partial(w.layers, 40, 8, 32), True),
}


def _step_of_layers(count: int, inputs: Inputs) -> Workload:
    return w.training(partial(w.layers, count, 16, 16), w.FUSED_ADAM, inputs)


Sized = Callable[[int, Inputs], Workload]
GROWING: dict[str, tuple[Sized, int]] = {
    "4,000 tiny operations": (w.chain, 4000),
    "2,000 writes to columns": (w.columns_written, 2000),
    "2,000 arguments": (w.many_arguments, 2000),
    "1,000 results that need gradients": (w.all_states, 1000),
    "an average of 3,000 tensors": (w.moving_average, 3000),
    "a step of 300 layers and Adam": (_step_of_layers, 300),
}


def _caller(work: Workload, fn: Callable[..., Any], has_backward: bool) -> Callable[[], Any]:
    return partial(work.run, partial(w.backward, work.model, fn) if has_backward else fn)


def _capture(draw: Draw, has_backward: bool, inputs: Inputs) -> Calls:
    ours, peer = w.twins(draw, inputs)
    captured = hr.torch.capture(ours.fn, *ours.batches[0])
    calls = _caller(ours, captured, has_backward), _caller(peer, peer.fn, has_backward)
    # The first calls record again, and time a training step against the plain one.
    return w.beside(*calls, warm_up=10)


def _compile(draw: Draw, has_backward: bool, inputs: Inputs) -> Calls:
    def compiled(work: Workload, backend: str) -> Callable[[], Any]:
        # Inductor takes many seconds to start.
        fn = torch.compile(work.fn, backend="eager" if inputs.tiny else backend, dynamic=False)
        return _caller(work, fn, has_backward)

    inputs.at_end(torch.compiler.reset)
    ours, peer = w.twins(draw, inputs)
    return w.beside(compiled(ours, "headrace"), compiled(peer, "inductor"), warm_up=4)


def _tenfold(draw: Sized, count: int, inputs: Inputs) -> Costs:
    def sample(count: int, times: int) -> float:
        ours, peer = w.twins(partial(draw, count), inputs)
        made: list[Callable[..., Any]] = []
        gc.collect()
        seconds = timed(lambda: made.append(hr.torch.capture(ours.fn, *ours.batches[0])))
        if digest(ours.run(made[0])[0]) != digest(peer.run(peer.fn)[0]):
            raise AssertionError("the captured function and the plain one gave different results")
        return times * seconds

    sample(1, 1)  # The first capture of a process imports much of PyTorch.
    return Costs(partial(sample, count, 1), partial(sample, count // 10, 10))


CAPTURED = [
    *(
        Case(f"capture: {name}", "eager", partial(_capture, draw, False), w.TARGET)
        for name, draw in WHOLE.items()
    ),
    *(
        Case(f"capture: {name}, and backward", "eager", partial(_capture, draw, True), w.TARGET)
        for name, draw in DIFFERENTIATED.items()
    ),
    *(
        Case(f"growth: capturing {name}", "10 x a tenth of it", partial(_tenfold, *how))
        for name, how in GROWING.items()
    ),
]
BACK_END = [
    Case(f"back end: {name}", "Inductor", partial(_compile, *how), w.TARGET)
    for name, how in COMPILED.items()
]


def measure(settings: Settings) -> Iterator[Figure]:
    keep_freed_memory()
    return race(CAPTURED + BACK_END, settings)
