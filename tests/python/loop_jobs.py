"""Loops of Accelerate and Fabric in which everything draws random numbers."""

import contextlib
import dataclasses
import os
import random

import numpy as np
import pytest
import torch
from accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    DistributedType,
    FullyShardedDataParallelPlugin,
    PartialState,
)
from accelerate.state import AcceleratorState, GradientState
from launch import gathered
from lightning.fabric import Fabric
from lightning.fabric.accelerators import CUDAAccelerator
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from support import assert_same
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import headrace as hr

SOAK = bool(os.environ.get("HEADRACE_SOAK"))
SAMPLES = 19  # The last batch is short, and cannot be split evenly.


class Augmented(data.Dataset):
    def __init__(self):
        self.generator = None

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(3)
        draws = [random.random(), np.random.rand(), self.generator.random()]  # noqa: NPY002
        return torch.tensor([index / SAMPLES, *draws]) + torch.rand(4)


class Stream(data.IterableDataset):
    def __iter__(self):
        order = list(range(SAMPLES))
        random.shuffle(order)
        worker = data.get_worker_info()
        for index in order[worker.id :: worker.num_workers] if worker else order:
            yield torch.full((4,), index / SAMPLES) + random.random()


class ResumableStream(data.IterableDataset):
    """It goes on from one pass to the next."""

    def __init__(self):
        self.read = [0]

    def __iter__(self):
        while True:
            self.read[0] += 1
            if self.read[0] % (SAMPLES + 1) == 0:
                return
            yield torch.full((4,), self.read[0] / SAMPLES) + torch.rand(4)

    def state_dict(self):
        return {"read": self.read[0]}

    def load_state_dict(self, state):
        self.read[0] = state["read"]


class EagerSampler(data.Sampler):
    """It draws its order as it is asked for its iterator, and counts its epochs itself."""

    def __init__(self):
        self.passes = 0

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(SAMPLES).roll(self.passes).tolist())


@dataclasses.dataclass(frozen=True)
class Setting:
    library: str = "accelerate"
    dataset: type = Augmented
    stateful: bool = False
    torchdata: bool = False  # Whether the loader is torchdata's before it is prepared.
    workers: int = 0
    persistent: bool = False
    order: str = "global"
    accumulation: int = 1
    dispatch: bool | None = None
    split: bool = False
    device: str = "cpu"
    precision: str | None = None

    def __str__(self):
        changed = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        values = (getattr(self, name) for name in changed)
        return ",".join(
            f"{name}={getattr(value, '__name__', value)}"
            for name, value in zip(changed, values, strict=True)
        )

    def loader(self):
        options = {"num_workers": self.workers, "persistent_workers": self.persistent}
        options["pin_memory"] = self.device == "cuda"
        if self.workers:
            options["multiprocessing_context"] = "fork"
        if self.order == "eager":
            options["sampler"] = EagerSampler()
        elif self.dataset is Augmented:
            options["shuffle"] = True
        if self.order == "own":
            options["generator"] = torch.Generator().manual_seed(torch.initial_seed())
        is_torchdata = self.torchdata or (self.stateful and self.library == "fabric")
        kind = StatefulDataLoader if is_torchdata else data.DataLoader
        return kind(self.dataset(), batch_size=4 if self.split else 3, **options)


def seed(value):
    random.seed(value)
    np.random.seed(value)  # noqa: NPY002
    torch.manual_seed(value)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2))


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def new_accelerator(**options):
    forget_accelerators()
    return Accelerator(**{"cpu": True} | options)


