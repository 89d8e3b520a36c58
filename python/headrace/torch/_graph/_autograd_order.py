"""Keeps the order of a backward pass from depending on which threads ran the forward pass.

Autograd runs ready nodes by descending sequence number, and adds up gradients in that order. Each
thread numbers its own nodes, so the nodes of a host program are renumbered by the position of their
operation in the program.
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

# A new number lies above any thread's own count, and encodes the run, the operation and the node.
_FIRST, _RUNS, _OPERATIONS, _NODES = 1 << 62, 1 << 18, 1 << 20, 1 << 24

_operations = itertools.count()


class _OutputTracker(TorchFunctionMode):
    """Records the tensors that a function makes, including those that it does not return."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            # An assignment to a slice returns nothing, but changes its target's history.
            for each in result if isinstance(result, tuple | list) else (result, *args[:1]):
                if isinstance(each, Tensor):
                    self.made.append(weakref.ref(each))
        return result


def numbered(fn: Callable[[], T]) -> Callable[[], T]:
    """Wraps `fn` to renumber its autograd nodes. Call this in the program's order of operations."""
    operation = next(_operations) % _OPERATIONS
    runs = itertools.count()
    makes_nodes = True  # Tracking costs time, so it is skipped after a run that made no nodes.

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
