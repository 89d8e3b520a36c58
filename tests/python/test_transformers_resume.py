"""Resumes of the Trainer that the stock code does not make exactly."""

import json
import os
import random

import peft
import pytest
import torch
import transformers
from transformers_jobs import (
    Samples,
    _cheap_collections,  # noqa: F401 (a fixture)
    assert_same_weights,
    losses,
    make,
    needs_transformers_5,
    tiny_model,
    trained,
)

import headrace as hr


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and another order in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        samples = Samples(noisy=False)
        return map(samples.__getitem__, random.Random(self.epoch).sample(range(12), 8))


class Counted(Samples):
    """It notes each load in a file, which workers can do too."""

    def __init__(self, record):
        super().__init__(noisy=False, size=80)
        self.record = record

    def __getitem__(self, index):
        with self.record.open("a") as record:
            record.write(".")
        return super().__getitem__(index)


def test_workers_that_draw_random_numbers(tmp_path, run):
    arguments = {"dataloader_num_workers": 2, "max_steps": 7}
    whole = trained(run, **arguments)
    resumed = trained(tmp_path / "b", run / "checkpoint-3", save_strategy="no", **arguments)
    assert losses(resumed) == losses(whole)


def test_workers_that_draw_nothing_do_not_load_the_epoch_again(tmp_path, run):
    record = tmp_path / "loads"
    arguments = {"dataloader_num_workers": 1, "save_steps": 30, "max_steps": 31}
    whole = trained(run, data=Counted(record), **arguments)
    record.unlink()
    resumed = trained(tmp_path / "b", run / "checkpoint-30", data=Counted(record), **arguments)
    assert losses(resumed) == losses(whole)
    assert record.stat().st_size < 40


def test_a_dataset_without_a_length_in_any_epoch(tmp_path, run):
    whole = trained(run, data=Stream(), max_steps=11)
    for step in (3, 4, 6):
        resumed = trained(
            tmp_path / f"{step}", run / f"checkpoint-{step}", data=Stream(), max_steps=11
        )
        assert losses(resumed) == losses(whole)
    again = trained(tmp_path / "b", tmp_path / "6/checkpoint-9", data=Stream(), max_steps=11)
    assert losses(again) == losses(whole)


@needs_transformers_5
@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step"])
def test_a_just_in_time_checkpoint_from_the_middle_of_a_step(tmp_path, run, event):
    def request(_self, _args, state, _control, **_):
        callbacks = trainer.callback_handler.callbacks
        manager = next(each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))
        manager.is_checkpoint_requested = state.global_step == 3

    arguments = {"save_strategy": "no", "logging_steps": 2}
    trainer = make(run, enable_jit_checkpoint=True, **arguments)
    requester = type("Requester", (transformers.TrainerCallback,), {event: request})
    trainer.callback_handler.callbacks.insert(0, requester())
    trainer.train()
    assert losses(trained(run, True, **arguments)) == losses(trained(tmp_path / "b", **arguments))


def test_adapters_resume_with_the_buffers_of_the_base_model(tmp_path, run):
    def job(folder, resume=None):
        torch.manual_seed(0)
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
        base = transformers.ResNetForImageClassification(config)
        model = peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["classifier.1"]))
        data = [{"pixel_values": each, "labels": 1} for each in torch.randn(8, 3, 16, 16)]
        return trained(folder, resume, model=model, data=data, max_steps=3).model

    whole = job(run)
    assert_same_weights(job(tmp_path / "b", run / "checkpoint-2"), whole)


def test_an_edit_to_the_configuration_is_not_damage(tmp_path, run, out, cli):
    whole = trained(run, max_steps=3)
    config = run / "checkpoint-2/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_positions": 8, "note": 1}))
    resumed = trained(tmp_path / "b", config.parent, model=tiny_model(1), max_steps=3)
    assert losses(resumed) == losses(whole)
    cli("verify", config.parent)
    cli("export", config.parent, out)
    assert json.loads((out / "config.json").read_text())["note"] == 1

    os.truncate(config, 50)
    with pytest.raises(hr.DamageError, match=r"config\.json"):
        trained(tmp_path / "c", config.parent)
