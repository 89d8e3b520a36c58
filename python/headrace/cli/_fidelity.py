"""Checks that exported weights will load with their saved values, dtypes and shapes."""

import collections
import math
import re
from collections.abc import Iterator
from typing import Any

from headrace._base._errors import UsageError
from headrace._state._type_registry import Node, framework_of, kind_of
from headrace.cli._pretrained import architecture_of
from headrace.cli._terminal import listed
from headrace.cli._weights import CASTS, FLOATS, Weight

# The types that a configuration can name for a whole model.
_CONFIG_DTYPES = {code: name for name, code in CASTS.items()} | {"F64": "float64"}
_BITSANDBYTES = re.compile(r"(^|\.)(quant_state\.bitsandbytes__\w+|SCB)$")
_QUANTIZED = re.compile(r"(^|\.)(qweight|weight_scale(_inv)?|scale_weight|weight_packed)$")


def _nodes_in(tree: Node) -> Iterator[dict[str, Any]]:
    pending, seen = [tree], set()  # A shared container is one node in several places.
    while pending:
        node = pending.pop()
        if isinstance(node, (dict, list)) and id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, dict):
                yield node
            pending += reversed(node.values() if isinstance(node, dict) else node)


def check_storable(tree: Node, weights: dict[str, Weight]) -> None:
    """Refuses values that safetensors cannot represent. The keys of `weights` are stored names."""
    reasons = {
        name: f"is {each.stored_dtype}"
        for name, each in weights.items()
        if each.stored_dtype in {"C32", "C128"}
    }
    for node in _nodes_in(tree):
        if "sparse" in node:
            parts = (each.get("tensor") for each in _nodes_in(node))
            reasons |= {name: "is a part of a sparse tensor" for name in parts if name in weights}
        elif "view" in node and (name := node.get("tensor", node.get("array"))) in weights:
            reasons[name] = "holds views that overlap"
        elif "subclass" in node or "local" in node:
            parts = (each.get("tensor") for each in _nodes_in(node))
            reasons |= {name: "is a part of a tensor subclass" for name in parts if name in weights}
        elif "dtype" in node and node.get("array") in weights:
            reasons[node["array"]] = "is a NumPy array of a special dtype"
    if reasons:
        details = listed(f"{name} {reason}" for name, reason in reasons.items())
        raise UsageError(
            f"safetensors cannot hold these as they are: {details}"
            "; choose other tensors with --entry or --prefix, or read these with Checkpointer.load"
        )


def omissions(tree: Node, prefix: str) -> list[str]:
    """Returns a warning if a module's extra state is not a tensor, and so cannot be exported."""
    items = tree.get("ordered_dict", ()) if isinstance(tree, dict) else ()
    keys = [
        key
        for key, node in zip(items[::2], items[1::2], strict=True)
        if isinstance(key, str) and key.startswith(prefix) and key.endswith("_extra_state")
        if node is not None and kind_of(node) != "tensor"
    ]
    return [f"safetensors holds only the tensors in {listed(keys)}"] if keys else []


def check_layout(tree: Node, weights: dict[str, Weight], config: dict[str, Any]) -> list[str]:
    """Refuses Paddle's linear weights for a PyTorch model, or gives a warning if it cannot tell."""
    if not config:
        return []
    names = (each.get("tensor") for each in _nodes_in(tree) if framework_of(each) == "paddle")
    matrices = [weights[n].key for n in names if n in weights and len(weights[n].shape) == 2]
    if not matrices:
        return []
    layouts = "the weight of a linear layer is [in, out] in Paddle and [out, in] in PyTorch"
    if (architecture := architecture_of(config, "float32")) is None:
        return [f"nothing is transposed, and {layouts}"]
    if linear := [key for key in matrices if key in architecture.linear]:
        raise UsageError(
            f"from_pretrained would load {listed(linear)} transposed, since {layouts}; restore "
            "each into the PyTorch layer's weight.detach().T, and save that model"
        )
    return []


def choose_dtypes(
    weights: list[Weight], config: dict[str, Any], wanted: str | None
) -> tuple[list[Weight], str | None, list[str]]:
    """Returns the weights with the dtypes to write, the dtype for `config`, and warnings.

    `wanted` is the argument of --dtype. `from_pretrained` casts all floating-point tensors to the
    dtype in the configuration, except those that the model's class keeps in float32.
    """
    has_settings = "quantization_config" in config
    packed = [each.key for each in weights if _BITSANDBYTES.search(each.key)]
    if packed and config and not has_settings:
        raise UsageError(
            f"the weights are quantized ({listed(packed)}), but config.json has no "
            "quantization_config for from_pretrained to read them by; save them with one"
        )
    has_scales = any(_QUANTIZED.search(each.key) for each in weights)
    if has_settings or packed or has_scales:
        if wanted:
            raise UsageError(
                "the weights are quantized, and a cast would change their scales; leave out --dtype"
            )
        return weights, None, []

    sizes: collections.Counter[str] = collections.Counter()
    for each in weights:
        if each.stored_dtype in FLOATS:
            sizes[each.stored_dtype] += math.prod(each.shape)
    if not (wanted or (config and sizes)):
        return weights, None, []
    code = CASTS[wanted] if wanted else sizes.most_common(1)[0][0]
    if code not in _CONFIG_DTYPES:
        raise UsageError(f"from_pretrained cannot load a model in {code}; choose a --dtype")
    others = [each for each in weights if each.stored_dtype != code and each.stored_dtype in sizes]

    kept: set[str] = set()
    warnings = []
    if config and others and not (wanted and code == "F32"):
        if architecture := architecture_of(config, _CONFIG_DTYPES[code]):
            kept = architecture.float32
            if not wanted:
                _refuse_mixed(
                    [w.key for w in others if not (w.key in kept and w.stored_dtype == "F32")], code
                )
        elif not wanted:
            warnings.append(
                f"from_pretrained may cast {listed(each.key for each in others)} to "
                f"{_CONFIG_DTYPES[code]}, the dtype of the rest; --dtype float32 keeps all values"
            )
    if wanted:
        weights = [
            each._replace(dtype="F32" if each.key in kept else code)
            if each.stored_dtype in FLOATS and (each.dtype != code or each.key in kept)
            else each
            for each in weights
        ]
    return weights, _CONFIG_DTYPES[code], warnings


def _refuse_mixed(keys: list[str], code: str) -> None:
    if keys:
        raise UsageError(
            f"from_pretrained would cast {listed(keys)} to {_CONFIG_DTYPES[code]}, the dtype of "
            "the rest; choose one --dtype for all, of which float32 keeps their values"
        )
