"""GPT-2 124M with AdamW on MinIO, which runs on loopback and shares the cores."""

import gc
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import headrace as hr
from benchmarks import object_savers
from benchmarks.contest import Contest
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.job import Job
from benchmarks.object_savers import PATTERNS, PEERS, DcpInBucket, url_of
from benchmarks.process import keep_freed_memory
from benchmarks.s3.proxy import Proxy
from benchmarks.s3.server import minio
from benchmarks.saver import Headrace
from benchmarks.settings import Settings
from benchmarks.timing import interleaved, timed

ADDED_LATENCY = 0.05  # about what S3 takes to send its first byte


def lost(settings: Settings) -> Iterator[Figure]:
    keep_freed_memory()
    torch.set_num_threads(1)
    job = Job.gpt2(tiny=settings.tiny)
    with minio(settings.directory, yields=True), ExitStack() as stack:
        folder = settings.directory / "headrace"
        ours = stack.enter_context(closing(Headrace(job, folder, url=url_of(folder))))
        peers = [
            stack.enter_context(closing(kind(job, settings.directory / kind.__name__)))
            for kind in PEERS
        ]
        contest = Contest("MinIO", job, ours, peers, saves_in_a_burst=1)
        yield from contest.first_saves([ours, *peers])
        for index in settings.each_round():
            contest.play([ours, peers[0], ours, peers[1]], index)

    yield from contest.results()
    best = min(peers, key=lambda peer: contest.lost(peer).value)
    yield from (contest.ratio(peer, ("<=", 0.25) if peer is best else None) for peer in peers)


def durable(settings: Settings) -> Iterator[Figure]:
    keep_freed_memory()
    job = Job.gpt2(tiny=settings.tiny)
    job.step()
    data, steps = object_savers.random_bytes(job.nbytes()), itertools.count()
    folder = settings.directory / "peer"

    with (
        minio(settings.directory),
        hr.Checkpointer(url_of(settings.directory / "run"), keep=1) as ours,
    ):
        rivals: dict[str, Callable[[], object]] = {
            "headrace": lambda: ours.save(next(steps), job.state).wait(),
            **{kind.name: partial(_save_with_dcp, kind, job, folder) for kind in PEERS},
            **{_bare(*p): partial(object_savers.bare_put, folder, data, *p) for p in PATTERNS},
        }

        def delete_old() -> None:
            ours.wait()
            object_savers.delete(folder)

        yield Figure("first save to MinIO", Estimate(timed(rivals["headrace"])), "s")
        rivals["headrace"]()  # The second save still adds staging memory.
        delete_old()
        yield from _race("save to MinIO", rivals, settings, lambda _: delete_old())


def restore(settings: Settings) -> Iterator[Figure]:
    keep_freed_memory()
    job = Job.gpt2(tiny=settings.tiny)
    job.step()
    saved = job.fingerprint()
    run, folder = settings.directory / "run", settings.directory / "peer"

    def check_and_clear(who: str) -> None:
        if not who.startswith("obstore"):
            if job.fingerprint() != saved:
                raise AssertionError(f"{who} restored another state than was saved")
            for tensor in job.tensors():
                tensor.zero_()

    def load_ours() -> None:
        with hr.Checkpointer(url_of(run)) as checkpointer:
            checkpointer.restore(job.state)

    with minio(settings.directory):
        with hr.Checkpointer(url_of(run)) as checkpointer:
            checkpointer.save(0, job.state)
        _save_with_dcp(PEERS[0], job, folder)
        check_and_clear("nobody")
        rivals: dict[str, Callable[[], object]] = {
            "headrace": load_ours,
            **{_bare(*p): partial(object_savers.bare_get, run, *p) for p in PATTERNS},
        }
        object_savers.bare_get(run, *PATTERNS[0])  # The server is slower at the first read.
        object_savers.bare_get(folder, *PATTERNS[0])
        peers = {kind.name: partial(_load_with_dcp, kind, job, folder) for kind in PEERS}
        yield from _race("restore from MinIO", rivals | peers, settings.part(0.65), check_and_clear)
        with Proxy() as proxy:
            proxy.latency = ADDED_LATENCY
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
            what = f"restore with {1e3 * ADDED_LATENCY:g} ms added"
            yield from _race(what, rivals, settings, check_and_clear, has_processor_times=False)


def _bare(requests: int, size: int) -> str:
    return f"obstore, {requests} x {size >> 20} MiB"


def _save_with_dcp(kind: type[DcpInBucket], job: Job, folder: Path) -> None:
    model, optim = get_state_dict(job.model, job.optim)
    dcp.save({"model": model, "optim": optim}, storage_writer=kind.writer(folder), no_dist=True)


def _load_with_dcp(kind: type[DcpInBucket], job: Job, folder: Path) -> None:
    model, optim = get_state_dict(job.model, job.optim)
    dcp.load({"model": model, "optim": optim}, storage_reader=kind.reader(folder), no_dist=True)
    set_state_dict(job.model, job.optim, model_state_dict=model, optim_state_dict=optim)


def _race(
    what: str,
    rivals: Mapping[str, Callable[[], object]],
    settings: Settings,
    afterwards: Callable[[str], None],
    *,
    has_processor_times: bool = True,  # A proxy's threads would count as the client's.
) -> Iterator[Figure]:
    processor: dict[str, list[float]] = defaultdict(list)

    def sample(who: str) -> float:
        gc.collect()
        start = time.process_time()
        seconds = timed(rivals[who])
        processor[who].append(time.process_time() - start)
        afterwards(who)
        return seconds

    times = interleaved({who: partial(sample, who) for who in rivals}, settings.each_round())
    for who, samples in times.items():
        yield Figure(f"{what}, {who}", Estimate.median(samples), "s")
        if has_processor_times:
            used = Estimate.median(processor[who])
            yield Figure(f"{what}, {who}: the client's processor time", used, "s")
    bare = min((_bare(*p) for p in PATTERNS), key=lambda who: Estimate.median(times[who]).value)
    for who in [bare, *(kind.name for kind in PEERS if kind.name in times)]:
        ratio = Estimate.paired_ratio(times[who], times["headrace"])
        yield Figure(f"{what}: speed / {who}", ratio, "x", (">=", 0.9 if who == bare else 1))
