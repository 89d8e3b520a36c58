"""Incremental saves of jobs with LoRA adapters, beside full saves of the same jobs."""

import itertools
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

import headrace as hr
from benchmarks.bursts import Bursts
from benchmarks.disk import CORES
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.job import Job
from benchmarks.s3 import server
from benchmarks.saver import Headrace
from benchmarks.settings import Settings, rotated
from benchmarks.timing import interleaved, timed

# Each version of a tensor is written twice, and the first save cannot know which will change.
WARM_UP_SAVES = 4
# The check of reused files follows a commit, and must not slow the rival's next sample.
REST_SECONDS = 0.1


def _with_lora(job: Job, targets: list[str]) -> Job:
    config = peft.LoraConfig(r=8, target_modules=targets, fan_in_fan_out="c_attn" in targets)
    return Job(peft.get_peft_model(job.model, config), job.batch)


def _distilgpt2(*, tiny: bool) -> Job:
    if tiny:
        return _with_lora(Job.gpt2(tiny=True), ["c_attn"])
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return _with_lora(Job(model, torch.randint(model.config.vocab_size, (1, 32))), ["c_attn"])


def _trained_bytes(job: Job) -> int:
    """Of the adapters and of their optimizer state."""
    frozen = (each for each in job.model.parameters() if not each.requires_grad)
    return job.nbytes() - sum(each.nbytes for each in frozen)


def _bytes_written() -> int:
    """The kernel's count of what this process has passed to calls that write."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["wchar"])


class _Rival:
    def __init__(self, job: Job, folder: str, *, incremental: bool) -> None:
        self._job = job
        self._checkpointer = hr.Checkpointer(folder, keep=2, incremental=incremental)
        self._steps = itertools.count()
        self.written: list[int] = []

    def __call__(self) -> float:
        self._job.step()
        before = _bytes_written()
        seconds = timed(lambda: self._checkpointer.save(next(self._steps), self._job.state).wait())
        self._checkpointer.wait()
        self.written.append(_bytes_written() - before)
        time.sleep(REST_SECONDS)
        return seconds

    def close(self) -> None:
        self._checkpointer.close()


def _durable(job: Job, place: str, settings: Settings) -> tuple[list[Figure], list[int]]:
    """Returns the times to the commit, and the bytes of the steady incremental saves."""
    with (
        closing(_Rival(job, f"{place}/full", incremental=False)) as full,
        closing(_Rival(job, f"{place}/incremental", incremental=True)) as ours,
    ):
        rivals = {"full": full, "incremental": ours}
        times = interleaved(rivals, settings.each_round(), warm_up=WARM_UP_SAVES)
    figures = [
        Figure(f"{name} save to durable", Estimate.median([1e3 * t for t in samples]), "ms")
        for name, samples in times.items()
    ]
    ratio = Estimate.paired_ratio(times["full"], times["incremental"])
    figures.append(Figure("save to durable, full / incremental", ratio, "x", (">=", 10)))
    return figures, ours.written[WARM_UP_SAVES:]


def on_disk(settings: Settings) -> Iterator[Figure]:
    job = _distilgpt2(tiny=settings.tiny)
    figures, written = _durable(job, str(settings.directory), settings)
    trained = _trained_bytes(job)
    yield Figure("state", Estimate(job.nbytes() / 1e6), "MB")
    yield Figure("trained state", Estimate(trained / 1e6), "MB")
    yield Figure("most written by a steady save", Estimate(max(written) / 1e6), "MB")
    yield Figure("written / trained state", Estimate(max(written) / trained), "x", ("<=", 2))
    yield from figures
    # No save that decides by content can be faster than this.
    torch.set_num_threads(CORES)
    memory = torch.ones(job.nbytes() // 4)
    reads = [1e3 * timed(memory.sum) for _ in range(5)]
    yield Figure("one read of as much memory, on all cores", Estimate.median(reads), "ms")


def on_store(settings: Settings) -> Iterator[Figure]:
    job = _distilgpt2(tiny=settings.tiny)
    with server.minio(settings.directory):
        yield from _durable(job, f"s3://{server.BUCKET}/lora", settings)[0]


def on_gpu(settings: Settings) -> Iterator[Figure]:
    job = _with_lora(Job.llama(settings.gpu, tiny=settings.tiny), ["q_proj", "v_proj"])
    job.batch = job.batch[:2]
    bursts = Bursts(job, quiet_steps=4)
    with (
        closing(Headrace(job, settings.directory / "full")) as full,
        closing(Headrace(job, settings.directory / "incremental", incremental=True)) as ours,
    ):
        rivals = {"full": full, "incremental": ours}
        for saver, saves in ((full, 1), (ours, WARM_UP_SAVES)):
            saver.restore()
            bursts.run(saver, saves)
        lost: dict[str, list[float]] = {name: [] for name in rivals}
        durable: dict[str, list[float]] = {name: [] for name in rivals}
        for index in settings.each_round():
            for name in rotated(list(rivals), index):
                lost[name].append(1e3 * bursts.run(rivals[name], saves=1).lost_per_save)
                durable[name].append(1e3 * rivals[name].latest.stats().seconds)
    yield Figure("state", Estimate(job.nbytes() / 1e9), "GB")
    for name in rivals:
        yield Figure(f"{name}: lost per checkpoint", Estimate.mean(lost[name]), "ms")
        yield Figure(f"{name}: save to durable", Estimate.median(durable[name]), "ms")
    ratio = Estimate.mean(lost["incremental"]).over(Estimate.mean(lost["full"]))
    yield Figure("time lost, incremental / full", ratio, "x", ("<=", 1))
