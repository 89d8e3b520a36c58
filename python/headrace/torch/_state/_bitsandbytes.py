"""Restores the quantization state of bitsandbytes' layers, which their own loaders ignore."""

from typing import Any

from torch.nn import Module

NEEDS_ITS_LAYER = (
    "it is a quantized weight of bitsandbytes, whose scales only its layer saves; put the layer or "
    "the model in the state"
)


def is_quantized(weight: Any) -> bool:
    kind = type(weight).__name__
    if kind == "Params4bit":
        return weight.quant_state is not None
    return kind == "Int8Params" and not weight.is_floating_point()


def load_quantization(layer: Module, prefix: str, state: dict[str, Any]) -> None:
    """Gives `layer` its quantization state, and removes that from `state`.

    It does nothing for other layers. `prefix` starts the layer's keys in the state dict.
    """
    own = Module.named_parameters(layer, recurse=False, remove_duplicate=False)
    weight: Any = dict(own).get("weight")
    kind = type(weight).__name__
    if kind == "Int8Params":
        # The scales were filled in place. The loader fails on them after a forward pass.
        state.pop(f"{prefix}SCB", None)
    elif kind == "Params4bit" and weight.quant_state is not None:
        # The state dict holds copies of some of the quantization state, and the loader ignores it.
        saved = {key: state.pop(key) for key in list(state) if key.startswith(f"{prefix}weight.")}
        if saved:
            loaded = type(weight.quant_state).from_dict(saved, weight.device)
            vars(weight.quant_state).update(vars(loaded))
            weight.blocksize = loaded.blocksize