def as_launched(rank, size, device="cpu"):
    """Sets the variables that a launcher would."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(each) for name, each in numbers.items()}, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # The group exists already.
    if device == "cuda":
        if size > torch.cuda.device_count():  # NCCL then takes the ranks for separate machines.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
            os.environ["NCCL_IB_DISABLE"] = "1"
        torch.cuda.set_device(rank % torch.cuda.device_count())


class SharedGpus(CUDAAccelerator):
    """Lets ranks share a GPU, if the machine has too few."""

    parse_devices = staticmethod(lambda count: count)

    @staticmethod
    def get_parallel_devices(count):
        return [torch.device("cuda", each % torch.cuda.device_count()) for each in range(count)]


def new_fabric(strategy="ddp", accelerator="cpu", **options):
    if not torch.distributed.is_initialized():
        return Fabric(accelerator=accelerator, devices=1, **options)
    ranks = torch.distributed.get_world_size()
    if accelerator == "cuda":
        accelerator = SharedGpus()
    fabric = Fabric(
        accelerator=accelerator,
        strategy=strategy,
        devices=ranks,
        plugins=LightningEnvironment(),
        **options,
    )
    fabric.launch()
    return fabric


class Loop:
    def __init__(self, setting, first_seed=0):
        seed(first_seed)
        self.setting, self.seen = setting, []
        model = network()
        optim = torch.optim.AdamW(model.parameters(), 0.1)
        sched = torch.optim.lr_scheduler.StepLR(optim, 3, 0.9)
        if setting.library == "fabric":
            self.fabric = new_fabric(accelerator=setting.device, precision=setting.precision)
            scaler = self.fabric.strategy.precision
            model, optim = self.fabric.setup(model, optim)
            loader = self.fabric.setup_dataloaders(setting.loader())
        else:
            config = DataLoaderConfiguration(
                split_batches=setting.split,
                dispatch_batches=setting.dispatch,
                use_seedable_sampler=setting.order == "seedable",
                use_stateful_dataloader=setting.stateful,
            )
            self.accelerator = new_accelerator(
                cpu=setting.device == "cpu",
                mixed_precision=setting.precision,
                dataloader_config=config,
                gradient_accumulation_steps=setting.accumulation,
            )
            scaler = self.accelerator.scaler
            prepared = self.accelerator.prepare(model, optim, sched, setting.loader())
            model, optim, sched, loader = prepared
        self.state = {"model": model, "optim": optim, "sched": sched, "data": loader}
        self.state |= {"scaler": scaler, "rng": hr.torch.Rng(), "epoch": 0, "batches": 0}

    def train_on(self, batch):
        model, optim, sched = (self.state[name] for name in ("model", "optim", "sched"))
        self.seen.append((self.state["epoch"], batch.clone()))
        self.state["batches"] += 1
        if self.setting.library == "fabric":
            phase = self.state["batches"] % self.setting.accumulation
            if phase == 1 % self.setting.accumulation:
                optim.zero_grad()
            with self.fabric.no_backward_sync(model, enabled=phase != 0):
                self.fabric.backward(model(batch).square().mean())
            if phase == 0:
                optim.step()
                sched.step()
        else:
            with self.accelerator.accumulate(model):
                self.accelerator.backward(model(batch).square().mean())
                optim.step()
                sched.step()
                optim.zero_grad()

    def run(self, epochs, at_each_chance=lambda: None):
        """The chances to save are at the start, after each batch, and after each epoch."""
        at_each_chance()
        while self.state["epoch"] < epochs:
            for batch in self.state["data"]:
                self.train_on(batch)
                at_each_chance()
            self.state["epoch"] += 1
            at_each_chance()
        return self

    def weights(self):
        return [each.detach().clone() for each in self.state["model"].parameters()]


def check_resumes(setting, folder, few=False, kind=Loop):
    """Resumes from each chance to save, in jobs that start from another seed.

    With `few`, it takes three around the end of the first epoch, and one in the second.
    """
    epochs = 3 if SOAK else 2
    with hr.Checkpointer(folder) as ckpt:
        unbroken, chances = kind(setting), []

        def save():
            ckpt.save(len(chances), unbroken.state)
            chances.append(len(unbroken.seen))

        unbroken.run(epochs, save)
        end = len(chances) // epochs
        for step in (end - 2, end - 1, end, end + 2) if few and not SOAK else range(len(chances)):
            resumed = kind(setting, first_seed=1 + step)
            ckpt.restore(resumed.state, step=step)
            resumed.run(epochs)
            assert_same(resumed.seen, unbroken.seen[chances[step] :], f"{setting}, step {step}")
            assert_same(resumed.weights(), unbroken.weights(), f"{setting}, step {step}")


def sharding_accelerator(device="cpu", **options):
    """Accelerate turns on FSDP2 only for several GPUs, though its code runs on any ranks."""
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="size_based_wrap")
    plugin.min_num_params = 1000
    accelerator = new_accelerator(cpu=device == "cpu", fsdp_plugin=plugin, **options)
    if device == "cpu" or accelerator.num_processes == 1:
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
    return accelerator


def wide_network():
    return nn.Sequential(nn.Linear(4, 255), nn.Tanh(), nn.Linear(255, 255), nn.Linear(255, 2))


def shard(model, mesh):
    for each in (*(m for m in model.modules() if isinstance(m, nn.Linear)), model):
        fully_shard(each, mesh=mesh["data_parallel"])
    return model


def sharded_state(library, device="cpu", first_seed=0):
    """Gives a state under FSDP2, and the library's `backward`."""
    seed(first_seed)
    ranks = torch.distributed.get_world_size()
    loader = data.DataLoader(torch.arange(96.0).reshape(24, 4) / 96, batch_size=2, shuffle=True)
    if library == "fabric":
        strategy = ModelParallelStrategy(shard, data_parallel_size=ranks, tensor_parallel_size=1)
        owner = new_fabric(strategy, device)
        model = owner.setup(wide_network())
        optim = owner.setup_optimizers(torch.optim.AdamW(model.parameters()))
        loader = owner.setup_dataloaders(loader)
    else:
        config = DataLoaderConfiguration(use_seedable_sampler=True)
        owner, model = sharding_accelerator(device, dataloader_config=config), wide_network()
        model, optim, loader = owner.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    return {"model": model, "optim": optim, "data": loader, "rng": hr.torch.Rng()}, owner


