"""Two ranks of Paddle, with its own Gloo group beside ours."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle

import headrace as hr
from benchmarks import lockstep
from benchmarks.figure import Figure
from benchmarks.lockstep import RANKS
from benchmarks.settings import Settings


@dataclass(frozen=True)
class PaddlePair(lockstep.Lockstep):
    group: hr.Group

    def barrier(self) -> None:
        self.group.barrier()

    def largest(self, value: float) -> float:
        return float(self.group.all_reduce(np.array(value, np.float64), "max").result())


Measure = Callable[[PaddlePair, Settings], Iterator[Figure]]


def on_two_ranks(measure: Measure, settings: Settings) -> Iterator[Figure]:
    with ExitStack() as stack:
        free = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(RANKS + 1)
        ]
        endpoints = [f"127.0.0.1:{each.getsockname()[1]}" for each in free]
    return lockstep.run(partial(_be_rank, measure, settings, endpoints))


def _be_rank(
    measure: Measure, settings: Settings, endpoints: list[str], rank: int
) -> Iterator[Figure]:
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(RANKS),
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints[:RANKS]),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_MASTER=endpoints[RANKS],
        PADDLE_DISTRI_BACKEND="gloo",
        GLOO_SOCKET_IFNAME="lo",
    )
    # Ours first: Paddle waits with the GIL, which the thread that starts the other rank needs.
    pair = PaddlePair(rank, hr.Group())
    paddle.distributed.init_parallel_env()
    yield from measure(pair, settings)
