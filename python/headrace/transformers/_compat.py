"""The private members of Transformers and TRL that this package uses.

The methods that we override are in _overrides.py. `changed_hook` checks both kinds when a trainer
is attached, so that a new release is judged by what it has changed, and not by its number.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from accelerate import skip_first_batches

CHECKPOINT_SAVER = "_save_checkpoint"
WEIGHT_SAVERS = ("save_model", "_save")
WEIGHT_LOADER = "_load_from_checkpoint"
STATE_SAVERS = ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
STATE_LOADERS = ("_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")
# The Trainer's methods that we call or override, and their first parameters.
HOOKS = {
    "_get_output_dir": "trial",
    "_load_best_model": "",
    "_load_callback_state": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_maybe_log_save_evaluate": (
        "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time"
    ),
    "_push_from_checkpoint": "checkpoint_folder",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "_save_scaler": "output_dir",
    "get_batch_samples": "epoch_iterator num_batches device",
    "log": "logs",
    "save_model": "output_dir _internal_call",
    "set_initial_training_values": "args dataloader",
    "train": "resume_from_checkpoint trial ignore_keys_for_eval",
    "training_step": "model inputs",
}
# `Inner` and `Outer` pass only the listed parameters of these on.
_FIXED_HOOKS = {CHECKPOINT_SAVER, WEIGHT_LOADER, *STATE_SAVERS, *STATE_LOADERS, "_load_best_model"}
# We read or set these attributes, so the stock code has to go on using them.
_ATTRIBUTES = ("_globalstep_last_logged", "_total_loss_scalar", "train_dataloader")
# For each of these loggers, a function that says whether it uploads the checkpoint in `on_save`.
UPLOADS: dict[str, Callable[[Any], Any]] = {
    "WandbCallback": lambda callback: callback._log_model == "checkpoint",
    "MLflowCallback": lambda callback: getattr(callback, "_log_artifacts", True),
    "TrackioCallback": lambda _: False,
}


def changed_hook() -> str | None:
    """Describes a change to the stock Trainer that would make us save or resume wrongly, if any."""
    stock = transformers.Trainer
    functions = {
        name: inspect.unwrap(each) for name, each in inspect.getmembers(stock, inspect.isfunction)
    }
    used = {name for each in functions.values() for name in each.__code__.co_names}
    for name, wanted in HOOKS.items():
        if name not in functions:
            return f"Trainer.{name} is gone"
        found = list(inspect.signature(functions[name]).parameters)[1:]
        if (found if name in _FIXED_HOOKS else found[: len(wanted.split())]) != wanted.split():
            return f"Trainer.{name} takes ({', '.join(found)})"
    for name in functions[CHECKPOINT_SAVER].__code__.co_names:
        if name in functions and name.startswith(("save", "_save")) and name not in HOOKS:
            return f"Trainer.{CHECKPOINT_SAVER} also calls {name}"
    for name in (*HOOKS, *_ATTRIBUTES):
        if name not in used and name != "train":
            return f"the Trainer no longer uses {name}"
    return None


def run_folder(trainer: Any, trial: Any) -> str:
    """Returns the output folder, or the trial's own folder in a hyperparameter search."""
    return str(trainer._get_output_dir(trial))


def save_training_state(trainer: Any, folder: Path) -> None:
    """Calls the methods through which the stock code writes all but the weights."""
    for name in STATE_SAVERS:
        getattr(trainer, name)(str(folder))


def save_model(trainer: Any, folder: Path, state_dict: dict[str, Any] | None = None) -> None:
    """Writes the weights, configuration, tokenizer and arguments with the stock code."""
    trainer._save(str(folder), state_dict=state_dict)


def push_to_hub(trainer: Any, checkpoint: Path) -> None:
    trainer._push_from_checkpoint(str(checkpoint))


def running_loss(trainer: Any, last_seen: Any) -> Any:
    """Returns the sum of the losses since the last log. Transformers 4 has no attribute for it."""
    return getattr(trainer, "_tr_loss", last_seen)


def last_log(trainer: Any) -> int:
    """Returns the step of the last log."""
    return int(trainer._globalstep_last_logged)


def continue_log(trainer: Any, step: int, carried_loss: float) -> None:
    """Makes the next logged loss a mean since `step`, and leaves a loss out of the run's total."""
    trainer._globalstep_last_logged = step
    trainer._total_loss_scalar -= carried_loss


def log_save_evaluate(trainer: Any, running_loss: Any, *from_trial_on: Any) -> None:
    trainer._maybe_log_save_evaluate(running_loss, None, trainer.model_wrapped, *from_trial_on)


def batch_skipper(trainer: Any) -> Callable[[Any, int], Any]:
    """Returns the function with which the Trainer leaves out a loader's first batches."""
    skip: Callable[[Any, int], Any] = getattr(trainer, "get_resumed_dataloader", skip_first_batches)
    return skip


def rollouts_of(trainer: Any) -> dict[str, Any]:
    """Returns the completions that TRL's GRPO or RLOO has generated for later steps, if any."""
    if not hasattr(trainer, "_buffered_inputs") or not hasattr(trainer, "num_iterations"):
        return {}
    are_used_again = trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations)
    return {"step": trainer._step, "inputs": trainer._buffered_inputs if are_used_again else None}


def set_rollouts(trainer: Any, rollouts: dict[str, Any]) -> None:
    trainer._step, trainer._buffered_inputs = rollouts["step"], rollouts["inputs"]


def has_loaded_adapters(model: Any) -> bool:
    """Whether adapters were added by the model's own `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def bare_model(trainer: Any) -> Any:
    """Returns the model without `torch.compile`'s wrapper. Accelerate's way would modify it."""
    return getattr(trainer.model, "_orig_mod", trainer.model)


def persistent_buffers(layer: Any) -> dict[str, Any]:
    """Returns a layer's own buffers that belong in its state dict."""
    left_out = layer._non_persistent_buffers_set
    return {name: each for name, each in layer.named_buffers(recurse=False) if name not in left_out}
