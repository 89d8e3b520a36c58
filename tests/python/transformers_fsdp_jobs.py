"""Jobs of the Trainer under FSDP2, for the host and for a GPU."""

import contextlib
import warnings
from unittest import mock

import peft
import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.tensor import DTensor
from transformers_jobs import At, become_rank, lora_model, losses, make, tiny_model

from headrace.cli import main

MODELS = {"whole": tiny_model, "lora": lora_model}


def sharded(run, model, device, **arguments):
    """Returns a Trainer under FSDP2. On the host, Accelerate never chooses that by itself."""
    arguments |= {"model": model, "max_steps": 4, "ddp_backend": torch.distributed.get_backend()}
    if device != "cpu":
        model.config._attn_implementation = "eager"  # the others' gradients vary from run to run
        config = {"version": 2, "fsdp_version": 2}
        return make(
            run, use_cpu=False, fsdp="full_shard auto_wrap", fsdp_config=config, **arguments
        )
    trainer = make(run, **arguments)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    trainer.accelerator.state.fsdp_plugin = plugin
    PartialState().distributed_type = AcceleratorState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    return trainer


def whole(tensors):
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).cpu().clone()
        for name, each in tensors.items()
    }


def whole_state(trainer):
    """Returns the weights and the optimizer's moments, gathered."""
    state = dict(trainer.model.state_dict())
    for number, moments in trainer.optimizer.state_dict()["state"].items():
        state |= {f"{number}.{name}": each for name, each in moments.items()}
    return whole(state)


class AtStart(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_train_begin(self, *_, **__):
        self.action()


def state_at_resume(trainer, checkpoint):
    """Trains on from a checkpoint, and returns the state that it began with."""
    state = {}
    trainer.add_callback(AtStart(lambda: state.update(whole_state(trainer))))
    trainer.train(checkpoint)
    assert trainer.state.global_step == 4
    return state


def assert_equal(state, other):
    torch.testing.assert_close(state, other, rtol=0, atol=0)


def sharded_job(rank, size, folder, device="cpu"):
    become_rank(rank, size, device)
    warnings.filterwarnings("error", ".*(training waits|the stock code writes)")
    for name, model in MODELS.items():
        check_exact_resume(rank, folder / name, model, device)


def check_exact_resume(rank, run, model, device):
    def record():
        state = whole_state(first)
        if rank == 0:
            torch.save(state, run.with_suffix(".pt"))

    def save_without_a_gather(*arguments):
        forbidden = mock.patch.object(DTensor, "redistribute", side_effect=AssertionError)
        with forbidden if model is tiny_model else contextlib.nullcontext():
            save(*arguments)

    # An evaluation comes before each save, and leaves some parameters unsharded.
    arguments = {"save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    first = sharded(run, model(), device, callbacks=[At(2, record)], **arguments)
    save, first._save_checkpoint = first._save_checkpoint, save_without_a_gather
    first.reads_checkpoints = False
    first.train()
    assert any(isinstance(each, DTensor) for each in first.model.parameters())

    arguments |= {"load_best_model_at_end": True}
    second = sharded(run.with_suffix(".again"), model(1), device, **arguments)
    second.train(run / "checkpoint-2")
    assert losses(second) == losses(first)
    assert second.state.best_global_step == 4
    assert_equal(whole_state(second), whole_state(first))


def resized_job(rank, size, folder, device="cpu"):
    become_rank(rank, size, device)
    for name, model in MODELS.items():
        trainer = sharded(folder / f"{name}.resized", model(1), device)
        state = state_at_resume(trainer, folder / name / "checkpoint-2")
        assert_equal(state, torch.load(folder / f"{name}.pt"))


def check_alone(folder):
    """Resumes the sharded checkpoints with no FSDP, and opens them as their users would."""
    assert main(["export", str(folder / "whole/checkpoint-2"), str(folder / "out")]) == 0
    opened = {
        "whole": transformers.AutoModelForCausalLM.from_pretrained(folder / "out"),
        "lora": peft.PeftModel.from_pretrained(tiny_model(), folder / "lora/checkpoint-2"),
    }
    for name, model in MODELS.items():
        saved = torch.load(folder / f"{name}.pt")
        trainer = make(folder / f"{name}.alone", model=model(1), max_steps=4)
        assert_equal(state_at_resume(trainer, folder / name / "checkpoint-2"), saved)
        weights = dict(opened[name].state_dict())
        assert_equal(weights, {key: saved[key] for key in weights})
