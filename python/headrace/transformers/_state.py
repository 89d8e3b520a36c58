"""Collects a Trainer's objects as the entries of a state."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from headrace.torch._state._rng import Rng
from headrace.transformers._compat import bare_model
from headrace.transformers._support import has_adapters


def weights_of(trainer: Any, model: Any) -> dict[str, Any]:
    """Returns the entry for the weights. `model` is the Trainer's model, wrapped or not."""
    bare = bare_model(trainer)
    if not has_adapters(bare):
        return {"model": model}
    # PEFT opens the adapters' own files. A resume reads this copy, which is verified and exact.
    return {"trained": {name: each for name, each in bare.named_parameters() if each.requires_grad}}


def training_state_of(trainer: Any) -> dict[str, Any]:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    state = {
        "optimizer": optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
        "rng": Rng(),
    }
    return {name: each for name, each in state.items() if each is not None}


def metrics_of(trainer: Any) -> dict[str, float]:
    """Returns the numbers that were logged at the current step."""
    metrics: dict[str, float] = {}
    for logged in reversed(trainer.state.log_history):
        if logged.get("step") != trainer.state.global_step:
            break
        metrics = {k: v for k, v in logged.items() if isinstance(v, float)} | metrics
    return metrics
