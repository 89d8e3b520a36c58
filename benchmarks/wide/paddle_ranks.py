"""Collectives and `DataParallel` for Paddle on two ranks, beside Paddle's own on Gloo."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist

import headrace as hr
from benchmarks.figure import Figure
from benchmarks.paddle_pair import PaddlePair, on_two_ranks
from benchmarks.settings import Settings
from benchmarks.wide.case import KIB, MIB, Calls, Case, Inputs
from benchmarks.wide.paddle_alone import layers
from benchmarks.wide.race import race


def _collective(name: str, arguments: tuple[int, ...], nbytes: int, inputs: Inputs) -> Calls:
    values = paddle.to_tensor(inputs.matrix(inputs.size(nbytes)) + inputs.ranks.rank)
    tensor = values.clone()
    return Calls(
        partial(getattr(inputs.ranks.group, name), tensor, *arguments, blocking=True),
        partial(getattr(dist, name), tensor, *arguments),
        lambda: paddle.assign(values, tensor),
        lambda _: tensor,
    )


def _data_parallel(shape: tuple[int, int, int], inputs: Inputs) -> Calls:
    model, batch = layers(inputs, *shape)
    batch += inputs.ranks.rank
    ours = hr.paddle.DataParallel(model, inputs.ranks.group)
    peer = paddle.DataParallel(copy.deepcopy(model))

    def step(wrapped: Any, parameters: list[Any]) -> list[Any]:
        for each in parameters:
            each.clear_gradient()
        wrapped(batch).sum().backward()
        return parameters

    return Calls(
        partial(step, ours, ours.parameters()),
        partial(step, peer, peer.parameters()),
        outcome=lambda parameters: [each.grad for each in parameters[-2:]],
    )


MODELS = {"300 small layers": (300, 8, 32), "8 large layers": (8, 700, 1400)}
CASES = [
    *(
        Case(f"Paddle: {name} of {size}", "Gloo", partial(_collective, name, arguments, nbytes))
        for name, arguments in (("all_reduce", ()), ("broadcast", (0,)))
        for size, nbytes in (("1 KiB", KIB), ("8 MiB", 8 * MIB))
    ),
    *(
        Case(f"Paddle: backward of {name}", "its DataParallel", partial(_data_parallel, shape))
        for name, shape in MODELS.items()
    ),
]


def _be_rank(pair: PaddlePair, settings: Settings) -> Iterator[Figure]:
    paddle.base.core.set_num_threads(1)
    return race(CASES, settings, pair)


def measure(settings: Settings) -> Iterator[Figure]:
    return on_two_ranks(_be_rank, settings)
