"""Lightning's Trainer with its run in a bucket of a real MinIO."""

import os
import signal
import sys

import pytest
import torch
from launch import launch
from lightning_jobs import BATCHES, Model, after_batch, contents, fit, fit_sharded, snapshot, steps
from loop_jobs import as_launched, whole
from support import assert_same

import headrace as hr
from headrace._base._paths import as_path
from headrace.lightning import ModelCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _on_an_empty_disk(tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    monkeypatch.chdir(disk)
    yield
    assert list(disk.iterdir()) == []


def names(url):
    return sorted(each.name for each in as_path("url", url).glob("*.ckpt"))


def train(rank, size, url, epochs, killed_at=None):
    def kill(trainer):
        if trainer.global_step == killed_at:  # a save has just begun
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    as_launched(rank, size)
    callbacks = ModelCheckpoint(url, save_last=True), after_batch(kill)
    resumed = fit_sharded(*callbacks, epochs=epochs, resume="last")
    assert str(resumed.ckpt_path) == f"{url}/last.ckpt"
    unbroken = fit_sharded(epochs=epochs, enable_checkpointing=False)
    assert_same(*(whole(each.model, each.optimizers[0]) for each in (resumed, unbroken)))


def test_a_killed_sharded_job_resumes_exactly_from_the_bucket(s3, tmp_path):
    arguments = {"backend": "gloo", "url": s3, "epochs": 5}
    # A fork of this process could not use the store's client.
    job = f"{__name__}:train"
    launch(job, 2, tmp_path, killed=(0, 1), killed_at=3 * BATCHES + 1, **arguments)
    launch(job, 2, tmp_path, **arguments)
    assert hr.lightning.load(f"{s3}/last.ckpt")["global_step"] == 5 * BATCHES


def test_the_best_and_last_names_work_as_on_a_disk(s3, monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", None)  # as without s3fs

    def trained(epochs):
        callback = ModelCheckpoint(s3, monitor="score", save_top_k=2, save_last=True)
        return callback, fit(callback, epochs=epochs, resume="last")

    trained(2)
    callback, trainer = trained(4)
    assert_same(snapshot(trainer), snapshot(fit(epochs=4, enable_checkpointing=False)))
    assert names(s3) == ["epoch=1-step=4.ckpt", "epoch=3-step=8.ckpt", "last.ckpt"]
    assert steps(s3) == [4, 8]
    best = Model.load_from_checkpoint(callback.best_model_path)
    assert_same(dict(best.state_dict()), dict(contents(f"{s3}/step-4")[0]))
    callback.to_yaml()
    assert "epoch=1-step=4.ckpt" in as_path("url", f"{s3}/best_k_models.yaml").read_text()

    trainer.save_checkpoint(f"{s3}/final.ckpt")
    assert_same(contents(f"{s3}/final.ckpt"), snapshot(trainer))
    trainer.strategy.remove_checkpoint(f"{s3}/final.ckpt")
    assert steps(s3) == [4, 8]
    with pytest.raises(hr.UsageError, match="this stock save cannot replace"):
        fit(enable_checkpointing=False).save_checkpoint(f"{s3}/last.ckpt")


def test_a_job_switches_from_a_stock_file_in_the_bucket(s3, objects, tmp_path):
    fit(ModelCheckpoint(tmp_path / "run"))
    torch.save(hr.lightning.load(tmp_path / "run"), tmp_path / "stock.ckpt")
    objects.put("last.ckpt", (tmp_path / "stock.ckpt").read_bytes())
    callback = ModelCheckpoint(s3, save_last=True, enable_version_counter=False)
    assert str(fit(callback, epochs=2, resume="last").ckpt_path) == f"{s3}/last.ckpt"
    assert hr.lightning.load(f"{s3}/last.ckpt")["global_step"] == 2 * BATCHES


def test_a_missing_bucket_is_no_first_run(s3):
    with pytest.raises(hr.StorageError):
        fit(ModelCheckpoint(s3.replace("//", "//no-such-")), resume="last")
