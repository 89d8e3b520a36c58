"""A data-parallel step of GPT-2 124M in Paddle, on two ranks with one compute thread each."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle

import headrace as hr
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.paddle_job import PaddleJob
from benchmarks.paddle_pair import PaddlePair, on_two_ranks
from benchmarks.settings import Settings
from benchmarks.timing import interleaved

ALONE, OURS, PEER = "no synchronisation", "hr.paddle.DataParallel", "paddle.DataParallel on Gloo"


def measure(settings: Settings) -> Iterator[Figure]:
    return on_two_ranks(_measure, settings)


def _measure(pair: PaddlePair, settings: Settings) -> Iterator[Figure]:
    # A learning rate of zero takes as long as any other, and keeps the ranks equal.
    job = PaddleJob(tiny=settings.tiny, learning_rate=0.0)
    wrappers: dict[str, Callable[[Any], Any]] = {
        ALONE: lambda model: model,
        OURS: hr.paddle.DataParallel,
        PEER: paddle.DataParallel,
    }
    rivals = {name: partial(pair.seconds, job.twin(wrap)) for name, wrap in wrappers.items()}
    times = interleaved(rivals, pair.each_round(settings), warm_up=2)

    for name, each in times.items():
        yield Figure(f"Paddle: a step with {name}", Estimate.median(each), "s")
    for name in (OURS, PEER):
        added = [t - base for t, base in zip(times[name], times[ALONE], strict=True)]
        yield Figure(f"Paddle: added by {name}", Estimate.mean(added), "s")
    ratio = Estimate.paired_ratio(times[OURS], times[PEER])
    yield Figure(f"Paddle: a step, {OURS} / {PEER}", ratio, "x", ("<=", 1))
