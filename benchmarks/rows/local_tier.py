"""GPT-2 124M with AdamW on MinIO, with and without a local tier. Both use the same disk."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import headrace as hr
from benchmarks import disk
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.job import Job
from benchmarks.s3.server import BUCKET, minio
from benchmarks.settings import Settings
from benchmarks.timing import interleaved, timed

TIER, DIRECT = "with a local tier", "straight"


def measure(settings: Settings) -> Iterator[Figure]:
    job = Job.gpt2(tiny=settings.tiny)
    job.step()
    local = settings.directory / "local"
    with minio(settings.directory):
        yield from _saves(job, local, settings.part(0.65))
        yield from _restores(job, local, settings)


def _checkpointer(who: str, local: Path) -> hr.Checkpointer:
    if who == TIER:
        return hr.Checkpointer(f"s3://{BUCKET}/tiered", keep=1, local=local)
    return hr.Checkpointer(f"s3://{BUCKET}/straight", keep=1)


def _saves(job: Job, local: Path, settings: Settings) -> Iterator[Figure]:
    steps = itertools.count()
    until_stored: dict[str, list[float]] = defaultdict(list)
    processor: dict[str, list[float]] = defaultdict(list)

    def commit(who: str, checkpointer: hr.Checkpointer) -> float:
        start = time.process_time()
        seconds = timed(lambda: checkpointer.save(next(steps), job.state).wait())
        until_stored[who].append(seconds + timed(checkpointer.wait))
        processor[who].append(time.process_time() - start)
        return seconds

    with _checkpointer(TIER, local) as tiered, _checkpointer(DIRECT, local) as straight:
        rivals = {TIER: partial(commit, TIER, tiered), DIRECT: partial(commit, DIRECT, straight)}
        times = interleaved(rivals, settings.each_round(), warm_up=1)
    yield from _compared("commit", times)
    for who in times:
        yield Figure(f"until `wait` returns, {who}", Estimate.median(until_stored[who][1:]), "s")
        yield Figure(
            f"the client's processor time, {who}", Estimate.median(processor[who][1:]), "s"
        )


def _restores(job: Job, local: Path, settings: Settings) -> Iterator[Figure]:
    saved = job.fingerprint()

    def restore(who: str) -> float:
        for tensor in job.tensors():
            tensor.zero_()
        disk.evict(local)
        seconds = timed(lambda: _checkpointer(who, local).restore(job.state))
        if job.fingerprint() != saved:
            raise AssertionError(f"the restore {who} gave another state than was saved")
        return seconds

    rivals = {who: partial(restore, who) for who in (TIER, DIRECT)}
    yield from _compared("restore", interleaved(rivals, settings.each_round()))


def _compared(what: str, times: dict[str, list[float]]) -> Iterator[Figure]:
    yield from (Figure(f"{what}, {who}", Estimate.median(times[who]), "s") for who in times)
    ratio = Estimate.paired_ratio(times[DIRECT], times[TIER])
    yield Figure(f"{what}: speed {TIER} / {DIRECT}", ratio, "x", (">=", 1))
