import errno
import filecmp
import gc
import json
import os
import random
import re
import runpy
import shutil
import signal
import sys
import threading
import tomllib
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator, DistributedType
from support import flip
from trainers import launch_forks, one_thread  # noqa: F401 (a fixture)
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import headrace as hr
from headrace import _releases
from headrace.cli import main
from headrace.transformers._output import Output

STEPS = 9  # an epoch has 6

pytestmark = pytest.mark.filterwarnings("ignore:training waits", "ignore:fan_in_fan_out")


class Samples(torch.utils.data.Dataset):
    def __init__(self, noisy=True, size=12):
        self.noisy, self.size = noisy, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        tokens = (torch.arange(8) * range(1, self.size + 1)[index]) % 32
        if self.noisy:
            tokens[:3] = torch.tensor(
                [random.randrange(32), np.random.randint(32), torch.randint(32, ())]  # noqa: NPY002
            )
        return {"input_ids": tokens, "labels": tokens}


class At(TrainerCallback):
    """Calls `action` at the end of a step, ahead of that step's save."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, _args, state, _control, **_):
        if state.global_step == self.step:
            self.action()


class BreakError(Exception):
    pass


def interrupt():
    raise BreakError


def tiny_model(seed=0):
    torch.manual_seed(seed)
    config = GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config)


def lora_model(seed=0):
    base = tiny_model()
    torch.manual_seed(seed)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))


def make(run, kind=None, model=None, data=None, callbacks=(), options=None, **arguments):
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return (kind or hr.transformers.Trainer)(
        model or tiny_model(),
        TrainingArguments(str(run), **defaults | arguments),
        train_dataset=data or Samples(),
        eval_dataset=Samples(noisy=False, size=2),
        callbacks=list(callbacks),
        **options or {},
    )


def trained(run, resume=None, **arguments):
    trainer = make(run, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def losses(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def steps_in(run):
    return sorted(int(each.name.split("-")[1]) for each in run.glob("checkpoint-*"))


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """The Trainer collects garbage in each run, which would take longer than the run."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A finished run with every step saved, and its folder."""
    run = tmp_path_factory.mktemp("unbroken")
    return trained(run), run


def test_trains_as_the_stock_trainer_and_from_pretrained_opens_it(unbroken, run):
    ours, folder = unbroken
    stock = trained(run, kind=transformers.Trainer, save_strategy="no")
    assert losses(ours) == losses(stock)
    assert steps_in(folder) == list(range(1, STEPS + 1))
    last = folder / f"checkpoint-{STEPS}"
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(last), stock.model)
    assert (last / "training_args.bin").exists()
    summary = json.loads((last / "manifest.json").read_text())["headrace"]
    assert summary["metrics"]["loss"] == losses(stock)[-1]


@pytest.mark.parametrize("step", [1, 2, 5, 6, 7])
def test_resume_has_the_samples_and_losses_of_an_unbroken_run(unbroken, run, step):
    whole, folder = unbroken
    resumed = trained(
        run, folder / f"checkpoint-{step}", model=tiny_model(1), save_steps=4, save_total_limit=1
    )
    assert losses(resumed) == losses(whole)
    assert_same_weights(resumed.model, whole.model)
    assert (steps_in(run), len(steps_in(folder))) == ([STEPS], STEPS)


@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 2, "logging_steps": 3},
        {"train_sampling_strategy": "group_by_length"},
    ],
    ids=["accumulation", "random sampler"],
)
def test_two_resumes_in_one_epoch(tmp_path, arguments):
    arguments |= {"max_steps": 6, "data": Samples(size=32)}
    whole = trained(tmp_path / "a", **arguments)
    trained(tmp_path / "b", tmp_path / "a/checkpoint-2", **arguments)
    resumed = trained(tmp_path / "c", tmp_path / "b/checkpoint-4", **arguments)
    assert losses(resumed) == losses(whole)
    assert_same_weights(resumed.model, whole.model)


def test_a_job_switches_from_the_stock_trainer_past_its_half_written_folder(run):
    arguments = {"data": Samples(noisy=False), "save_steps": 4, "save_total_limit": 3}
    stock = trained(run, kind=transformers.Trainer, **arguments)
    shutil.rmtree(run / "checkpoint-9")
    (run / "checkpoint-8/trainer_state.json").unlink()
    ours = trained(run, True, model=tiny_model(1), **arguments | {"save_total_limit": 2})
    assert losses(ours) == losses(stock)
    assert steps_in(run) == [8, 9]
    assert not (run / "checkpoint-8/rng_state.pth").exists()


