"""Saves master weights, which are parameters that only an optimizer holds.

Float32 copies of a bfloat16 model's weights are an example. An optimizer's state dict leaves its
parameters out, so these are saved beside it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from headrace._state import _models
from headrace._state._flatten import FlatEntry
from headrace._state._type_registry import MAPPING_TYPES, Node, kind_of
from headrace.torch import _memory
from headrace.torch._state import _tensor_handlers


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    # An optimizer that wraps another may have no groups.
    groups = getattr(optimizer, "param_groups", ())
    return [each for group in groups for each in group["params"]]


def add_later(entry: FlatEntry, node: Node, optimizer: Optimizer, path: str) -> Node:
    """Returns the optimizer's `node`, and adds the master weights once the whole state is known."""
    flat = entry.state

    def add() -> None:
        unnamed = {
            position: each
            for position, each in enumerate(parameters_of(optimizer))
            if id(each) not in flat.parameter_names
        }
        if unnamed and kind_of(node) in MAPPING_TYPES:
            weights = not_among(flat.tensors(), optimizer, unnamed)
            _models.add_weights(entry, node, weights, _tensor_handlers.flatten_elements, path)

    flat.postponed.append(add)
    return node


def split(node: Node) -> tuple[Node, Node]:
    """Returns an optimizer's node without its master weights, and their node or None."""
    kind = kind_of(node)
    if kind in MAPPING_TYPES and node[kind][-2:-1] == [_models.WEIGHTS]:
        return node | {kind: node[kind][:-2]}, node[kind][-1]
    return node, None


def not_among(
    tensors: Iterable[Any], optimizer: Optimizer, parameters: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    """Returns the trained `parameters` that are neither in `tensors` nor aliased by one of them."""
    taken = {_memory.extent(each) for each in tensors if isinstance(each, Tensor)} | {None}
    states = getattr(optimizer, "state", {})

    def is_frozen(each: Tensor) -> bool:
        return isinstance(each, Parameter) and not each.requires_grad and not states.get(each)

    return {
        position: each
        for position, each in parameters.items()
        if not is_frozen(each) and _memory.extent(_memory.local(each)) not in taken
    }
