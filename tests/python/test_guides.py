"""Runs the examples of the guides to switching and to live runs, as they are printed."""

import math
import re
import shlex
import shutil
from pathlib import Path

import lightning
import lightning_jobs
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
import transformers_jobs
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers_jobs import _cheap_collections, assert_same_weights  # noqa: F401

import headrace as hr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def examples_of(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)


LOOP, OTHER_KEYS, DIFF, FROM_DCP, FROM_WRAPPER, TO_TORCH, TO_DCP, *TRAINERS = examples_of(
    "switching.md"
)
TO_OUR_TRAINER, TO_STOCK_TRAINER, TO_OUR_CALLBACK, TO_STOCK_CALLBACK = TRAINERS
EVALUATOR, LEARNER, SERVER, STATS = examples_of("live.md")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/old").mkdir(parents=True)


def run_example(code, **names):
    names |= {"hr": hr, "torch": torch, "transformers": transformers, "L": lightning}
    exec(code, names := names | {"math": math, "shutil": shutil})
    return names


class Job:
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        self.optim = torch.optim.AdamW(self.model.parameters(), 0.1 / (1 + seed))
        self.sched = torch.optim.lr_scheduler.StepLR(self.optim, 2)
        self.state = {"model": self.model, "optim": self.optim, "sched": self.sched}

    def train(self, *steps):
        for step in steps:
            self.model(torch.arange(4.0) - step).square().sum().backward()
            self.optim.step()
            self.optim.zero_grad()
            self.sched.step()
        return self

    def run(self, code, **names):
        return run_example(code, train_one_step=self.train, **self.state, **names)

    def assert_ends_as_an_unbroken_run(self, first):
        assert_same_weights(self.train(*range(first, 9)).model, Job().train(*range(9)).model)


@pytest.fixture
def _switched():
    """Steps 0 to 2 are saved by `torch.save`, and those up to 6 by two jobs of ours."""
    old = Job().train(0, 1, 2)
    torch.save({name: each.state_dict() for name, each in old.state.items()}, "runs/old/step-2.pt")
    for steps in (5, 7):
        Job(steps).run(LOOP, steps=steps)


@pytest.mark.usefixtures("_switched")
def test_from_torch_save_and_back(cli):
    assert re.search(r"changed +sched.last_epoch +3 -> 7", cli(*shlex.split(DIFF)[1:]))
    Job(1).run(TO_TORCH)
    saved, job = torch.load("back.pt"), Job(2)
    for name, each in job.state.items():
        each.load_state_dict(saved[name])
    job.assert_ends_as_an_unbroken_run(saved["step"] + 1)


def test_from_a_file_with_other_keys():
    old, new = Job().train(0, 1), Job(1)
    dicts = {"model_state_dict": old.model, "optimizer_state_dict": old.optim}
    torch.save({k: v.state_dict() for k, v in dicts.items()} | {"epoch": 4}, "runs/old/last.pt")
    assert new.run(OTHER_KEYS)["epoch"] == 4
    assert_same_weights(new.train(2).model, old.train(2).model)


def test_from_dcp():
    old, new, wrapped = Job().train(0, 1, 2), Job(1), Job(2)
    dicts = dict(zip(("model", "optim"), get_state_dict(old.model, old.optim), strict=True))
    dcp.save(dicts | {"sched": old.sched}, checkpoint_id="runs/dcp/step-2")
    dcp.save({"app": dicts}, checkpoint_id="runs/dcp/app")
    new.run(FROM_DCP)
    new.assert_ends_as_an_unbroken_run(3)
    wrapped.run(FROM_WRAPPER)
    assert_same_weights(wrapped.train(3).model, old.train(3).model)


@pytest.mark.usefixtures("_switched")
def test_back_to_dcp():
    Job(1).run(TO_DCP)
    job = Job(2)
    weights, moments = get_state_dict(job.model, job.optim)
    dcp.load({"model": weights, "optim": moments, "sched": job.sched}, checkpoint_id="back")
    set_state_dict(job.model, job.optim, model_state_dict=weights, optim_state_dict=moments)
    job.assert_ends_as_an_unbroken_run(7)


def test_from_the_stock_trainer_and_back():
    def stock(folder, seed):
        model = transformers_jobs.tiny_model(seed)
        for each in model.modules():
            if isinstance(each, torch.nn.Dropout):
                each.p = 0
        data = transformers_jobs.Samples(noisy=False)
        return transformers_jobs.make(folder, transformers.Trainer, model, data, max_steps=6)

    def names(seed):
        made = stock("runs/gpt2", seed)
        return {"model": made.model, "args": made.args, "data": made.train_dataset}

    def break_after(step):
        for later in range(step + 1, 7):
            shutil.rmtree(f"runs/gpt2/checkpoint-{later}")

    unbroken = stock("runs/gpt2", 0)
    unbroken.train()
    assert [each.step for each in hr.follow("runs/gpt2", timeout=0)] == [6]
    break_after(2)
    assert_same_weights(run_example(TO_OUR_TRAINER, **names(1))["model"], unbroken.model)
    assert [each.step for each in hr.follow("runs/gpt2", timeout=0)] == [6]
    break_after(4)
    run_example(TO_STOCK_TRAINER, **names(2))
    back = stock("runs/stock", 3)
    back.train(resume_from_checkpoint=True)
    assert_same_weights(back.model, unbroken.model)


def test_from_the_stock_callback_and_back():
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning_jobs.fit(lightning_jobs.Stock("runs/gpt2", save_last=True))
    for epochs, example in ((2, TO_OUR_CALLBACK), (3, TO_STOCK_CALLBACK)):
        model, batches = lightning_jobs.Model(), []
        model.on_train_batch_start = lambda *_, taken=batches: taken.append(1)
        options = quiet | {"accelerator": "cpu", "max_epochs": epochs}
        run_example(example, model=model, data=lightning_jobs.batches(), options=options)
        assert len(batches) == lightning_jobs.BATCHES
    assert_same_weights(model, lightning_jobs.fit(epochs=3).lightning_module)


def test_the_evaluator_keeps_the_best_step():
    job, losses = Job(), {1: 3.0, 2: 1.0, 3: 2.0, 4: 5.0}
    with hr.Checkpointer("runs/gpt2", keep=1) as ckpt:

        def evaluate(_model):
            step = ckpt.steps()[-1]
            if step + 1 in losses:
                ckpt.save(step + 1, job.state).wait()
            return losses[step]

        ckpt.save(1, job.state).wait()
        run_example(EVALUATOR.replace("3600", "0"), model=Job(1).model, evaluate=evaluate)
        ckpt.save(5, job.state)
    assert ckpt.steps() == [2, 5]


def test_the_server_takes_the_learners_policy_and_a_save_is_logged(ckpt):
    job, server, served, logged = Job(), Job(1).model.bfloat16(), [], []
    job.run(LEARNER.replace("/dev/shm", "runs"), steps=3)
    code = SERVER.replace("/dev/shm", "runs").replace("600", "0")
    run_example(code, bfloat16_model=server, generate=served.append)
    assert served == [server]
    assert_same_weights(server, job.model.bfloat16())
    code = STATS.replace("...", "ckpt.wait()")
    run_example(code, ckpt=ckpt, step=3, state=job.state, log=lambda *row: logged.extend(row))
    assert logged[0] == 3
    assert all(each > 0 for each in logged)
