"""The type handler for modules. Saved names leave out wrappers such as DDP and torch.compile."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from headrace._state import _models
from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import SavedEntry
from headrace._state._type_registry import Node, kind_of
from headrace._state._unflatten import unflatten_for_loader
from headrace.torch import _compat
from headrace.torch._parallel import DataParallel
from headrace.torch._state import _wrapper_aliases
from headrace.torch._state._module_loading import load_module
from headrace.torch._state._tensor_handlers import flatten_elements

_DATA_PARALLEL = (DataParallel, torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_STATE_METHODS = ("state_dict", "load_state_dict", "get_extra_state", _compat.SAVE_METHOD)
# The norm layers' own loaders only upgrade old files.
_PLAIN_LOADERS = {
    _compat.load_method(kind) for kind in (Module, torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d)
}


def _plain_names(module: Module, keys: list[str]) -> list[str]:
    """Removes the wrappers' parts from state dict keys.

    Any module may have a child named "module", so that part goes only under a data-parallel
    wrapper.
    """
    if not any("_mod" in key or "module." in key for key in keys):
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


def _state_of(module: Module) -> dict[str, Any]:
    """Returns the state dict with the module's live tensors.

    Detached tensors would count as aliases, and would not show which are parameters.
    """
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # An override of `state_dict` may take no arguments.
        return module.state_dict()


def _has_custom_loading(module: Module) -> bool:
    kind = type(module)
    return bool(
        _compat.load_pre_hooks(module)
        or any(_compat.other_state_hooks(module))
        or _compat.load_method(kind) not in _PLAIN_LOADERS
        or any(getattr(kind, name) is not getattr(Module, name) for name in _STATE_METHODS)
        or not vars(module).keys().isdisjoint(_STATE_METHODS)
    )


def _registered_names(module: Module) -> set[str]:
    """Returns the names of the module's parameters and buffers, without the wrappers' parts."""
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    return set(_plain_names(module, [name for name, _ in named]))


def flatten_module(entry: FlatEntry, module: Module, path: str) -> Node:
    state = _state_of(module)
    _wrapper_aliases.note_users(module, entry.state)
    members = zip(_plain_names(module, list(state)), state.values(), strict=True)
    return _models.flatten_model(entry, members, path, Parameter, flatten_elements)


def fill_module(entry: SavedEntry, node: Node, module: Module, path: str) -> Module:
    plan = entry.plan
    saved = entry.items(node)
    if saved is None:
        plan.mismatch(path, f"is a module, but was saved as a {kind_of(node)}")
        return module

    live = _state_of(module)
    keys = list(live)
    members = list(zip(_plain_names(module, keys), live.values(), strict=True))
    custom = [each for each in module.modules() if _has_custom_loading(each)]
    resizable = {id(buffer) for each in custom for buffer in each.buffers(recurse=False)}
    # What a layer adds to its state dict, such as packed quantization settings, may vary in size.
    if custom:
        registered = _registered_names(module)
        resizable.update(
            id(value)
            for name, value in members
            if name not in registered and not isinstance(value, Parameter)
        )

    loaded: Any = collections.OrderedDict()
    setattr(loaded, _compat.STATE_METADATA, getattr(live, _compat.STATE_METADATA, None))
    pairs = _models.pair_members(entry, saved, members, path, Parameter, "torch")
    for position, item, where in pairs:
        key, value = keys[position], members[position][1]
        if isinstance(value, Tensor) and not isinstance(value, Parameter):
            # On another number of ranks, every rank gets rank 0's buffers.
            entry.allow_rank_difference(item)
        # Extra state, a lazy parameter and an observer's buffer take whatever form was saved.
        stored = entry.stored(item) if id(value) in resizable else None
        takes_any_form = (
            not isinstance(value, Tensor)
            or key.endswith(_compat.EXTRA_STATE_SUFFIX)
            or torch.nn.parameter.is_lazy(value)
            or (stored is not None and stored.shape != list(value.shape))
        )
        if takes_any_form:
            loaded[key] = unflatten_for_loader(entry, item, value, where)
        else:
            loaded[key] = entry.unflatten(item, value, where)

    # The live tensors are filled directly, so only custom loading needs this quadratic call.
    if custom:
        plan.then(path, lambda: load_module(module, loaded))
    return module
