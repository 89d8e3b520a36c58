"""Checkpoints of GPT-2 124M with AdamW, under FSDP2 on two ranks.

Training runs on our back end whoever saves, and DCP has a Gloo group to itself.
"""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import disk
from benchmarks.contest import Contest
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.job import Job
from benchmarks.lockstep import RANKS
from benchmarks.pair import Pair, on_two_ranks
from benchmarks.rows.restore import LOADERS, Stored
from benchmarks.saver import Headrace, Saver
from benchmarks.savers import Dcp, DcpStager
from benchmarks.settings import Settings
from benchmarks.timing import interleaved


def lost(settings: Settings) -> Iterator[Figure]:
    return on_two_ranks(_lost, settings)


def restore(settings: Settings) -> Iterator[Figure]:
    return on_two_ranks(_restore, settings)


def _build(pair: Pair, settings: Settings) -> Job:
    whole = Job.gpt2(tiny=settings.tiny)
    model: Any = whole.model
    mesh = init_device_mesh("cpu", (RANKS,))
    for each in (*model.transformer.h, model):
        fully_shard(each, mesh=mesh)
    job = Job(model, whole.batch)
    job.savers_group = pair.gloo
    return job


class InStep(Saver):
    """Gives both ranks the same answers, so that they take the same steps."""

    def __init__(self, saver: Saver) -> None:
        self.name = saver.name
        self._saver = saver

    def save(self, step: int) -> None:
        self._saver.save(step)

    def durable(self) -> bool:
        return _on_both(self._saver.durable())

    def idle(self) -> bool:
        return _on_both(self._saver.idle())

    def fence(self) -> AbstractContextManager[object]:
        return self._saver.fence()

    def finish(self) -> None:
        self._saver.finish()
        dist.barrier()


def _on_both(answer: bool) -> bool:
    answers = torch.tensor(answer)
    dist.all_reduce(answers, dist.ReduceOp.MIN)
    return bool(answers)


def _lost(pair: Pair, settings: Settings) -> Iterator[Figure]:
    job = _build(pair, settings)
    with ExitStack() as stack:
        ours, *peers = (
            InStep(stack.enter_context(closing(kind(job, settings.directory / kind.__name__))))
            for kind in (Headrace, Dcp, DcpStager)
        )
        contest = Contest("FSDP2", job, ours, peers)
        yield from contest.first_saves([ours, *peers])
        for index in pair.each_round(settings):
            contest.play([ours, peers[0], ours, peers[1]], index)

    yield from contest.results()
    yield from (contest.ratio(peer, ("<=", 0.25)) for peer in peers)


def _restore(pair: Pair, settings: Settings) -> Iterator[Figure]:
    stored = Stored.write(partial(_build, pair, settings), settings.directory)

    def resume(who: str) -> float:
        """Into a new model and a fresh optimizer, from the page cache."""
        job = stored.build()
        disk.cache(stored.directory / who)
        gc.collect()
        seconds = pair.seconds(partial(LOADERS[who], job, stored.directory / who))
        if job.fingerprint() != stored.fingerprint:
            raise AssertionError(f"{who} restored other values")
        return seconds

    times = interleaved({who: partial(resume, who) for who in LOADERS}, pair.each_round(settings))
    for who, samples in times.items():
        yield Figure(f"FSDP2: restore, {who}", Estimate.median(samples), "s")
    ratio = Estimate.paired_ratio(times["dcp"], times["headrace"])
    yield Figure("FSDP2: restore, speed / dcp.load", ratio, "x", (">=", 2))