def test_the_stock_trainer_does_not_silently_start_a_new_optimizer(unbroken, run, monkeypatch):
    whole, folder = unbroken
    copy = shutil.copytree(folder / "checkpoint-8", run / "checkpoint-8")
    with pytest.raises(RuntimeError, match=r"resume it with hr\.transformers\.Trainer"):
        trained(run, True, kind=transformers.Trainer)
    (copy / "optimizer.pt").unlink()
    stock = trained(run, True, kind=transformers.Trainer, save_strategy="no")
    assert (stock.state.global_step, losses(stock)[:8]) == (STEPS, losses(whole)[:8])
    monkeypatch.setenv("HOME", str(run))
    assert losses(trained(run, "~/checkpoint-8/", save_strategy="no")) == losses(whole)


def test_damage_is_named_and_an_older_checkpoint_is_taken(unbroken, run):
    whole, folder = unbroken
    for step in range(3, 9):
        shutil.copytree(folder / f"checkpoint-{step}", run / f"checkpoint-{step}")
    os.truncate(run / "checkpoint-8/trainer_state.json", 50)
    flip(run / "checkpoint-7/optimizer.safetensors", -9)
    (run / "checkpoint-6/trainer_state.json").unlink()
    flip(run / "checkpoint-5/model.safetensors", -9)
    (run / "checkpoint-4/manifest.json").unlink()
    with pytest.raises(hr.DamageError, match=r"checkpoint-7/optimizer\.safetensors"):
        trained(run, run / "checkpoint-7")
    with pytest.warns(UserWarning, match="Resuming from") as caught:
        resumed = trained(run, True, save_strategy="no")
    tried = re.findall(r"checkpoint-(\d) instead", " ".join(str(each.message) for each in caught))
    assert tried == list("76543")
    assert losses(resumed) == losses(whole)


@pytest.mark.parametrize(
    ("strategy", "limit", "left"), [("steps", 1, [2]), ("steps", 2, [2, 5]), ("best", 2, [1, 2])]
)
def test_the_best_survives_and_is_loaded(run, strategy, limit, left):
    scores = iter([3, 1, 2, 4, 5])
    weights = {}
    trainer = make(
        run,
        callbacks=[At(2, lambda: weights.update(model=tiny_copy(trainer.model)))],
        options={"compute_metrics": lambda _: {"error": next(scores)}},
        max_steps=5,
        eval_strategy="steps",
        save_strategy=strategy,
        save_total_limit=limit,
        load_best_model_at_end=True,
        metric_for_best_model="error",
        greater_is_better=False,
    )
    trainer.train()
    assert steps_in(run) == left
    assert trainer.state.best_model_checkpoint == str(run / "checkpoint-2")
    assert_same_weights(trainer.model, weights["model"])


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_a_run_finds_its_best_in_a_new_place(tmp_path, run, relocate):
    def job(folder, resume, scores):
        return trained(
            folder,
            resume,
            options={"compute_metrics": lambda _: {"error": scores.pop(0)}},
            max_steps=2 if resume else 1,
            eval_strategy="steps",
            save_strategy="best",
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="error",
            greater_is_better=False,
        )

    best = job(tmp_path / "old", None, [1]).model
    relocate(tmp_path / "old", run)
    resumed = job(run, True, [2])
    assert (resumed.state.best_model_checkpoint, steps_in(run)) == (str(run / "checkpoint-1"), [1])
    assert_same_weights(resumed.model, best)


def tiny_copy(model):
    copy = tiny_model()
    copy.load_state_dict(model.state_dict())
    return copy


def test_only_the_model_by_epoch(run):
    first = trained(run, save_strategy="epoch", save_only_model=True)
    assert steps_in(run) == [6, 9]
    assert [each.name for each in run.glob("checkpoint-9/*.safetensors")] == ["model.safetensors"]
    with pytest.warns(UserWarning, match="has only a model"):
        second = trained(run, True, model=tiny_model(1), max_steps=10, learning_rate=0.0)
    assert_same_weights(second.model, first.model)


