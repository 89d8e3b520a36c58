"""Decides from a Trainer's set-up whether we can write its checkpoints, and in the background."""

import sys
from typing import Any

import transformers
from accelerate.utils import DistributedType
from transformers.trainer_utils import HubStrategy
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from headrace._framework import _frameworks
from headrace.transformers import _compat

_PLAIN_JOBS = {DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU}


def foreign_engine(trainer: Any) -> str | None:
    """Names the engine, such as DeepSpeed, that holds the model or optimizer in its own form."""
    if (kind := trainer.accelerator.distributed_type) not in _PLAIN_JOBS:
        return str(kind.value)
    if is_sagemaker_mp_enabled():
        return "SageMaker's model parallelism"
    if (device := trainer.args.device.type) not in {"cpu", "cuda"}:
        return f"a device of type {device}"
    if _frameworks.distributed(list(trainer.model.parameters())):
        return "a model that is sharded"
    return None


def unsupported_reason(trainer: Any, ours: type) -> str | None:
    """Returns why the stock code has to write this Trainer's checkpoints, or None."""
    args, model = trainer.args, _compat.bare_model(trainer)
    if engine := foreign_engine(trainer):
        return engine
    if args.world_size > 1:
        # With the first there is no common folder, and with the second no common step.
        for option in ("save_on_each_node", "enable_jit_checkpoint"):
            if getattr(args, option):
                return f"{option} on several ranks"
    if not has_adapters(model):
        if getattr(model, "hf_quantizer", None):
            return "a quantized model"
        if any(each.is_meta for each in model.parameters()):
            return "a model that is offloaded"
        stock = transformers.PreTrainedModel
        if isinstance(model, stock) and type(model).save_pretrained is not stock.save_pretrained:
            return f"{type(model).__name__}'s own save_pretrained"
    kinds = type(trainer).__mro__
    for position, kind in enumerate(kinds[: kinds.index(transformers.Trainer)]):
        for name in _compat.SAVING_METHODS:
            leads_to_ours = name == "_save_checkpoint" and position <= kinds.index(ours)
            if name in vars(kind) and not leads_to_ours:
                return f"{kind.__name__}'s own {name}"
    return None


def checkpoint_reader(trainer: Any, ours: Any) -> str | None:
    """Names the callback or option, if any, that reads each checkpoint right after its save."""
    if type(trainer)._save_checkpoint is not ours._save_checkpoint:
        return f"{type(trainer).__name__}._save_checkpoint"
    if trainer.args.push_to_hub and trainer.args.hub_strategy != HubStrategy.END:
        return "push_to_hub"
    callbacks = filter(_reads_checkpoints, trainer.callback_handler.callbacks)
    return next((f"{type(each).__name__}.on_save" for each in callbacks), None)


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
