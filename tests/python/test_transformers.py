import filecmp
import json
import os
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator, DistributedType
from support import flip
from trainers import launch_forks
from transformers import GPT2LMHeadModel
from transformers_jobs import (
    IS_TRANSFORMERS_4,
    STEPS,
    At,
    Samples,
    _cheap_collections,  # noqa: F401 (a fixture)
    assert_same_weights,
    become_rank,
    lora_model,
    losses,
    make,
    needs_transformers_5,
    obstruct,
    steps_in,
    tiny_model,
    trained,
)

import headrace as hr
from headrace.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:training waits", "ignore:fan_in_fan_out")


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
        {"group_by_length": True}
        if IS_TRANSFORMERS_4
        else {"train_sampling_strategy": "group_by_length"},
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


def test_the_end_of_an_epoch_is_evaluated_once_whichever_side_of_it_the_save_was(tmp_path):
    def evaluations(trainer):
        return [(e["step"], e["eval_loss"]) for e in trainer.state.log_history if "eval_loss" in e]

    for strategy in ("steps", "epoch"):
        arguments = {"eval_strategy": "epoch", "save_strategy": strategy, "save_steps": 6}
        whole = trained(tmp_path / strategy, **arguments)
        resumed = trained(
            tmp_path / f"{strategy}-again", tmp_path / strategy / "checkpoint-6", **arguments
        )
        assert (losses(resumed), evaluations(resumed)) == (losses(whole), evaluations(whole))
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
    with pytest.raises(RuntimeError, match=r"resume it with hr\.transformers\.Trainer.*attach"):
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
    assert tried == list("7653")
    assert "checkpoint-4/manifest.json" in str(caught[0].message)
    assert losses(resumed) == losses(whole)


@pytest.mark.parametrize(
    ("strategy", "limit", "left"),
    [
        ("steps", 1, [2]),
        ("steps", 2, [2, 5]),
        pytest.param("best", 2, [1, 2], marks=needs_transformers_5),
    ],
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
            save_strategy="steps" if IS_TRANSFORMERS_4 else "best",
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


def test_a_checkpoint_that_was_being_replaced_comes_back(unbroken, run):
    whole, folder = unbroken
    shutil.copytree(folder / "checkpoint-7", run / "_headrace/replaced/checkpoint-7")
    assert losses(trained(run, True)) == losses(whole)


def test_what_is_not_supported_is_left_to_the_stock_code_or_refused(run):
    class Custom(hr.transformers.Trainer):
        def _save_scaler(self, output_dir):
            pass

    with pytest.warns(UserWarning, match="Custom's own _save_scaler, the stock code writes"):
        trained(run, kind=Custom, max_steps=1)
    assert (run / "checkpoint-1/rng_state.pth").exists()
    with pytest.raises(hr.UsageError, match="does not work with Custom's own _save_scaler"):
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


def ddp_job(rank, size, folder):
    become_rank(rank, size)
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

    def objects_gathered(steps):
        settings = arguments | {"max_steps": steps, "save_strategy": "no", "save_total_limit": 1}
        gather = mock.Mock(wraps=torch.distributed.all_gather_object)
        with mock.patch("torch.distributed.all_gather_object", gather):
            trained(folder / f"ready-{steps}", options={"save_when_ready": True}, **settings)
        return gather.call_count

    assert 0 < objects_gathered(2) == objects_gathered(6)

    obstruct(folder / "failing", 2)
    with pytest.raises(hr.RankError if rank else hr.StorageError, match="checkpoint-2"):
        trained(folder / "failing", **arguments)


def killed_job(_rank, _size, folder):
    def die():
        trainer._checkpointer.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    trainer = make(folder / "run", callbacks=[At(5, die)], save_total_limit=1)
    trainer.train()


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
