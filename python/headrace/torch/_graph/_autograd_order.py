"""Keeps backward's order from depending on which threads ran the forward pass.

Autograd takes the nodes that are ready by descending number, and adds up gradients in that order.
Each thread numbers its own nodes, so those of a host program get numbers from its list instead.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headrace.torch import _compat

T = TypeVar("T")

# Above any thread's own count: the run, the operation, and the node within it.
_FIRST, _RUNS, _OPERATIONS, _NODES = 1 << 62, 1 << 18, 1 << 20, 1 << 24

_operations = itertools.count()


class _OutputTracker(TorchFunctionMode):
    """Sees the tensors that a function makes, wherever it goes on to put them."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            # An assignment to a slice gives nothing, and changes its target's history.
            for each in result if isinstance(result, tuple | list) else (result, *args[:1]):
                if isinstance(each, Tensor):
                    self.made.append(weakref.ref(each))
        return result


def numbered(fn: Callable[[], T]) -> Callable[[], T]:
    """Call in the order of the list."""
    operation = next(_operations) % _OPERATIONS
    runs = itertools.count()
    makes_nodes = True  # or watching it is not worth the time

    def call() -> T:
        nonlocal makes_nodes
        first = _FIRST + (next(runs) % _RUNS * _OPERATIONS + operation) * _NODES
        begin, made = _compat.next_sequence_number(), []
        if makes_nodes:
            with _OutputTracker() as tracker:
                value = fn()
            made = [each() for each in tracker.made]
        else:
            value = fn()
        own = range(begin, _compat.next_sequence_number())
        if makes_nodes := bool(own):
            _renumber([*made, *_compat.tree_leaves(value)], own, first)
        return value

    return call


def _renumber(values: Iterable[Any], own: range, first: int) -> None:
    nodes: list[Any] = [each.grad_fn for each in values if isinstance(each, Tensor)]
    while nodes:
        node = nodes.pop()
        if node is not None and (number := _compat.sequence_number_getter(node)()) in own:
            _compat.sequence_number_setter(node)(first + number - own.start)
            nodes += [earlier for earlier, _ in node.next_functions]
