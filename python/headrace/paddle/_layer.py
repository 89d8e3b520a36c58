"""The type handler for layers. Saved names leave out data-parallel wrappers."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from headrace._state import _models
from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import SavedEntry
from headrace._state._type_registry import Node, kind_of
from headrace._state._unflatten import unflatten_for_loader
from headrace.paddle import _compat
from headrace.paddle._compat import Parameter
from headrace.paddle._parallel import DataParallel
from headrace.paddle._tensor_handlers import flatten_elements

_WRAPPERS = (DataParallel, paddle.DataParallel)


def _unwrapped(layer: Layer) -> Layer:
    while isinstance(layer, _WRAPPERS):
        layer = getattr(layer, _compat.WRAPPED_LAYER)
    return layer


def _has_own_state_dict(layer: Layer) -> bool:
    return type(layer).state_dict is not Layer.state_dict or "state_dict" in vars(layer)


def _state_of(layer: Layer) -> dict[str, Any]:
    """Returns the live tensors, and not the cast copies of `amp.decorate(save_dtype=...)`."""
    return dict(layer.state_dict() if _has_own_state_dict(layer) else _live(layer))


def _live(layer: Layer) -> Any:
    return Layer.state_dict(layer, use_hook=False)


def _plain_members(layer: Layer, state: dict[str, Any]) -> list[tuple[str, Any]]:
    if not any(f"{_compat.WRAPPED_LAYER}." in key for key in state):
        return list(state.items())
    sublayers = layer.named_sublayers(remove_duplicate=False)
    inner = {
        (*name.split("."), _compat.WRAPPED_LAYER)
        for name, each in sublayers
        if isinstance(each, _WRAPPERS)
    }

    def plain(key: str) -> str:
        parts = tuple(key.split("."))
        return ".".join(part for i, part in enumerate(parts) if parts[: i + 1] not in inner)

    return [(plain(key), value) for key, value in state.items()]


def flatten_layer(entry: FlatEntry, wrapped: Layer, path: str) -> Node:
    layer = _unwrapped(wrapped)
    members = _plain_members(layer, _state_of(layer))
    return _models.flatten_model(entry, members, path, Parameter, flatten_elements)


def fill_layer(entry: SavedEntry, node: Node, wrapped: Layer, path: str) -> Layer:
    layer, saved = _unwrapped(wrapped), entry.items(node)
    if saved is None:
        entry.plan.mismatch(path, f"is a layer, but was saved as a {kind_of(node)}")
        return wrapped

    state = _state_of(layer)
    keys, members = list(state), _plain_members(layer, state)
    pairs = _models.pair_members(entry, saved, members, path, Parameter, "paddle")
    for position, item, where in pairs:
        value = members[position][1]
        is_tensor = isinstance(value, Tensor)
        # On another number of ranks, every rank gets rank 0's buffers and batch statistics. Paddle
        # keeps the latter as frozen parameters.
        if is_tensor and value.stop_gradient:
            entry.allow_rank_difference(item)
        if is_tensor:
            state[keys[position]] = entry.unflatten(item, value, where)
        else:
            state[keys[position]] = unflatten_for_loader(entry, item, value, where)

    # The live tensors are filled directly, so this is only for what the layer adds to them.
    if type(layer).set_state_dict is not Layer.set_state_dict:
        entry.plan.then(path, lambda: layer.set_state_dict(_copies_of(state)))
    elif _has_own_state_dict(layer):
        entry.plan.then(path, lambda: layer.set_state_dict(state))
    return wrapped


def _copies_of(state: dict[str, Any]) -> dict[str, Any]:
    """Copies the tensors, since a layer's own loader may reset it before it reads them."""
    return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in state.items()}
