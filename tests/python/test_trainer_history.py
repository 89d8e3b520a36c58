"""Rollbacks, rival jobs and divergence, under the Hugging Face Trainer and Lightning."""

import os
import shutil

import lightning_jobs
import pytest
import torch
import transformers
from transformers_jobs import At, Samples, _cheap_collections, steps_in, trained  # noqa: F401

import headrace as hr
from headrace.lightning import ModelCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def resumes_from(run):
    started = []

    class Note(transformers.TrainerCallback):
        def on_train_begin(self, _args, state, _control, **_):
            started.append(state.global_step)

    trained(run, True, callbacks=[Note()], save_strategy="no", max_steps=7)
    return started[-1]


@pytest.mark.parametrize("kind", [None, transformers.Trainer], ids=["ours", "stock"])
def test_the_trainer_does_not_go_back_to_what_a_rollback_abandoned(run, cli, capsys, kind):
    trained(run, kind=kind, max_steps=6, save_steps=2)
    trained(run, run / "checkpoint-2", max_steps=3)
    assert (steps_in(run), resumes_from(run)) == ([2, 3, 4, 6], 3)
    capsys.readouterr()
    assert cli("show", run, "--json")["step"] == 3
    os.utime(run / "checkpoint-6/trainer_state.json")  # as a copy may
    assert resumes_from(run) == 3

    shutil.move(run / "checkpoint-3", run.parent)
    assert resumes_from(run) == 2
    shutil.move(run.parent / "checkpoint-3", run)
    trained(run, True, max_steps=4, save_total_limit=3)
    assert steps_in(run) == [2, 3, 4]


def test_the_trainer_resumes_its_newest_run_and_names_the_higher_steps(run):
    trained(run, max_steps=6, save_steps=6)
    trained(run, max_steps=2, save_steps=2)
    (run / "checkpoint-9").mkdir()
    with pytest.warns(UserWarning, match="(?s)9 is unfinished.*6 is of an earlier run"):
        assert resumes_from(run) == 2


def test_the_trainer_takes_what_the_stock_one_wrote_after_it(run):
    arguments = {"data": Samples(noisy=False), "save_steps": 2}
    trained(run, max_steps=2, **arguments)
    (run / "checkpoint-2/optimizer.pt").unlink()
    trained(run, True, kind=transformers.Trainer, max_steps=4, **arguments)
    assert resumes_from(run) == 4
    trained(run, True, max_steps=6, save_total_limit=2, **arguments)
    assert (resumes_from(run), steps_in(run)) == (6, [4, 6])


def test_a_trainer_that_another_has_overtaken_is_refused(run):
    trained(run, max_steps=1)
    rival = At(2, lambda: trained(run, True, max_steps=3))
    with pytest.raises(hr.StorageError, match="another job has committed"):
        trained(run, True, callbacks=[rival], save_total_limit=1)
    assert steps_in(run) == [1, 2, 3]


def test_a_diverged_trainer_keeps_its_last_good_checkpoint(run):
    class Diverge(transformers.TrainerCallback):
        def on_step_end(self, _args, state, _control, model, **_):
            if state.global_step == 3:
                model.transformer.wpe.weight.data.fill_(torch.nan)

    with pytest.warns(UserWarning, match=r"wpe\.weight holds NaN"):
        trained(run, callbacks=[Diverge()], max_steps=6, save_total_limit=2)
    assert steps_in(run) == [2, 6]
    with pytest.warns(UserWarning, match=r"in step 6, .* holds NaN; .*checkpoint-2"):
        assert resumes_from(run) == 6


def test_lightning_does_not_go_back_to_what_a_rollback_abandoned(run):
    def fit(epochs, resume=None, **options):
        callback = ModelCheckpoint(run, save_top_k=-1, **{"save_last": True} | options)
        return lightning_jobs.fit(callback, epochs=epochs, resume=resume)

    fit(4)
    fit(2, run / "epoch=0-step=2.ckpt", save_last=False)
    with pytest.raises(hr.UsageError, match=r"last\.ckpt was abandoned"):
        fit(2, "last")
    assert hr.lightning.load(run)["global_step"] == 4

    fit(3, run)
    os.utime(run / "step-8")  # as a copy may
    assert hr.lightning.load(fit(3, "last").ckpt_path)["global_step"] == 6


def test_a_lightning_job_that_another_has_overtaken_is_refused(run):
    def callback():
        return ModelCheckpoint(run, save_last=True)

    def rival(trainer):
        if trainer.global_step == 3:
            lightning_jobs.fit(callback(), epochs=4, resume="last")

    lightning_jobs.fit(callback())
    with pytest.raises(hr.StorageError, match="another job has committed"):
        lightning_jobs.fit(callback(), lightning_jobs.after_batch(rival), epochs=2, resume="last")
    assert hr.lightning.load(run / "last.ckpt")["global_step"] == 8


def test_a_diverged_lightning_job_keeps_its_last_good_step_until_it_recovers(run):
    left = []

    def diverge(trainer):
        step = trainer.global_step
        hr.lightning.wait(trainer)
        left.append(lightning_jobs.steps(run))
        for parameter in trainer.lightning_module.parameters():
            parameter.data.fill_(torch.nan if 4 <= step <= 6 else 0)

    lightning_jobs.fit(ModelCheckpoint(run), lightning_jobs.after_batch(diverge), epochs=4)
    assert (left[-1], lightning_jobs.steps(run)) == ([2, 6], [8])


def test_a_pin_holds_against_the_trainers_limit_and_its_last_clearing(run):
    trained(run, max_steps=1, eval_steps=1)
    hr.Checkpointer(run).pin(1)
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = trained(run, True, max_steps=4, save_total_limit=1, **best)
    assert steps_in(run) == [1, trainer.state.best_global_step]
    assert trainer.args.save_total_limit == 1


def test_a_pin_holds_a_step_that_lightning_no_longer_names(run):
    lightning_jobs.fit(ModelCheckpoint(run, save_last=True))
    hr.Checkpointer(run).pin(2)
    lightning_jobs.fit(ModelCheckpoint(run, save_last=True), epochs=2, resume="last")
    assert lightning_jobs.steps(run) == [2, 4]
    hr.Checkpointer(run).unpin(2)
    lightning_jobs.fit(ModelCheckpoint(run, save_last=True), epochs=3, resume="last")
    assert lightning_jobs.steps(run) == [6]
