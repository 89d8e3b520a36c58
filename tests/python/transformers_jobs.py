"""Tiny jobs for the Hugging Face Trainer."""

import gc
import os
import random

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import headrace as hr

STEPS = 9  # an epoch has 6
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
needs_transformers_5 = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="new in Transformers 5")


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


def make(
    run,
    kind=None,
    model=None,
    data=None,
    callbacks=(),
    options=None,
    settings=TrainingArguments,
    **arguments,
):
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
        settings(str(run), **defaults | arguments),
        train_dataset=data or Samples(),
        eval_dataset=Samples(noisy=False, size=2),
        callbacks=list(callbacks),
        **options or {},
    )


def trained(run, resume=None, **arguments):
    trainer = make(run, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def become_rank(rank, size, device="cpu"):
    """Sets what torchrun would. On a GPU, all ranks share the first."""
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank if device == "cpu" else 0),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        OMP_NUM_THREADS="1",
    )


def losses(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def steps_in(run):
    return sorted(int(each.name.split("-")[1]) for each in run.glob("checkpoint-*/"))


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def obstruct(run, step):
    """Makes that step's commit fail, since it cannot rename a folder over a file."""
    run.mkdir(exist_ok=True)
    (run / f"checkpoint-{step}").touch()


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """The Trainer collects garbage in each run, which would take longer than the run."""
    gc.freeze()
    yield
    gc.unfreeze()
