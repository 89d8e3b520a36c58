"""Collects a Trainer's objects as the entries of a state."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn import Module

from headrace._state._flatten import join
from headrace.torch._state._module_names import plain_names
from headrace.torch._state._rng import Rng
from headrace.transformers._compat import bare_model, persistent_buffers
from headrace.transformers._support import has_adapters, is_sharded, writes_own_weights


def weights_of(trainer: Any, model: Any) -> dict[str, Any]:
    """Returns the entries for the weights. `model` is the Trainer's model, wrapped or not."""
    if has_adapters(bare_model(trainer)) or writes_own_weights(trainer):
        return trained_state_of(trainer)
    return {"model": model}


def trained_state_of(trainer: Any) -> dict[str, Any]:
    """Returns what training changes, for a model whose files PEFT or a subclass writes.

    A resume reads this copy after those files, because it is exact, and they may lack the buffers.
    """
    model = bare_model(trainer)
    entries = {"buffers": _plainly_named(model, _buffers_of(model))}
    if is_sharded(trainer):
        _reshard(model)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    entries["trained"] = _plainly_named(model, trained) if is_sharded(trainer) else trained
    return {name: each for name, each in entries.items() if each}


def gathered_adapters(trainer: Any) -> dict[str, Tensor] | None:
    """Returns the whole tensors that PEFT's files need, if they are sharded. All ranks call it."""
    model = bare_model(trainer)
    if not (has_adapters(model) and is_sharded(trainer)):
        return None
    wanted = {
        name: each.detach()
        for name, each in model.state_dict(keep_vars=True).items()
        if each.requires_grad or not model.peft_config.keys().isdisjoint(name.split("."))
    }
    device = trainer.args.device  # FSDP may keep its shards on the host.
    on_device = ((name, each.to(device)) for name, each in wanted.items())
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in on_device
    }


def _buffers_of(model: Module) -> dict[str, Tensor]:
    """Returns the persistent buffers, but for those of layers that hold quantized weights so."""
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    buffers: dict[str, Tensor] = {}
    for prefix, layer in model.named_modules():
        own = persistent_buffers(layer)
        if not (is_quantized and any("weight" in name for name in own)):
            buffers |= {join(prefix, name): each for name, each in own.items() if not each.is_meta}
    return buffers


def _plainly_named(model: Module, tensors: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(plain_names(model, list(tensors)), tensors.values(), strict=True))


def _reshard(model: Module) -> None:
    """Puts the shards back in the layers. An evaluation leaves whole parameters in some."""
    for layer in model.modules():
        if isinstance(layer, FSDPModule):
            layer.reshard()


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