def whole(model, optimizer):
    """The weights and moments on the host. Every rank calls it."""
    tensors = [
        each
        for parameter in model.parameters()
        for each in (parameter, *dict(sorted(optimizer.state[parameter].items())).values())
    ]
    return [
        (each.full_tensor() if isinstance(each, DTensor) else each).detach().cpu().clone()
        for each in tensors
    ]


def train_sharded(state, owner, stop=None):
    """Trains to the end of the epoch. It calls `stop` after the second batch."""
    seen = []
    for batch in state["data"]:
        seen.append(batch.cpu())
        state["optim"].zero_grad()
        owner.backward(state["model"](batch).square().mean())
        state["optim"].step()
        if len(seen) == 2 and stop:
            stop()
    return seen


def save_sharded(rank, size, folder, library, device="cpu"):
    as_launched(rank, size, device)
    state, owner = sharded_state(library, device)
    assert all(isinstance(each, DTensor) for each in state["model"].parameters())
    with hr.Checkpointer(folder / "run") as ckpt:

        def save():
            torch.save(whole(state["model"], state["optim"]), folder / f"saved-{rank}.pt")
            with no_gathering():
                ckpt.save(2, state)

        seen = train_sharded(state, owner, save)
        torch.save(seen, folder / f"seen-{rank}.pt")
        resumed, owner = sharded_state(library, device, first_seed=1)
        assert ckpt.restore(resumed) == 2
    assert_same(train_sharded(resumed, owner), seen[2:])
    assert_same(whole(resumed["model"], resumed["optim"]), whole(state["model"], state["optim"]))


def resume_resized(rank, size, folder, library, device="cpu"):
    as_launched(rank, size, device)
    state, owner = sharded_state(library, device, first_seed=0)
    with hr.Checkpointer(folder / "run") as ckpt:
        with pytest.raises(hr.MismatchError, match="data"):
            ckpt.restore(state)
        assert ckpt.restore(state, per_rank={"data": "first"}) == 2
    assert_same(whole(state["model"], state["optim"]), torch.load(folder / "saved-0.pt"))
    before = [torch.cat(torch.load(each)[:2]) for each in folder.glob("seen-*.pt")]
    after = gathered(torch.cat(train_sharded(state, owner)))
    if 2 * len(before) % size == 0:  # The epoch then has each sample once.
        assert torch.cat(before + after)[:, 0].mul(24).round().sort()[0].tolist() == [*range(24)]


@contextlib.contextmanager
def no_gathering():
    with CommDebugMode() as collectives:
        yield
    assert collectives.get_total_counts() == 0
