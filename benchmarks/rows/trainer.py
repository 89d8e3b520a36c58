"""Training time lost for each checkpoint of the Hugging Face Trainer, on pretrained distilgpt2."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import torch

from benchmarks.contest import Contest
from benchmarks.disk import CORES
from benchmarks.figure import Figure
from benchmarks.process import keep_freed_memory
from benchmarks.saver import Saver
from benchmarks.settings import Settings
from benchmarks.trainer_job import Ours, Stock, TrainerJob


def measure(settings: Settings) -> Iterator[Figure]:
    return _contest(settings, "Trainer", 0.25, of_trl=False)


def sft(settings: Settings) -> Iterator[Figure]:
    return _contest(settings, "TRL's SFT", 0.1, of_trl=True)


def _contest(settings: Settings, name: str, target: float, *, of_trl: bool) -> Iterator[Figure]:
    keep_freed_memory()
    torch.set_num_threads(1)
    job = TrainerJob(settings.directory / Ours.__name__, tiny=settings.tiny, of_trl=of_trl)
    label = f"{name}, 1 of {CORES} cores computing"

    with ExitStack() as stack:
        ours, control, stock = (
            stack.enter_context(closing(kind(job, settings.directory / kind.__name__)))
            for kind in (Ours, Saver, Stock)
        )
        stack.callback(job.close)  # before its folder goes
        contest = Contest(label, job, ours, [control, stock])
        yield from contest.first_saves([ours, stock])
        for index in settings.each_round():
            contest.play([ours, stock, ours, control], index)

    yield from contest.results()
    yield contest.ratio(stock, ("<=", target))
