"""The saved names of a module's tensors and layers, which leave out wrappers such as DDP."""

import torch
from torch.nn import Module

from headrace._state._flatten import join
from headrace.torch import _compat
from headrace.torch._parallel import DataParallel

_DATA_PARALLEL = (DataParallel, torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def plain_names(module: Module, keys: list[str]) -> list[str]:
    """Removes the wrappers' parts from state dict keys, or from the names of layers.

    Any module may have a child named "module", so that part goes only under a data-parallel
    wrapper.
    """
    text = ".".join([*keys, ""])
    if "_mod" not in text and "module." not in text:
        return keys
    replicated = {
        (*_without_wrappers(name), "module")
        for name, each in module.named_modules(remove_duplicate=False)
        if isinstance(each, _DATA_PARALLEL)
    }
    return [
        ".".join(part for i, part in enumerate(parts) if parts[: i + 1] not in replicated)
        for parts in map(_without_wrappers, keys)
    ]


def _without_wrappers(name: str) -> tuple[str, ...]:
    return tuple(
        part for part in name.split(".") if part and part not in _compat.WRAPPER_ATTRIBUTES
    )


def wrapped_names(module: Module, keys: list[str], names: list[str]) -> list[str]:
    """Reverses `plain_names` for names that are not among the module's state dict `keys`."""
    # Some wrappers take their part out of the keys themselves.
    hidden = _compat.WRAPPER_ATTRIBUTES - {part for key in keys for part in key.split(".")}
    layers = [name for name, _ in module.named_modules(remove_duplicate=False)]
    innermost = dict(zip(plain_names(module, layers), layers, strict=True))

    def wrapped(name: str) -> str:
        layer = name.rpartition(".")[0]
        while layer not in innermost:
            layer = layer.rpartition(".")[0]
        prefix = ".".join(part for part in innermost[layer].split(".") if part not in hidden)
        return join(prefix, name.removeprefix(join(layer, "")))

    return list(map(wrapped, names))
