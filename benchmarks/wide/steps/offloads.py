"""Both offloads on the host, where they move nothing and should cost nothing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import headrace as hr
from benchmarks.figure import Figure
from benchmarks.process import keep_freed_memory
from benchmarks.settings import Settings
from benchmarks.wide.case import Calls, Case, Inputs
from benchmarks.wide.race import race
from benchmarks.wide.steps import workloads as w
from benchmarks.wide.steps.workloads import Draw, Workload

MODELS: dict[str, Draw] = {
    "one small layer": w.ONE_LAYER,
    "an LSTM cell in a loop": w.LSTM,
    "1,000 small layers": w.SMALL_LAYERS,
    "4 large layers": w.LARGE_LAYERS,
}


class _OwnSgd(torch.optim.SGD):
    """A class that is not PyTorch's own takes another path."""


def _in_groups(parameters: Any) -> torch.optim.Optimizer:
    return w.FUSED_ADAM([{"params": [each]} for each in parameters])


OPTIMIZERS: dict[str, tuple[Draw, Callable[..., Any]]] = {
    "SGD on one small layer": (w.ONE_LAYER, w.SGD),
    "fused Adam on 1,000 small layers": (w.SMALL_LAYERS, w.FUSED_ADAM),
    "the same with a group for each parameter": (w.SMALL_LAYERS, _in_groups),
    "a subclass of SGD on 1,000 small layers": (w.SMALL_LAYERS, partial(_OwnSgd, lr=1e-6)),
    "Adam on 4 large layers": (w.LARGE_LAYERS, w.ADAM),
}


def _activations(draw: Draw, inputs: Inputs) -> Calls:
    ours, peer = w.twins(draw, inputs)

    def offloaded(*batch: Any) -> Any:
        with hr.torch.offload_activations():
            return ours.fn(*batch)

    return w.beside(
        partial(ours.run, partial(w.backward, ours.model, offloaded)),
        partial(peer.run, partial(w.backward, peer.model, peer.fn)),
        warm_up=2,
    )


def _optimizer(draw: Draw, make_optim: Callable[..., Any], inputs: Inputs) -> Calls:
    """Only the optimizer's step is timed."""

    def stepper(work: Workload) -> Callable[[], Any]:
        work.run(work.fn)
        return lambda: (work.optim.step(), work.model)

    ours, peer = w.twins(partial(w.training, draw, make_optim), inputs)
    hr.torch.offload_optimizer(ours.optim)
    return w.beside(stepper(ours), stepper(peer), warm_up=1)


CASES = [
    *(
        Case(f"offload_activations: {name}", "plain", partial(_activations, draw), w.TARGET)
        for name, draw in MODELS.items()
    ),
    *(
        Case(f"offload_optimizer: {name}", "plain", partial(_optimizer, *how), w.TARGET)
        for name, how in OPTIMIZERS.items()
    ),
]


def measure(settings: Settings) -> Iterator[Figure]:
    keep_freed_memory()
    return race(CASES, settings)
