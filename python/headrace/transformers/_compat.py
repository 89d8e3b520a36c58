"""The private members of Transformers that this package uses.

The private methods that our Trainer overrides are in _trainer.py. tests/python/test_releases.py
lists both kinds, and fails when a release of Transformers drops or changes one.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

# The stock Trainer writes a checkpoint through these methods. Our save does not call them all, so
# it would leave out whatever a subclass's override adds.
SAVING_METHODS = (
    "save_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
    "_save_checkpoint",
)
# For each of these loggers, a function that says whether it uploads the checkpoint in `on_save`.
UPLOADS: dict[str, Callable[[Any], Any]] = {
    "WandbCallback": lambda callback: callback._log_model == "checkpoint",
    "MLflowCallback": lambda callback: getattr(callback, "_log_artifacts", True),
    "TrackioCallback": lambda _: False,
}


def run_folder(trainer: Any, trial: Any) -> Path:
    """Returns the output folder, or the trial's own folder in a hyperparameter search."""
    return Path(trainer._get_output_dir(trial))


def save_model(trainer: Any, folder: Path, state_dict: dict[str, Any] | None = None) -> None:
    """Writes the weights, configuration, tokenizer and arguments with the stock code."""
    trainer._save(str(folder), state_dict=state_dict)


def push_to_hub(trainer: Any, checkpoint: Path) -> None:
    trainer._push_from_checkpoint(str(checkpoint))


def unlogged_loss(trainer: Any) -> dict[str, Any]:
    """Returns the sum of the losses since the last log, and the step of that log."""
    return {"loss": trainer._tr_loss, "since": trainer._globalstep_last_logged}


def add_unlogged_loss(trainer: Any, unlogged: dict[str, Any]) -> None:
    """Makes the next logged loss a mean over the steps before the resume too."""
    trainer._tr_loss += unlogged["loss"].to(trainer._tr_loss.device)
    trainer._total_loss_scalar -= unlogged["loss"].item()
    trainer._globalstep_last_logged = unlogged["since"]


def epoch_arguments(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns the arguments of a call of `_run_epoch` by name."""
    return inspect.signature(transformers.Trainer._run_epoch).bind(*args, **kwargs).arguments


def log_save_evaluate_last_epoch(trainer: Any, epoch: dict[str, Any]) -> None:
    """Does what was due at the end of the epoch before the one that has these arguments."""
    trainer._maybe_log_save_evaluate(
        trainer._tr_loss,
        None,
        epoch["model"],
        epoch["trial"],
        epoch["epoch"] - 1,
        epoch["ignore_keys_for_eval"],
        epoch["start_time"],
    )


def has_loaded_adapters(model: Any) -> bool:
    """Whether adapters were added by the model's own `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def bare_model(trainer: Any) -> Any:
    """Returns the model without `torch.compile`'s wrapper. Accelerate's way would modify it."""
    return getattr(trainer.model, "_orig_mod", trainer.model)
