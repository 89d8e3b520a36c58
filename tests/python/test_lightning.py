"""The callback in a job: it does as the stock one, and training does not wait for it."""

import importlib
import os
import runpy
import signal
import sys
from pathlib import Path

import launch
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning_jobs import (
    BATCHES,
    Model,
    Stock,
    after_batch,
    batches,
    contents,
    fit,
    names,
    snapshot,
    trainer_with,
)
from support import HAS_GUARDS, assert_same, watch_guards, watch_staging
from trainers import launch_forks

import headrace as hr
from headrace.lightning import ModelCheckpoint, _package

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"monitor": "score", "save_top_k": 2, "save_last": True},
        {"monitor": "score", "save_top_k": 2, "save_last": "link", "filename": "best"},
        {"monitor": "score", "save_last": True, "filename": "{epoch}/{score}"},
        {"save_top_k": -1, "every_n_train_steps": 1, "filename": "{epoch}", "save_last": "link"},
        {"save_top_k": 0, "save_last": True, "save_weights_only": True},
    ],
    ids=str,
)
def test_names_and_contents_are_those_of_the_stock_callback(tmp_path, options):
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    for _ in range(2):  # the second job gets versioned names
        fit(ModelCheckpoint(ours, **options), epochs=4)
        fit(Stock(stock, **options), epochs=4)
    assert names(ours) == names(stock) != []
    for name in names(stock):
        got, wanted = hr.lightning.load(ours / name), torch.load(stock / name)
        assert got.keys() == wanted.keys()
        assert got["state_dict"]._metadata == wanted["state_dict"]._metadata
        for key in wanted.keys() - {"callbacks"}:  # that one holds the paths
            assert_same(got[key], wanted[key], key)
    assert {(ours / name).resolve() for name in names(ours)} == set(ours.glob("step-*"))


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("first", [ModelCheckpoint, Stock], ids=["ours", "stock"])
def test_resume_is_exact_also_from_a_stock_file(tmp_path, run, first, save_last):
    options = {"monitor": "score", "save_top_k": 2, "save_last": save_last}
    unbroken = fit(Stock(tmp_path / "unbroken", **options), epochs=6)
    fit(first(run, **options), epochs=2)
    resumed = fit(ModelCheckpoint(run, **options), epochs=6, resume="last")
    assert_same(snapshot(resumed), snapshot(unbroken))
    assert_same(contents(run / "last.ckpt"), snapshot(unbroken))
    assert names(run) == names(tmp_path / "unbroken")


def test_validate_and_test_take_best_last_and_a_path(tmp_path, run):
    results = []
    for kind, folder in ((ModelCheckpoint, run), (Stock, tmp_path / "stock")):
        trainer = fit(kind(folder, monitor="score", save_last=True), epochs=3)
        trainer.save_checkpoint(folder / "final.ckpt")
        trainer.limit_val_batches = 1.0
        results.append(
            [
                evaluate(Model(), batches(), ckpt_path=path, verbose=False)
                for evaluate in (trainer.validate, trainer.test)
                for path in ("best", "last", folder / "final.ckpt")
            ]
        )
    assert results[0] == results[1]
    assert results[0][0] != results[0][2]


def test_training_does_not_wait_for_a_save(script, stalling):
    code = """
        from pathlib import Path
        from lightning_jobs import after_batch, fit, names

        def look(trainer):
            if trainer.global_step == 3:
                hr.lightning.wait(trainer)
                open(os.environ["STALL"], "w").close()
            if trainer.global_step == 5:
                print("before", names(Path(RUN)))
                os.remove(os.environ["STALL"])
                hr.lightning.wait(trainer)
                print("after", names(Path(RUN)))

        fit(hr.lightning.ModelCheckpoint(RUN, "{step}"), after_batch(look), epochs=3)
    """
    assert "before ['step=2.ckpt']\nafter ['step=4.ckpt']" in script(code, **stalling)


def test_top_k_and_last_are_one_guarded_save(run, monkeypatch):
    guards = watch_guards(monkeypatch)
    fit(ModelCheckpoint(run, save_last=True), epochs=2)
    assert names(run) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert guards == [HAS_GUARDS] * 3 * 2  # a weight and its moments, in each epoch


@pytest.mark.usefixtures("_slow_streams")
def test_a_checkpoint_is_the_state_at_the_call(run):
    wanted = {}

    def save_and_spoil(trainer):
        for name in (f"{trainer.global_step}a.ckpt", f"{trainer.global_step}b.ckpt"):
            wanted[name] = snapshot(trainer)
            trainer.save_checkpoint(run / name)
            for parameter in trainer.model.parameters():
                parameter.data.mul_(0.5)

    fit(ModelCheckpoint(run, save_top_k=0), after_batch(save_and_spoil))
    assert names(run) == list(wanted)
    for name, state in wanted.items():
        assert_same(contents(run / name), state)


def test_what_a_hook_changes_is_saved(run):
    class Edited(Model):
        def on_save_checkpoint(self, checkpoint):
            weights = checkpoint["state_dict"]
            weights["net.0.weight"] = weights["net.0.weight"].T
            del weights["net.0.bias"], checkpoint["hyper_parameters"]

    trainer = fit(ModelCheckpoint(run, save_last=True), model=Edited(extra=print))
    weights, _ = contents(run / "last.ckpt")
    assert torch.equal(weights["net.0.weight"], trainer.model.net[0].weight.T)
    assert "net.0.bias" not in weights


def test_an_exception_leaves_its_checkpoint_and_frees_the_folder(run):
    callback = ModelCheckpoint(run, save_on_exception=True, save_last="link")
    with pytest.raises(ZeroDivisionError):
        fit(callback, after_batch(lambda _: 1 / 0))
    assert hr.lightning.load(run / "last.ckpt")["global_step"] == 1
    assert fit(ModelCheckpoint(run), resume="last").global_step == BATCHES