def test_adapters_resume_and_open_in_peft(tmp_path, unbroken):
    def with_spare(model):
        model.add_adapter("spare", peft.LoraConfig(r=1, task_type="CAUSAL_LM"))
        return model

    arguments = {"save_steps": 4, "eval_strategy": "steps", "eval_steps": 4, "max_steps": 8}
    arguments["load_best_model_at_end"] = True
    whole = trained(tmp_path / "a", model=with_spare(lora_model()), **arguments)
    assert not list(tmp_path.glob("a/*/model*"))
    opened = peft.PeftModel.from_pretrained(tiny_model(), whole.state.best_model_checkpoint)
    opened.load_adapter(Path(whole.state.best_model_checkpoint) / "spare", "spare")
    assert_same_weights(opened, whole.model)
    resumed = trained(
        tmp_path / "b", tmp_path / "a/checkpoint-4", model=with_spare(lora_model(1)), **arguments
    )
    assert losses(resumed) == losses(whole)
    assert_same_weights(resumed.model, whole.model)
    assert main(["export", str(tmp_path / "a/checkpoint-8"), str(tmp_path / "out")]) == 0
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        for path in (name, f"spare/{name}"):
            assert filecmp.cmp(tmp_path / "out" / path, tmp_path / "a/checkpoint-8" / path, False)
    flip(tmp_path / "a/checkpoint-4/adapter_model.safetensors", 8)
    with pytest.raises(hr.DamageError, match="adapter_model"):
        trained(tmp_path / "c", tmp_path / "a/checkpoint-4", model=lora_model())
    with pytest.raises(hr.MismatchError, match="holds a whole model"):
        trained(tmp_path / "c", unbroken[1] / "checkpoint-4", model=lora_model())


def hold_publication(monkeypatch, step):
    """That step's checkpoint appears only once the event is set."""
    release, publish = threading.Event(), Output.publish

    def held(self, staged, number, files):
        if number == step:
            assert release.wait(60)
        publish(self, staged, number, files)

    monkeypatch.setattr(Output, "publish", held)
    return release


def test_saving_when_ready_trains_on_and_keeps_the_older_meanwhile(run, monkeypatch):
    release, seen = hold_publication(monkeypatch, 2), []
    trainer = make(
        run,
        callbacks=[
            At(2, lambda: trainer._writer.wait()),
            At(6, lambda: (seen.extend(steps_in(run)), release.set(), trainer._writer.wait())),
        ],
        options={"save_when_ready": True},
        max_steps=6,
        save_strategy="no",
        save_total_limit=1,
    )
    trainer.train()
    assert (seen, steps_in(run)) == ([1], [6])


def test_on_save_finds_the_whole_checkpoint(run):
    found = []

    class Reader(TrainerCallback):
        def on_save(self, _args, state, _control, model, **_):
            folder = run / f"checkpoint-{state.global_step}"
            assert_same_weights(GPT2LMHeadModel.from_pretrained(folder), model)
            found.append(steps_in(run))

    with pytest.warns(UserWarning, match=r"waits for each checkpoint, for Reader\.on_save"):
        trained(run, callbacks=[Reader()], max_steps=3, save_total_limit=1)
    assert found == [[1], [2], [3]]


def test_an_exception_still_finishes_the_save(run):
    with pytest.raises(BreakError):
        trained(run, callbacks=[At(3, interrupt)], save_steps=2)
    assert steps_in(run) == [2]
    assert [each.name for each in (run / "_headrace").iterdir()] == ["lock"]


def fail_to_publish(step):
    publish = Output.publish

    def failing(self, staged, number, files):
        if number == step:
            raise hr.StorageError(errno.ENOSPC, "the disk is full")
        publish(self, staged, number, files)

    return failing


@pytest.mark.parametrize("max_steps", [2, 4])
def test_a_failed_save_is_raised_and_costs_no_older_one(run, monkeypatch, max_steps):
    monkeypatch.setattr(Output, "publish", fail_to_publish(2))
    with pytest.raises(hr.StorageError, match="the disk is full"):
        trained(run, max_steps=max_steps, save_total_limit=1)
    assert steps_in(run) == [1]


def test_a_checkpoint_that_was_being_replaced_comes_back(unbroken, run):
    whole, folder = unbroken
    shutil.copytree(folder / "checkpoint-7", run / "_headrace/replaced/checkpoint-7")
    assert losses(trained(run, True)) == losses(whole)


