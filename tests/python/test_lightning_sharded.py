"""Lightning's Trainer under ModelParallelStrategy."""

import os
import signal

import pytest
import torch
from lightning_jobs import (
    BATCHES,
    Model,
    Stock,
    after_batch,
    contents,
    fit,
    fit_sharded,
    names,
    steps,
)
from loop_jobs import as_launched, whole
from support import HAS_GUARDS, assert_same, watch_guards
from trainers import launch_forks

import headrace as hr
from headrace.lightning import ModelCheckpoint
from headrace.torch._state import _write_guard

pytestmark = pytest.mark.filterwarnings("ignore")


def tensors(trainer):
    return whole(trainer.lightning_module, trainer.optimizers[0])


def train_until_killed(rank, size, folder, device):
    as_launched(rank, size, device)

    def kill(trainer):
        if trainer.global_step == 3 * BATCHES + 1:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    # The job starts with the stock callback, whose folders ours then replaces.
    stock = Stock(folder / "run", save_last=True)
    fit_sharded(stock, epochs=1, device=device)
    callbacks = ModelCheckpoint(folder / "run", save_last=True), after_batch(kill)
    fit_sharded(*callbacks, epochs=5, resume="last", device=device)


def resume_and_compare(rank, size, folder, device):
    as_launched(rank, size, device)
    run = folder / "run"
    unbroken = tensors(fit_sharded(Stock(folder / "unbroken"), epochs=5, device=device))
    _write_guard.SMALLEST_BYTES //= 4
    guards = watch_guards(pytest.MonkeyPatch())
    callbacks = (
        ModelCheckpoint(run, save_last=True),
        ModelCheckpoint(folder / "best", monitor="score", save_last="link"),
    )
    resumed = fit_sharded(*callbacks, epochs=5, resume="last", device=device)
    assert resumed.ckpt_path == str(run / "last.ckpt")
    assert_same(tensors(resumed), unbroken)
    assert device == "cuda" or set(guards) == {HAS_GUARDS}
    resumed.save_checkpoint(folder / "final.ckpt")
    resumed.save_checkpoint(folder / "gone.ckpt")
    resumed.strategy.remove_checkpoint(folder / "gone.ckpt")
    torch.save(unbroken, folder / f"unbroken-{rank}.pt")
    with pytest.raises(hr.UsageError, match="this stock save cannot replace"):
        fit_sharded(Stock(run, "last", enable_version_counter=False), device=device)


def resume_on_other_ranks(rank, size, folder, device):
    as_launched(rank, size, device)
    for name, saved in [("final.ckpt", "unbroken-0.pt"), ("unsharded", "unsharded.pt")]:
        options = {"epochs": 5, "resume": folder / name, "device": device}
        resumed = fit_sharded(ModelCheckpoint(folder / "more"), **options)
        assert resumed.global_step == 5 * BATCHES
        assert_same(tensors(resumed), torch.load(folder / saved))


def check_resumes(folder, backend, device, ranks, other_ranks):
    arguments = {"folder": folder, "backend": backend, "device": device}
    launch_forks(train_until_killed, ranks, killed=range(ranks), **arguments)
    launch_forks(resume_and_compare, ranks, **arguments)
    assert names(folder / "run")[-2:] == [f"epoch=4-step={5 * BATCHES}.ckpt", "last.ckpt"]
    assert all((folder / "run" / each).is_symlink() for each in names(folder / "run"))
    assert names(folder / "best") == [f"epoch=3-step={4 * BATCHES}.ckpt", "last.ckpt"]
    assert steps(folder) == [5 * BATCHES]

    plain = fit(ModelCheckpoint(folder / "plain"), epochs=5, resume=folder / "final.ckpt")
    assert_same(tensors(plain), torch.load(folder / "unbroken-0.pt"))
    assert list(contents(folder / "final.ckpt")[0]) == list(Model().state_dict())
    unsharded = fit(ModelCheckpoint(folder / "unsharded"), epochs=5)
    torch.save(tensors(unsharded), folder / "unsharded.pt")
    launch_forks(resume_on_other_ranks, other_ranks, **arguments)


def test_a_killed_job_resumes_exactly_and_on_other_ranks(tmp_path):
    check_resumes(tmp_path, "gloo", "cpu", 2, 3 if os.environ.get("HEADRACE_SOAK") else 1)