def test_loggers_hear_only_of_committed_checkpoints(tmp_path, run):
    heard = []

    class Logger(pl.loggers.CSVLogger):
        def after_save_checkpoint(self, callback):
            heard.append(hr.lightning.load(callback.best_model_path)["global_step"])

    fit(ModelCheckpoint(run), epochs=3, logger=Logger(tmp_path))
    assert heard == [2, 4, 6]


def test_what_cannot_be_supported_is_refused(tmp_path, run):
    class Sharded(pl.strategies.SingleDeviceStrategy):
        def save_checkpoint(self, *_):
            raise AssertionError

    uploader = pl.loggers.CSVLogger(tmp_path)
    uploader._log_model = True
    (run / "last.ckpt").mkdir(parents=True)
    for callback, options, words in [
        (ModelCheckpoint(run), {"strategy": Sharded()}, "its own save_checkpoint"),
        (ModelCheckpoint(run), {"plugins": pl.plugins.AsyncCheckpointIO()}, "AsyncCheckpointIO"),
        (ModelCheckpoint(run), {"logger": uploader}, "log_model"),
        (ModelCheckpoint("memory://run"), {}, "mounted file system"),
        (ModelCheckpoint(run, snapshot="fast"), {}, "snapshot"),
        (ModelCheckpoint(run, "last", enable_version_counter=False), {}, "is a folder"),
    ]:
        with pytest.raises(hr.UsageError, match=words):
            fit(callback, **options)


def test_remote_paths_signal_handlers_and_scratch_files_are_left_to_the_stock_code(run):
    trainer = fit(ModelCheckpoint(run, save_top_k=0))
    trainer.save_checkpoint("memory://remote.ckpt")
    assert hr.lightning.load("memory://remote.ckpt")["global_step"] == BATCHES
    trainer.save_checkpoint(run / ".temp.ckpt")
    before = signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint(run / "hpc.ckpt"))
    try:
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert {path.name: path.is_file() for path in run.iterdir()} == {
        ".temp.ckpt": True,
        "hpc.ckpt": True,
    }


def test_an_older_lightning_is_refused(monkeypatch):
    monkeypatch.setattr(pl, "__version__", "2.5.5")
    with pytest.raises(hr.UsageError, match=r'lightning 2\.5\.5; run `pip install "lightning>='):
        runpy.run_path(_package.__file__)


def trainer_of_rank(rank, size, *callbacks, **options):
    os.environ["LOCAL_RANK"] = str(rank)  # so that Lightning launches nothing itself
    strategy = pl.strategies.DDPStrategy(cluster_environment=LightningEnvironment())
    trainer = trainer_with(
        *callbacks, strategy=strategy, devices=size, use_distributed_sampler=False, **options
    )
    return trainer, batches(rank)


def train_until_killed(rank, size, folder):
    def kill(trainer):
        if trainer.global_step == 3 * BATCHES + 1:  # the third save has just begun
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    callback = ModelCheckpoint(folder / "run", save_last="link")
    trainer, data = trainer_of_rank(rank, size, callback, after_batch(kill), epochs=5)
    trainer.fit(Model(), data)


def resume_and_compare(rank, size, folder):
    unbroken, data = trainer_of_rank(rank, size, Stock(folder / "unbroken"), epochs=5)
    unbroken.fit(Model(), data)
    guards = watch_guards(pytest.MonkeyPatch())
    callback = ModelCheckpoint(folder / "run", save_last="link")
    resumed, data = trainer_of_rank(rank, size, callback, epochs=5)
    resumed.fit(Model(), data, ckpt_path="last")
    assert Path(resumed.ckpt_path).name == "last.ckpt"
    saved = contents(callback.best_model_path)  # on every rank, as soon as fit has returned
    assert_same(saved, launch.gathered(snapshot(unbroken))[0])
    assert set(guards) == ({HAS_GUARDS} if rank == 0 else set())


def test_a_killed_ddp_job_resumes_exactly(tmp_path):
    launch_forks(train_until_killed, 2, tmp_path, backend="gloo", killed=(0, 1))
    launch_forks(resume_and_compare, 2, tmp_path, backend="gloo")
    assert hr.lightning.load(tmp_path / "run/last.ckpt")["global_step"] == 5 * BATCHES


def test_pytorch_lightning_is_used_if_the_job_has_imported_it(run, monkeypatch):
    import pytorch_lightning as other

    class OtherModel(other.LightningModule):
        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit_with(kind):
        callback = kind(run, save_last=True, every_n_train_steps=BATCHES)
        trainer = other.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[callback])
        trainer.fit(model, batches())

    model = OtherModel()
    model.layer = torch.nn.Linear(128, 1)
    with pytest.raises(hr.UsageError, match="import pytorch_lightning first"):
        fit_with(ModelCheckpoint)

    with monkeypatch.context() as patch:
        patch.setattr(hr, "lightning", hr.lightning)
        for name in ["lightning", *(n for n in sys.modules if n.startswith("headrace.lightning"))]:
            patch.delitem(sys.modules, name)
        fit_with(importlib.import_module("headrace.lightning").ModelCheckpoint)
        assert "lightning" not in sys.modules
    assert_same(contents(run / "last.ckpt")[0], model.state_dict())


def test_the_checkpointer_that_will_save_reserves_its_staging_first(run, monkeypatch):
    calls = watch_staging(monkeypatch)
    fit(ModelCheckpoint(run, save_top_k=0))
    assert calls == []
    fit(ModelCheckpoint(run))
    assert [call for call, _ in calls] == ["reserve", "save"]
    assert len({saver for _, saver in calls}) == 1