def test_a_just_in_time_checkpoint_is_whole_on_return(run):
    def request():
        callbacks = trainer.callback_handler.callbacks
        manager = next(each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))
        manager.is_checkpoint_requested = True

    trainer = make(run, callbacks=[At(2, request)], enable_jit_checkpoint=True, save_strategy="no")
    trainer.train()
    [folder] = run.glob("checkpoint-*")
    assert (folder / "manifest.json").exists()
    assert not (folder / "checkpoint-is-incomplete.txt").exists()


def test_what_is_not_supported_is_left_to_the_stock_code_or_refused(run):
    class Custom(hr.transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)

    with pytest.warns(UserWarning, match="Custom's own _save, the stock code writes"):
        trained(run, kind=Custom, max_steps=1)
    assert (run / "checkpoint-1/rng_state.pth").exists()
    with pytest.raises(hr.UsageError, match="does not work with Custom's own _save"):
        trained(run, kind=Custom, options={"save_when_ready": True}, save_total_limit=1)
    with pytest.raises(hr.UsageError, match="save_total_limit"):
        make(run, options={"save_when_ready": True})
    with pytest.raises(hr.UsageError, match="snapshot"):
        make(run, options={"snapshot": "fast"})
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trained(run / "empty", True)


def test_another_engine_does_not_resume_from_ours(unbroken, run, monkeypatch):
    trainer = make(run)
    monkeypatch.setattr(Accelerator, "distributed_type", DistributedType.DEEPSPEED)
    with pytest.raises(hr.UsageError, match="cannot be resumed with DEEPSPEED"):
        trainer.train(unbroken[1] / "checkpoint-4")


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("transformers", "4.57.3"),
        ("transformers", "5.26.9"),
        ("transformers", "5.28.0.dev0"),
        ("accelerate", "1.15.0"),
    ],
)
def test_another_release_is_refused(monkeypatch, package, version):
    monkeypatch.setattr(sys.modules[package], "__version__", version)
    with pytest.raises(hr.UsageError, match=f"does not work with {package} {version}"):
        runpy.run_path(hr.transformers.__file__)


def test_the_extras_ask_for_the_supported_releases():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    supported = set(map("".join, _releases.SUPPORTED.items()))
    assert supported <= {*extras["transformers"], *extras["lightning"]}


def ddp_job(rank, size, folder):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        OMP_NUM_THREADS="1",
    )
    arguments = {"max_steps": 5, "ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    whole = trained(folder / "whole", **arguments)
    assert isinstance(whole.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    opened, report = GPT2LMHeadModel.from_pretrained(
        folder / "whole/checkpoint-5", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_weights(opened, whole.model)
    resumed = trained(folder / "b", folder / "whole/checkpoint-2", model=tiny_model(1), **arguments)
    assert losses(resumed) == losses(whole)
    assert_same_weights(resumed.model, whole.model)

    Output.publish = fail_to_publish(2)
    with pytest.raises(hr.RankError if rank else hr.StorageError, match="the disk is full"):
        trained(folder / "failing", **arguments)


def killed_job(_rank, _size, folder):
    publish = Output.publish

    def die_before_step_five(self, staged, step, files):
        if step == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        publish(self, staged, step, files)

    Output.publish = die_before_step_five
    trained(folder / "run", save_total_limit=1)


def test_two_ranks_and_then_one(tmp_path):
    launch_forks(ddp_job, 2, tmp_path, backend="gloo")
    assert main(["export", str(tmp_path / "whole"), str(tmp_path / "out")]) == 0
    opened = [tmp_path / "out", tmp_path / "whole/checkpoint-5"]
    assert_same_weights(*map(GPT2LMHeadModel.from_pretrained, opened))
    alone = trained(tmp_path / "whole", True, max_steps=6)
    assert {int(each["step"]) for each in alone.optimizer.state.values()} == {6}


def test_the_same_losses_after_sigkill(unbroken, run, tmp_path):
    launch_forks(killed_job, 1, tmp_path, backend=None, killed=[0])
    assert steps_in(run) == [4]
    resumed = trained(run, True, model=tiny_model(1), save_total_limit=1)
    assert losses(resumed) == losses(unbroken[0])
    assert steps_in(run) == [STEPS]
