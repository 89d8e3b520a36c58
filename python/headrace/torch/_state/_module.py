"""The type handler for modules. Saved names leave out wrappers such as DDP and torch.compile."""

from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from headrace._state import _models
from headrace._state._flatten import FlatEntry, join
from headrace._state._restore_plan import SavedEntry
from headrace._state._type_registry import Node, kind_of
from headrace.torch import _compat
from headrace.torch._state import _wrapper_aliases
from headrace.torch._state._foreign_names import skip_live_names, under_live_names, without_wrappers
from headrace.torch._state._module_hooks import HookedLoad, has_custom_loading, lacks_a_counter
from headrace.torch._state._module_names import plain_names
from headrace.torch._state._tensor_handlers import flatten_elements


def _state_of(module: Module) -> dict[str, Any]:
    """Returns the state dict with the module's live tensors.

    Detached tensors would count as aliases, and would not show which are parameters.
    """
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # An override of `state_dict` may take no arguments.
        return module.state_dict()


def flatten_module(entry: FlatEntry, module: Module, path: str) -> Node:
    state = _state_of(module)
    entry.state.models.append(module)
    _wrapper_aliases.note_users(module, entry.state)
    members = zip(plain_names(module, list(state)), state.values(), strict=True)
    node = _models.flatten_model(entry, members, path, Parameter, flatten_elements)
    if metadata := getattr(state, _compat.STATE_METADATA, None):
        # A wrapper has the plain name of the layer inside it, which comes later and replaces it.
        by_layer = dict(zip(plain_names(module, list(metadata)), metadata.values(), strict=True))
        node["metadata"] = entry.flatten(by_layer, join(path, _compat.STATE_METADATA))
    return node


def unwrapped_keys(module: Module, keys: list[Any]) -> list[Any]:
    layers = [name for name, _ in module.named_modules(remove_duplicate=False)]
    return without_wrappers(keys, plain_names(module, layers))


def fill_module(entry: SavedEntry, node: Node, module: Module, path: str) -> Module:
    saved = entry.items(node)
    if saved is None:
        entry.plan.mismatch(path, f"is a module, but was saved as a {kind_of(node)}")
        return module

    live = _state_of(module)
    members = list(zip(plain_names(module, list(live)), live.values(), strict=True))
    if entry.plan.is_foreign:
        saved = under_live_names(saved, "ordered_dict" in node, module, members)
        skip_live_names(entry.plan.skipped, path, module, [n for n, _ in members if n not in saved])
    # The live tensors are filled directly, so only custom loading needs `load_state_dict`, which
    # takes quadratic time.
    load = None
    if lacks_a_counter(saved, members) or any(map(has_custom_loading, module.modules())):
        load = HookedLoad(entry, node, module, live, path)
        members = load.take_unpaired(saved, members)

    pairs = _models.pair_members(entry, saved, members, path, Parameter, "torch")
    for position, item, where in pairs:
        name, value = members[position]
        if isinstance(value, Tensor) and not isinstance(value, Parameter):
            # On another number of ranks, every rank gets rank 0's buffers.
            entry.allow_rank_difference(item)
        if load is not None:
            load.plan_member(name, item, value, where)
        else:
            entry.unflatten(item, value, where)
    if load is not None:
        entry.plan.then(path, load.run)
    return module
