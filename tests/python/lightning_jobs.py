"""A small Lightning job, and what it leaves."""

import copy

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.distributed.fsdp import FSDPModule, fully_shard

import headrace as hr

Stock = pl.callbacks.ModelCheckpoint
SCORES = [3.0, 1.0, 4.0, 2.0, 5.0, 0.5]
BATCHES = 2


class Model(pl.LightningModule):
    """Its first weight is large enough to be guarded."""

    def __init__(self, lr=0.01, extra=None):  # noqa: ARG002 (Lightning reads the frame)
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(128, 128), torch.nn.BatchNorm1d(128), torch.nn.Linear(128, 1)
        )

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch])
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("output", self.net(batch).sum())

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def batches(seed=0):
    data = torch.randn(BATCHES, 4, 128, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.DataLoader(data, batch_size=None)


def trainer_with(*callbacks, epochs=1, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        callbacks=list(callbacks),
        max_epochs=epochs,
        **{"accelerator": "cpu", "limit_val_batches": 0} | quiet | options,
    )


def fit(*callbacks, model=None, resume=None, **options):
    trainer = trainer_with(*callbacks, **options)
    trainer.fit(model or Model(), batches(trainer.global_rank), ckpt_path=resume)
    return trainer


def after_batch(action):
    return pl.callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: action(trainer))


def snapshot(trainer):
    moments = trainer.optimizers[0].state_dict()["state"]
    return copy.deepcopy((trainer.lightning_module.state_dict(), moments))


def contents(path):
    checkpoint = hr.lightning.load(path)
    return checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"]


def names(run):
    return sorted(str(path.relative_to(run)) for path in run.rglob("*.ckpt"))


def steps(run):
    return hr.Checkpointer(run, distributed=False).steps()


class ShardedModel(Model):
    def configure_model(self):
        if not isinstance(self.net, FSDPModule):
            for each in (self.net[0], self.net):
                fully_shard(each, mesh=self.device_mesh["data_parallel"])


def fit_sharded(*callbacks, resume=None, device="cpu", **options):
    """Runs on the ranks of the default process group."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    trainer = trainer_with(
        *callbacks,
        strategy=pl.strategies.ModelParallelStrategy(size, 1),
        plugins=LightningEnvironment(),
        accelerator=SharedGpus() if device == "cuda" else device,
        devices=size,
        use_distributed_sampler=False,
        **options,
    )
    trainer.fit(ShardedModel(), batches(rank), ckpt_path=resume)
    return trainer


class SharedGpus(pl.accelerators.CUDAAccelerator):
    """Lets ranks share a GPU, if the machine has too few."""

    parse_devices = staticmethod(lambda count: count)

    @staticmethod
    def get_parallel_devices(count):
        return [torch.device("cuda", each % torch.cuda.device_count()) for each in range(count)]
