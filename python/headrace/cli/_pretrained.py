"""Predicts how `from_pretrained` will load exported weights, by asking Transformers if it can."""

import copy
import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

_OUTPUT_EMBEDDING = "lm_head.weight"
_INPUT_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|shared)\.weight$")


def ties_again(config: dict[str, Any], key: str, first: str) -> bool:
    """Whether the loader is sure to tie `key` to `first`. Writing both names is always safe."""
    return (
        config.get("tie_word_embeddings") is True
        and key == _OUTPUT_EMBEDDING
        and _INPUT_EMBEDDING.search(first) is not None
    )


@dataclass(frozen=True)
class Architecture:
    """A model's tensors by name, each with and without the prefix of its base model."""

    float32: set[str]  # those that load as float32, whatever the model's dtype
    linear: set[str]  # the weights of `torch.nn.Linear` layers


def architecture_of(config: dict[str, Any], dtype: str) -> Architecture | None:
    """Builds the model on the meta device. Returns None if Transformers is absent or cannot.

    This takes seconds, for the imports. It runs no code that the checkpoint names.
    """
    # The constructors of some models would otherwise fetch kernels or backbones from the Hub.
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _architecture_of(copy.deepcopy(config), dtype)
    except Exception:  # a model's constructor may raise anything for a configuration
        return None


def _architecture_of(settings: dict[str, Any], dtype: str) -> Architecture | None:
    import torch
    import transformers

    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    names = settings.get("architectures")
    kind: Any = transformers.MODEL_MAPPING.get(type(config), object)
    if names:
        kind = getattr(transformers, names[0])
    if not issubclass(kind, transformers.PreTrainedModel):
        return None
    with torch.device("meta"):
        model = kind._from_config(config, dtype=getattr(torch, dtype))
    kept = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == "float16":
        kept += model._keep_in_fp32_modules or ()
    float32 = {
        name
        for name, tensor in model.state_dict().items()
        if tensor.dtype == torch.float32
        or any(re.search(each.replace("*", ".*"), name) for each in kept)
    }
    linear = {
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear)
    }
    prefix = f"{model.base_model_prefix}."

    def spellings(keys: set[str]) -> set[str]:
        return keys | {prefix + key for key in keys} | {key.removeprefix(prefix) for key in keys}

    return Architecture(spellings(float32), spellings(linear))
