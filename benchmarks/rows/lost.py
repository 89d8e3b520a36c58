"""Training time lost for each checkpoint of GPT-2 124M with AdamW."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import torch

from benchmarks.contest import Contest
from benchmarks.disk import CORES
from benchmarks.figure import Figure, Target
from benchmarks.job import Job
from benchmarks.process import keep_freed_memory
from benchmarks.saver import Headrace, Saver
from benchmarks.savers import Dcp, DcpStager, TorchCheckpointing, TorchSave
from benchmarks.settings import Settings

PEERS = (TorchSave, Dcp, DcpStager, TorchCheckpointing)


def one_thread(settings: Settings) -> Iterator[Figure]:
    return _measure(settings, 1, ("<=", 0.25))


def every_core(settings: Settings) -> Iterator[Figure]:
    return _measure(settings, CORES, ("<", 1))


def _measure(settings: Settings, threads: int, target: Target) -> Iterator[Figure]:
    keep_freed_memory()
    torch.set_num_threads(threads)
    job = Job.gpt2(tiny=settings.tiny)
    label = f"{threads} of {CORES} cores computing"

    with ExitStack() as stack:
        ours, control, *peers = (
            stack.enter_context(closing(kind(job, settings.directory / kind.__name__)))
            for kind in (Headrace, Saver, *PEERS)
        )
        contest = Contest(label, job, ours, [control, *peers])
        yield from contest.first_saves([ours, *peers])

        def cost(peer: Saver) -> float:
            return contest.lost(peer).value

        contest.play(peers, 0)
        for index in settings.each_round():
            # The noise matters least for the costliest peers, so they take turns with the control.
            ranked = sorted(peers, key=cost)
            occasional = [control, ranked[2], control, ranked[3]][index % 4]
            contest.play([ours, ranked[0], ours, ranked[1], ours, occasional], index)

    yield from contest.results()
    for peer in peers:
        yield contest.ratio(peer, target if peer is min(peers, key=cost) else None)
