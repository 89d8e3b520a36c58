"""Copies between the GPU and the host, on the host's clock: from the call to a usable result."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import headrace as hr
from benchmarks.disk import MIB
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure, Target
from benchmarks.gpu import Gpu
from benchmarks.settings import Settings
from benchmarks.timing import interleaved, timed


def large(settings: Settings) -> Iterator[Figure]:
    for mebibytes in (64, 256, 1024):
        yield from _one_large(settings, mebibytes)


def _one_large(settings: Settings, mebibytes: int) -> Iterator[Figure]:
    gpu = Gpu(settings.gpu)
    source = gpu.random(settings.size(mebibytes * MIB) // 4)
    pinned, back = gpu.pinned_like(source), torch.zeros_like(source)
    pageable = torch.zeros(source.shape)
    hr.offload(source, out=pinned).wait()
    hr.reload(pinned, gpu.device, out=back).wait()
    if not torch.equal(back, source):
        raise AssertionError("offload and reload changed the data")

    work: dict[str, Callable[[], object]] = {
        "bare copy out": lambda: pinned.copy_(source, non_blocking=True),
        "bare copy in": lambda: back.copy_(pinned, non_blocking=True),
        "offload(out=pinned)": lambda: hr.offload(source, out=pinned).result(),
        "offload": lambda: hr.offload(source).result(),
        "offload(out=pageable)": lambda: hr.offload(source, out=pageable).result(),
        "reload": lambda: hr.reload(pinned, gpu.device, out=back).wait(),
    }
    rivals = {name: partial(gpu.wall_seconds, call) for name, call in work.items()}
    times = interleaved(rivals, settings.part(0.5).each_round(), warm_up=2)

    for name, samples in times.items():
        speed = Estimate.median([source.nbytes / t / 1e9 for t in samples])
        yield Figure(f"{mebibytes} MiB, {name}", speed, "GB/s")
    for name, bare in [("offload(out=pinned)", "out"), ("offload", "out"), ("reload", "in")]:
        ratio = Estimate.paired_ratio(times[f"bare copy {bare}"], times[name])
        yield Figure(f"{mebibytes} MiB, {name}: speed / bare copy", ratio, "x", (">=", 0.97))


def urgent(settings: Settings) -> Iterator[Figure]:
    gpu = Gpu(settings.gpu)
    source, loss = gpu.random(settings.size(2048 * MIB) // 4), gpu.random()
    pinned = gpu.pinned_like(source)
    side = torch.cuda.Stream() if gpu.real else None
    whole_copy = gpu.wall_seconds(lambda: pinned.copy_(source, non_blocking=True))

    def bare() -> Callable[[], object]:
        with torch.cuda.stream(side):
            pinned.copy_(source, non_blocking=True)
        return gpu.synchronize

    def latency(start: Callable[[], Callable[[], object]]) -> float:
        wait = start()
        time.sleep(whole_copy / 4)
        seconds = timed(loss.item)
        wait()
        return seconds

    rivals = {
        "on an idle device": partial(latency, lambda: gpu.synchronize),
        "during a bare copy": partial(latency, bare),
        "during offload": partial(latency, lambda: hr.offload(source, out=pinned).wait),
    }
    times = interleaved(rivals, settings.each_round(), warm_up=1)
    for name, samples in times.items():
        target: Target | None = ("<=", 1000) if name == "during offload" else None
        yield Figure(f".item() {name}", Estimate.median([1e6 * t for t in samples]), "us", target)


def small(settings: Settings) -> Iterator[Figure]:
    for kibibytes in (1, 16):
        yield from _many_small(settings, kibibytes)


def _many_small(settings: Settings, kibibytes: int) -> Iterator[Figure]:
    gpu = Gpu(settings.gpu)
    tensors = [gpu.random(kibibytes * 256) for _ in range(1000)]
    if not torch.equal(torch.cat(hr.offload(tensors).result()), torch.cat(tensors).cpu()):
        raise AssertionError("offload changed the data")

    # Both make, and then drop, a host tensor for each of the thousand.
    work: dict[str, Callable[[], object]] = {
        "offload": lambda: hr.offload(tensors).result(),
        "loop": lambda: [tensor.to("cpu", non_blocking=True) for tensor in tensors],
    }
    rivals = {name: partial(gpu.wall_seconds, call) for name, call in work.items()}
    times = interleaved(rivals, settings.part(0.5).each_round(), warm_up=3)

    what = f"1,000 x {kibibytes} KiB"
    for name, samples in times.items():
        yield Figure(f"{what}, {name}", Estimate.median([1e3 * t for t in samples]), "ms")
    ratio = Estimate.paired_ratio(times["loop"], times["offload"])
    yield Figure(f"{what}, offload: speed / loop of .to", ratio, "x", (">=", 5))
