"""Short runs of the Hugging Face and Lightning trainers, with our checkpoints and with their own.

A run saves at every step, and the stock trainers' files are synced as ours are.
"""

import copy
import gc
import itertools
import logging
import multiprocessing
import shutil
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

import headrace as hr
from benchmarks.disk import fsync
from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.timing import timed
from benchmarks.wide.case import Calls, Case, Costs, Inputs
from benchmarks.wide.race import race
from headrace.transformers._read_watch import watch_for_reads

STEPS = 3
# The number of layers, and of heads of 16 channels.
MODELS = {"a tiny GPT-2": (1, 1), "48 narrow layers": (48, 1), "4 wide layers": (4, 24)}


class _SyncFolder(transformers.TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:  # noqa: ARG002
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        for path in (*folder.iterdir(), folder, folder.parent):
            fsync(path)


def _hugging_face(is_ours: bool, model: Any, sample: Any, folder: Path, resumes: bool) -> None:
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS + resumes,
        per_device_train_batch_size=1,
        logging_strategy="no",
        save_strategy="no" if resumes else "steps",
        save_steps=100 if resumes else 1,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    samples: Any = [{"input_ids": sample, "labels": sample}] * 10
    kind = hr.transformers.Trainer if is_ours else transformers.Trainer
    trainer = kind(model, arguments, train_dataset=samples)
    trainer.remove_callback(transformers.PrinterCallback)
    if not is_ours:
        trainer.add_callback(_SyncFolder)
    if resumes:
        trainer.add_callback(_NoSaves)
    trainer.train(resume_from_checkpoint=resumes or None)


class _NoSaves(transformers.TrainerCallback):
    """A resumed run would take its interval between saves from the checkpoint."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:  # noqa: ARG002
        control.should_save = False


class _Module(lightning.LightningModule):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


class _SyncedFiles(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint, path, storage_options)
        fsync(Path(path))
        fsync(Path(path).parent)


def _lightning(is_ours: bool, model: Any, sample: Any, folder: Path, resumes: bool) -> None:
    kind = hr.lightning.ModelCheckpoint if is_ours else ModelCheckpoint
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=STEPS + resumes,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[kind(folder, every_n_train_steps=100 if resumes else 1)],
        plugins=None if is_ours else [_SyncedFiles()],
    )
    newest = next(folder.glob("*.ckpt")) if resumes else None
    samples: Any = [sample] * 10
    trainer.fit(_Module(model), torch.utils.data.DataLoader(samples), ckpt_path=newest)


Train = Callable[[bool, Any, Any, Path, bool], None]


def _runs(train: Train, shape: tuple[int, int], resumes: bool, inputs: Inputs) -> Calls:
    layers, heads = shape
    config: Any = {"n_layer": inputs.size(layers), "n_head": inputs.size(heads)}
    config |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config |= {"n_embd": 16 * config["n_head"], "vocab_size": inputs.between(500, 1000)}
    original = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **config))
    sample = torch.tensor(inputs.rng.integers(500, size=8))

    def run(is_ours: bool, resumes: bool) -> Any:
        model, folder = copy.deepcopy(original), inputs.folder / ("ours" if is_ours else "stock")
        if not resumes and folder.exists():
            shutil.rmtree(folder)
        train(is_ours, model, sample, folder, resumes)
        return model.state_dict()

    if resumes:
        run(True, False)
        run(False, False)
    return Calls(partial(run, True, resumes), partial(run, False, resumes))


def _deepcopy_seconds(count: int, watched: Path | None) -> float:
    if watched:
        with watch_for_reads(watched, (), lambda: None):
            pass
    value = [{"id": index, "sizes": [index, 2.0], "name": str(index)} for index in range(count)]
    return min(timed(partial(copy.deepcopy, value)) for _ in range(5))


def _after_a_watch(inputs: Inputs) -> Costs:
    """A subclass's save adds an audit hook for good, so each sample has a process of its own."""

    def sample(watched: Path | None) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_deepcopy_seconds, inputs.size(2000), watched).result()

    return Costs(partial(sample, inputs.folder), partial(sample, None))


CASES = [
    Case(
        f"{trainer}: {'a resume and a step' if resumes else f'{STEPS} steps and saves'} of {name}",
        "the stock one",
        partial(_runs, train, shape, resumes),
    )
    for (trainer, train), (name, shape), resumes in itertools.product(
        {"Trainer": _hugging_face, "Lightning": _lightning}.items(), MODELS.items(), (False, True)
    )
]
CASES.append(Case("Trainer: deepcopy after a subclass's save", "before", _after_a_watch))


def measure(settings: Settings) -> Iterator[Figure]:
    torch.set_num_threads(1)
    gc.freeze()  # The Trainer's own collections would otherwise outlast a short run.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    # At a rehearsal's size, the models are all alike.
    return race(
        [case for case in CASES if not settings.tiny or "layers" not in case.name], settings
    )
