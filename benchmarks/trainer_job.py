"""A Trainer's own loop, taken one step at a time, and the two ways in which it can save."""

import queue
import threading
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

import headrace as hr
from benchmarks.job import Job
from benchmarks.saver import Peer, Saver

MODEL = "distilbert/distilgpt2"


def _sft_trainer(model: Any, arguments: dict[str, Any], samples: Any, tokenizer: Any) -> Any:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer.
    import datasets
    import tokenizers
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    datasets.disable_progress_bars()
    if tokenizer is None:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, unk_token="end"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"] for row in samples]})
    return SFTTrainer(model, SFTConfig(**arguments), train_dataset=data, processing_class=tokenizer)


class TrainerJob(TrainerCallback):
    """The loop runs on a thread, and rests at the end of each step, where it would save."""

    leads = True

    def __init__(self, directory: Path, *, tiny: bool, of_trl: bool = False) -> None:
        transformers.logging.disable_progress_bar()
        model: Any = (
            Job.gpt2(tiny=True).model if tiny else AutoModelForCausalLM.from_pretrained(MODEL)
        )
        samples: Any = [
            {"input_ids": tokens, "labels": tokens}
            for tokens in torch.randint(model.config.vocab_size, (1000, 128))
        ]
        arguments: dict[str, Any] = {
            "output_dir": str(directory),
            "max_steps": 10**6,
            "per_device_train_batch_size": 1,
            "logging_strategy": "no",
            "save_strategy": "no",
            "save_total_limit": 1,
            "use_cpu": True,
            "bf16": False,
            "disable_tqdm": True,
            "report_to": "none",
        }
        tokenizer: Any = None if tiny else AutoTokenizer.from_pretrained(MODEL)
        if of_trl:
            trainer = _sft_trainer(model, arguments, samples, tokenizer)
        else:
            trainer = transformers.Trainer(
                model,
                TrainingArguments(**arguments),
                transformers.default_data_collator,
                train_dataset=samples,
                processing_class=tokenizer,
            )
        self.stock_class = type(trainer)
        self.trainer: Any = hr.transformers.attach(trainer)
        self.trainer.add_callback(self)
        self.trainer.remove_callback(transformers.PrinterCallback)
        self.state: dict[str, Any] = {}
        self._goes_on: queue.Queue[bool] = queue.Queue()
        self._outcomes: queue.Queue[Exception | None] = queue.Queue()
        self._loop = threading.Thread(target=self._train, daemon=True)
        self._loop.start()
        self._await_step()

    def backward(self) -> torch.Tensor:
        """The whole step."""
        self._goes_on.put(True)
        self._await_step()
        return torch.zeros(())

    def update(self) -> None:
        pass

    def barrier(self) -> None:
        pass

    def close(self) -> None:
        self._goes_on.put(False)
        self._loop.join()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:  # noqa: ARG002
        self._outcomes.put(None)
        control.should_training_stop = not self._goes_on.get()

    def _train(self) -> None:
        try:
            self.trainer.train()
        except Exception as error:
            self._outcomes.put(error)

    def _await_step(self) -> None:
        if error := self._outcomes.get():
            raise error


class Ours(Saver):
    name = "hr.transformers.Trainer"
    job: TrainerJob

    def save(self, _step: int) -> None:
        self.job.trainer._save_checkpoint(self.job.trainer.model, None)

    def durable(self) -> bool:
        checkpointer = self.job.trainer._checkpointer
        return checkpointer is None or bool(checkpointer.ready())

    def idle(self) -> bool:
        return self.durable()

    def finish(self) -> None:
        if checkpointer := self.job.trainer._checkpointer:
            checkpointer.wait()
        super().finish()


class Stock(Peer[TrainerJob]):
    """It deletes the older checkpoint itself, but syncs nothing."""

    name = "the stock Trainer"

    def save(self, _step: int) -> None:
        trainer = self.job.trainer
        usual, trainer.args.output_dir = trainer.args.output_dir, str(self.directory)
        self.job.stock_class._save_checkpoint(trainer, trainer.model, None)
        trainer.args.output_dir = usual
        folder = self.directory / f"checkpoint-{trainer.state.global_step}"
        self._synced = self._background.submit(self.sync, lambda: None, folder)
        self._unchecked.append(self._synced)
