"""Training time lost by an Accelerate loop under FSDP2 on two ranks, beside `save_state`."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

import headrace as hr
from benchmarks.contest import Contest
from benchmarks.figure import Figure
from benchmarks.job import Job
from benchmarks.lockstep import RANKS
from benchmarks.pair import Pair, on_two_ranks
from benchmarks.rows.sharded import InStep
from benchmarks.saver import Headrace, Peer
from benchmarks.settings import Settings


class AccelerateJob(Job):
    """GPT-2 124M, fused AdamW, a scheduler and a shuffled loader, all prepared."""

    def __init__(self, pair: Pair, *, tiny: bool) -> None:
        whole = Job.gpt2(tiny=tiny)
        self.accelerator = _sharding_accelerator(pair.rank)
        samples: Any = torch.randint(int(whole.batch.max()), (10_000, whole.batch.shape[1]))
        self.model, self.optim, self.sched, loader = self.accelerator.prepare(
            whole.model,
            whole.optim,
            torch.optim.lr_scheduler.StepLR(whole.optim, 100),
            torch.utils.data.DataLoader(samples, shuffle=True),
        )
        self._batches = iter(loader)
        self.state = {"model": self.model, "optim": self.optim, "sched": self.sched}
        self.state |= {"data": loader, "rng": hr.torch.Rng()}
        self.savers_group = pair.gloo

    def backward(self) -> torch.Tensor:
        batch = next(self._batches)
        loss: torch.Tensor = self.model(batch, labels=batch).loss
        self.accelerator.backward(loss)
        return loss.detach()

    def update(self) -> None:
        super().update()
        self.sched.step()


def _sharding_accelerator(rank: int) -> Any:
    """Accelerate turns on FSDP2 only for GPUs, but its code for that runs on the host too."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    os.environ.update({name: str(each) for name, each in numbers.items()}, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # The group exists already.
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin
    return accelerator


class SaveState(Peer[AccelerateJob]):
    name = "accelerator.save_state"

    def save(self, step: int) -> None:
        self.start(step, {})

    def write(self, folder: Path, _state: dict[str, Any]) -> Callable[[], object]:
        self.job.accelerator.save_state(str(folder))
        return lambda: None


def measure(settings: Settings) -> Iterator[Figure]:
    return on_two_ranks(_measure, settings)


def _measure(pair: Pair, settings: Settings) -> Iterator[Figure]:
    job = AccelerateJob(pair, tiny=settings.tiny)
    with ExitStack() as stack:
        ours, stock = (
            InStep(stack.enter_context(closing(kind(job, settings.directory / kind.__name__))))
            for kind in (Headrace, SaveState)
        )
        contest = Contest("Accelerate, FSDP2", job, ours, [stock])
        yield from contest.first_saves([ours, stock])
        for index in pair.each_round(settings):
            contest.play([ours, stock, ours], index)

    yield from contest.results()
    yield contest.ratio(stock, ("<=", 0.1))
