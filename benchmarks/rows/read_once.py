"""A restore of replicated state, beside the same ranks each restoring alone."""

import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import headrace as hr
from benchmarks import disk
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure, Target
from benchmarks.pair import Pair
from benchmarks.settings import Settings
from benchmarks.timing import interleaved

TENSORS, ELEMENTS = 64, 4 << 20


def measure(settings: Settings) -> Iterator[Figure]:
    torch.manual_seed(0)
    with hr.Checkpointer(settings.directory / "run") as checkpointer:
        checkpointer.save(0, _state(torch.rand, settings))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for ranks, share in ((2, 0.4), (4, 1)):
        with ProcessPoolExecutor(ranks, context) as pool:
            figures, *_ = pool.map(partial(_be_rank, settings.part(share), ranks), range(ranks))
        yield from figures


def _state(make: Callable[[int], torch.Tensor], settings: Settings) -> dict[str, torch.Tensor]:
    return {f"w{index}": make(settings.size(ELEMENTS)) for index in range(TENSORS)}


def _bytes_from_disk() -> int:
    return int(
        re.findall(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[0]
    )


def _be_rank(settings: Settings, ranks: int, rank: int) -> list[Figure]:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{settings.directory}/store-{ranks}"
    dist.init_process_group("headrace", store, rank=rank, world_size=ranks)
    job, run = Pair(rank, dist.group.WORLD, None), settings.directory / "run"
    state = _state(torch.ones, settings)
    readers = {"together": hr.Checkpointer(run), "alone": hr.Checkpointer(run, distributed=False)}
    restores = {name: partial(each.restore, state) for name, each in readers.items()}

    figures = []
    cases: list[tuple[str, Callable[[Path], None], Target | None, float]] = [
        ("the page cache", disk.cache, None, 0.3),
        ("a cold disk", disk.evict, (">=", 1), 1),
    ]
    for source, prepare, target, share in cases:
        prepare(run)
        rivals = {name: partial(job.seconds, each) for name, each in restores.items()}
        times = interleaved(rivals, job.each_round(settings.part(share), least=3), warm_up=1)
        what = f"{ranks} ranks from {source}"
        figures += [Figure(f"{what}, {who}", Estimate.median(times[who]), "s") for who in times]
        ratio = Estimate.paired_ratio(times["alone"], times["together"])
        figures.append(Figure(f"{what}: speed / each alone", ratio, "x", target))

    before = _bytes_from_disk()
    restores["together"]()
    read = torch.tensor(_bytes_from_disk() - before)
    dist.all_reduce(read)
    share_read = Estimate(int(read) / disk.bytes_in(run))
    figures.append(Figure(f"{ranks} ranks: bytes read / stored", share_read, "x", ("<=", 1.01)))
    dist.destroy_process_group()
    return figures
