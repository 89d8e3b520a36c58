"""`restore` beside `dcp.load`, each time in a new process.

The timer starts with the modules imported and the model and optimizer built, and stops when they
hold the checkpoint. For DCP that is its documented recipe: `get_state_dict`, `load` and
`set_state_dict`. In a *resume* the optimizer is fresh, so its state is allocated on the clock; in a
*fill* every tensor is already there.
"""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import headrace as hr
from benchmarks import disk
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.gpu import Gpu
from benchmarks.job import Job
from benchmarks.process import in_new_process
from benchmarks.savers import DCP_THREADS, dcp_ranks
from benchmarks.settings import Settings
from benchmarks.timing import interleaved, timed

CASES = ("fill", "resume")


def on_host(settings: Settings) -> Iterator[Figure]:
    stored = Stored.write(partial(Job.gpt2, tiny=settings.tiny), settings.directory)
    yield from _from_cache(stored, settings)
    yield from _from_disk(stored, settings)


def on_gpu(settings: Settings) -> Iterator[Figure]:
    build = partial(Job.llama, settings.gpu, layers=4, tiny=settings.tiny)  # 4.2 GB
    stored = Stored.write(build, settings.directory)
    torch.cuda.empty_cache()
    # A process with CUDA takes long to start, so it times both cases: first the resume.
    times: dict[str, list[float]] = {f"{who} {case}": [] for who in LOADERS for case in CASES}
    for _ in settings.each_round():
        for who in LOADERS:
            disk.cache(stored.directory / who)
            both = in_new_process(partial(stored.load, who, "resume", "fill"), cuda=True)
            for case, seconds in both.items():
                times[f"{who} {case}"].append(seconds)
                yield Figure(f"restore to the GPU, {case}, {who}", Estimate(seconds), "s")
    for case in CASES:
        ratio = Estimate.paired_ratio(times[f"dcp {case}"], times[f"headrace {case}"])
        yield Figure(f"restore to the GPU, {case}: speed / dcp.load", ratio, "x", (">=", 2))


def _load_ours(job: Job, folder: Path) -> None:
    with hr.Checkpointer(folder) as checkpointer:
        checkpointer.restore(job.state)


def _load_dcp(job: Job, folder: Path) -> None:
    model, optim = get_state_dict(job.model, job.optim)
    state = {"model": model, "optim": optim}
    dcp.load(state, checkpoint_id=folder, **dcp_ranks(job))
    set_state_dict(job.model, job.optim, model_state_dict=model, optim_state_dict=optim)


LOADERS = {"headrace": _load_ours, "dcp": _load_dcp}


@dataclass(frozen=True)
class Stored:
    """One state, stored by each of the rivals."""

    build: Callable[[], Job]
    directory: Path
    fingerprint: list[int]

    @classmethod
    def write(cls, build: Callable[[], Job], directory: Path) -> "Stored":
        job = build()
        job.step()
        with hr.Checkpointer(directory / "headrace") as checkpointer:
            checkpointer.save(0, job.state)
        model, optim = get_state_dict(job.model, job.optim)
        writer = dcp.FileSystemWriter(directory / "dcp", thread_count=DCP_THREADS)
        dcp.save({"model": model, "optim": optim}, storage_writer=writer, **dcp_ranks(job))
        return cls(build, directory, job.fingerprint())

    def load(self, who: str, *cases: str) -> dict[str, float]:
        job = self.build()
        device = Gpu(str(job.batch.device))
        times = {}
        for case in cases:
            if case == "fill":
                get_state_dict(job.model, job.optim)  # makes the optimizer's state
                for tensor in job.tensors():
                    tensor.zero_()
            gc.collect()  # or a collection of all that was imported may fall on the clock
            times[case] = device.wall_seconds(partial(LOADERS[who], job, self.directory / who))
            if job.fingerprint() != self.fingerprint:
                raise AssertionError(f"{who} restored another state than it saved")
        return times

    def sample(self, who: str, case: str, prepare: Callable[[Path], None]) -> float:
        prepare(self.directory / who)
        return in_new_process(partial(self.load, who, case))[case]


def _from_cache(stored: Stored, settings: Settings) -> Iterator[Figure]:
    rivals = {
        f"{case}, {who}": partial(stored.sample, who, case, disk.cache)
        for case in CASES
        for who in LOADERS
    }
    times = interleaved(rivals, settings.part(0.65).each_round())
    for name, samples in times.items():
        yield Figure(f"restore from the page cache, {name}", Estimate.median(samples), "s")
    for case in CASES:
        ratio = Estimate.paired_ratio(times[f"{case}, dcp"], times[f"{case}, headrace"])
        yield Figure(
            f"restore from the page cache, {case}: speed / dcp.load", ratio, "x", (">=", 2)
        )


def _from_disk(stored: Stored, settings: Settings) -> Iterator[Figure]:
    folder = stored.directory / "headrace"
    nbytes = disk.bytes_in(folder)
    raw = disk.RawDisk(nbytes)
    disk.evict(folder)
    patterns = {str(p): partial(timed, partial(raw.read, folder, *p)) for p in disk.PATTERNS}
    ours = {case: partial(stored.sample, "headrace", case, disk.evict) for case in CASES}
    times = interleaved({**ours, **patterns}, settings.each_round())

    best = min((times[name] for name in patterns), key=lambda t: Estimate.median(t).value)
    yield Figure("raw read", Estimate.median([nbytes / t / 1e9 for t in best]), "GB/s")
    for case in CASES:
        what = f"restore from a cold disk, {case}"
        yield Figure(what, Estimate.median(times[case]), "s")
        ratio = Estimate.paired_ratio(best, times[case])
        yield Figure(f"{what}: speed / raw read", ratio, "x", (">=", 0.9))
