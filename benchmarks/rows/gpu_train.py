"""The time that a 1B-parameter Llama with AdamW loses to a checkpoint of 12 GB.

Its steps are short and each ends in `loss.item()`, so an offload that holds up other copies shows.
Two checkpoints fill 24 GB, so the savers take turns instead of being interleaved. Every save has
its own quiet steps on both sides, and a GPU's steps hardly vary.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.bursts import Burst, Bursts
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure, Target
from benchmarks.job import Job
from benchmarks.saver import Headrace, Saver
from benchmarks.savers import DcpStager
from benchmarks.settings import Settings

WARM_UP_STEPS = 6
QUIET_STEPS = 8
FREE_ON_A_FULL_DEVICE = 5 << 30


class Case(NamedTuple):
    name: str
    saver: Callable[[Job, Path], Saver]
    is_full: bool = False
    # In milliseconds lost, to the first save and to each later one.
    targets: tuple[Target | None, Target | None] = (None, None)
    most_rounds: int | None = None


DEFAULT = Case("default", Headrace, targets=(("<=", 40), ("<=", 25)))
PEER = Case(DcpStager.name, DcpStager, most_rounds=2)
CASES = [
    DEFAULT,
    Case("default, full device", Headrace, is_full=True),
    Case("fenced, full device", partial(Headrace, snapshot="fenced"), is_full=True),
    PEER,
]


def measure(settings: Settings) -> Iterator[Figure]:
    job = Job.llama(settings.gpu, tiny=settings.tiny)
    lost: dict[Case, Estimate] = {}
    for index, case in enumerate(CASES):
        turn = settings.part(1 / (len(CASES) - index))
        turn = replace(turn, rounds=min(turn.rounds, case.most_rounds or turn.rounds))
        first, *later = _saves(case, job, turn)
        if case is DEFAULT:
            yield Figure("state", Estimate(job.nbytes() / 1e9), "GB")

        lost[case] = Estimate.mean([1e3 * burst.lost_per_save for burst in later])
        first_lost = Estimate(1e3 * first.lost_per_save)
        quiet = Estimate.mean([1e3 * burst.quiet_step for burst in later])
        steps = Estimate.mean([burst.steps_per_save for burst in later])
        yield Figure(f"{case.name}: lost to the first save", first_lost, "ms", case.targets[0])
        yield Figure(f"{case.name}: lost to a later save", lost[case], "ms", case.targets[1])
        yield Figure(f"{case.name}: quiet step", quiet, "ms")
        yield Figure(f"{case.name}: steps per checkpoint", steps, "")
    ratio = lost[DEFAULT].over(lost[PEER])
    yield Figure(f"time lost, {DEFAULT.name} / {PEER.name}", ratio, "x", ("<=", 0.1))


def _saves(case: Case, job: Job, settings: Settings) -> list[Burst]:
    """Starts as a job does, with a restore and some steps, then saves once and in each round."""
    torch.cuda.empty_cache()  # or an earlier case's snapshot would be spare memory for this one
    with closing(case.saver(job, settings.directory / "run")) as saver:
        saver.restore()
        for _ in range(WARM_UP_STEPS):
            job.step()
        ballast = _fill(job.batch.device) if case.is_full else None
        bursts = Bursts(job, QUIET_STEPS)
        taken = [bursts.run(saver, saves=1)]
        taken += [bursts.run(saver, saves=1) for _ in settings.each_round()]
        del ballast
    return taken


def _fill(device: torch.device) -> torch.Tensor:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    return torch.empty(max(0, free - FREE_ON_A_FULL_DEVICE), dtype=torch.uint8, device=device)
