"""Jobs of TRL and sentence-transformers, killed and resumed.

Their models are tiny. With HEADRACE_SOAK they are distilgpt2 and all-MiniLM-L6-v2, pretrained.
"""

import os
import signal

import datasets
import peft
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers
import trl
from trainers import launch_forks
from transformers_jobs import (
    At,
    _cheap_collections,  # noqa: F401 (a fixture)
    assert_same_weights,
    losses,
    steps_in,
)

import headrace as hr

pytestmark = pytest.mark.filterwarnings("error:training waits", "error:.*the stock code writes")

IS_REAL = "HEADRACE_SOAK" in os.environ
WORDS = ["the", "cat", "dog", "sat", "ran", "on", "under", "a", "mat", "tree"]
TEXTS = [" ".join(WORDS[(start + 3 * i) % 10] for i in range(5)) for start in range(8)]
SETTINGS = {
    "max_steps": 6,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-4 if IS_REAL else 1e-2,
    "logging_steps": 1,
    "save_steps": 3,
    "save_total_limit": 1,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The names of a language model and an encoder."""
    if IS_REAL:
        return "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
    words = {word: number for number, word in enumerate(["[END]", "[UNK]", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="[END]",
        eos_token="[END]",
        model_input_names=["input_ids", "attention_mask"],
    )
    sizes = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    made = (
        transformers.GPT2LMHeadModel(
            transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
        ),
        transformers.BertModel(transformers.BertConfig(intermediate_size=16, **sizes)),
    )
    folders = [str(tmp_path_factory.mktemp("model")) for _ in made]
    for model, folder in zip(made, folders, strict=True):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folders


def of_trl(kind, settings, run, models, columns, options=None, **arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[0])
    tokenizer.pad_token = tokenizer.eos_token
    return kind(
        transformers.AutoModelForCausalLM.from_pretrained(models[0]),
        args=settings(str(run), **SETTINGS | arguments),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer,
        **options or {},
    )


def sft(run, models, options=None):
    return of_trl(trl.SFTTrainer, trl.SFTConfig, run, models, {"text": TEXTS}, options)


def sft_with_lora(run, models):
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return sft(run, models, {"peft_config": lora})


def dpo(run, models):
    columns = {"prompt": TEXTS, "chosen": [" the cat"] * 8, "rejected": [" a tree"] * 8}
    reference = {"ref_model": transformers.AutoModelForCausalLM.from_pretrained(models[0])}
    return of_trl(trl.DPOTrainer, trl.DPOConfig, run, models, columns, reference)


def grpo(run, models):
    """Completions last for two steps, so the checkpoint comes between their two uses."""

    def letters(completions, **_):
        return [float(sum(map(ord, each)) % 17) for each in completions]

    arguments = {"num_generations": 2, "max_completion_length": 4, "steps_per_generation": 2}
    if hasattr(trl.GRPOConfig, "use_adaptive_entropy"):  # It writes a file after super().
        arguments |= {"use_adaptive_entropy": True, "entropy_target": 100.0}
    columns, options = {"prompt": TEXTS}, {"reward_funcs": letters}
    return of_trl(trl.GRPOTrainer, trl.GRPOConfig, run, models, columns, options, **arguments)


def sentences(run, models):
    model = st.SentenceTransformer(models[1], device="cpu")
    return st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(str(run), **SETTINGS),
        datasets.Dataset.from_dict({"a": TEXTS, "b": TEXTS[::-1], "score": [0.1, 0.9] * 4}),
    )


OPENERS = {
    sft: transformers.AutoModelForCausalLM.from_pretrained,
    sft_with_lora: peft.AutoPeftModelForCausalLM.from_pretrained,
    dpo: transformers.AutoModelForCausalLM.from_pretrained,
    grpo: transformers.AutoModelForCausalLM.from_pretrained,
    sentences: lambda folder: st.SentenceTransformer(folder, device="cpu"),
}


def killed_job(_rank, _size, folder, make, models):
    def die():
        trainer._checkpointer.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    transformers.set_seed(0)
    trainer = hr.transformers.attach(make(folder / "run", models))
    trainer.add_callback(At(5, die))
    trainer.train()


@pytest.mark.parametrize("make", OPENERS)
def test_a_killed_job_resumes_with_the_losses_of_an_unbroken_stock_run(tmp_path, run, models, make):
    launch_forks(killed_job, 1, tmp_path, backend=None, killed=[0], make=make, models=models)
    assert steps_in(run) == [3]

    transformers.set_seed(0)
    stock = make(tmp_path / "stock", models)
    stock.args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
    stock.train()

    resumed = hr.transformers.attach(make(run, models))
    resumed.train(resume_from_checkpoint=True)
    assert losses(resumed) == losses(stock)
    assert len(set(losses(stock))) > 2
    assert_same_weights(resumed.model, stock.model)
    assert hr.open(run).step == 6
    assert_same_weights(OPENERS[make](str(run / "checkpoint-6")), stock.model)
