"""Decides from a Trainer's set-up whether we can write its checkpoints, and in the background."""

import sys
from typing import Any

import transformers
from accelerate.utils import DistributedType
from torch.distributed.fsdp import FSDPModule
from transformers.trainer_utils import HubStrategy
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from headrace._framework import _frameworks
from headrace.transformers import _compat, _subclasses

_PLAIN_JOBS = {DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU}


def foreign_engine(trainer: Any) -> str | None:
    """Names the engine, such as DeepSpeed, that holds the model or optimizer in its own form."""
    accelerator = trainer.accelerator
    if (kind := accelerator.distributed_type) == DistributedType.FSDP:
        if accelerator.state.fsdp_plugin.fsdp_version != 2:
            return "FSDP1"
    elif kind not in _PLAIN_JOBS:
        return str(kind.value)
    if is_sagemaker_mp_enabled():
        return "SageMaker's model parallelism"
    if (device := trainer.args.device.type) not in {"cpu", "cuda"}:
        return f"a device of type {device}"
    if (getattr(trainer.model, "tp_size", None) or 1) > 1:
        return "tensor parallelism"
    if kind != DistributedType.FSDP and _frameworks.distributed(list(trainer.model.parameters())):
        return "a model that is sharded at load"
    return None


def unsupported_reason(trainer: Any) -> str | None:
    """Returns why the stock code has to write this Trainer's checkpoints, or None."""
    args, model = trainer.args, _compat.bare_model(trainer)
    if engine := foreign_engine(trainer):
        return engine
    if args.world_size > 1:
        # With the first there is no common folder, and with the second no common step.
        for option in ("save_on_each_node", "enable_jit_checkpoint"):
            if getattr(args, option, False):
                return f"{option} on several ranks"
    if not has_adapters(model):
        if getattr(model, "hf_quantizer", None):
            return "a quantized model"
        if any(each.is_meta for each in model.parameters()):
            return "a model that is offloaded"
    if is_sharded(trainer):
        # Both need the weights gathered, and the stock loader needs its own files.
        if writes_own_weights(trainer):
            return "FSDP and weights in a layout of their own"
        if pushes_checkpoints(args):
            return "FSDP and push_to_hub"
    for name in (*_compat.STATE_SAVERS, *_compat.STATE_LOADERS):
        if kind := _subclasses.replaced_by(trainer, name):
            return f"{kind.__name__}'s own {name}"
    return None


def is_sharded(trainer: Any) -> bool:
    return isinstance(_compat.bare_model(trainer), FSDPModule)


def writes_own_weights(trainer: Any) -> bool:
    """Whether the trainer's or the model's class has to write the weights' files."""
    model, stock = _compat.bare_model(trainer), transformers.PreTrainedModel
    if isinstance(model, stock) and type(model).save_pretrained is not stock.save_pretrained:
        return True
    has_savers = any(_subclasses.overrides(trainer, name) for name in _compat.WEIGHT_SAVERS)
    return has_savers or _subclasses.replaced_by(trainer, _compat.WEIGHT_LOADER) is not None


def checkpoint_reader(trainer: Any) -> str | None:
    """Names the callback or option, if any, that reads each checkpoint right after its save."""
    if pushes_checkpoints(trainer.args):
        return "push_to_hub"
    callbacks = filter(_reads_checkpoints, trainer.callback_handler.callbacks)
    return next((f"{type(each).__name__}.on_save" for each in callbacks), None)


def pushes_checkpoints(args: Any) -> bool:
    return bool(args.push_to_hub and args.hub_strategy != HubStrategy.END)


def _reads_checkpoints(callback: Any) -> bool:
    if hasattr(callback, "reads_checkpoints"):
        return bool(callback.reads_checkpoints)
    kind = type(callback)
    if kind.__module__.startswith("transformers.") and kind.__name__ in _compat.UPLOADS:
        return bool(_compat.UPLOADS[kind.__name__](callback))
    return getattr(callback.on_save, "__func__", None) is not transformers.TrainerCallback.on_save


def is_peft_model(model: Any) -> bool:
    """Whether PEFT wraps the model. Accelerate's own test takes 10 ms, to read package metadata."""
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def has_adapters(model: Any) -> bool:
    return is_peft_model(model) or _compat.has_loaded_adapters(model)
