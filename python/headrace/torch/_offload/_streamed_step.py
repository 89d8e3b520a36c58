"""Runs an optimizer's own step once for each piece of its parameters."""

import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from headrace._base._errors import UsageError
from headrace.torch import _compat
from headrace.torch._offload import _copies, _host_state
from headrace.torch._offload._ring import Ring
from headrace.torch._offload._shared_values import SharedValues


def is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class StreamedStep:
    """The rings of one optimizer. It does not refer to the optimizer, which owns it."""

    def __init__(self, ring_bytes: int | None, min_bytes: int, moves_host: bool) -> None:
        self.min_bytes = min_bytes
        self._ring_bytes = ring_bytes
        self._moves_host = moves_host
        self._rings: dict[torch.device, Ring] = {}
        self._is_stepping = False

    def moves(self, parameter: Tensor) -> bool:
        return parameter.is_cuda or (self._moves_host and parameter.is_cpu)

    def adopt(self, optimizer: Optimizer) -> None:
        """Moves the optimizer's present state to pinned memory."""
        self._watch(optimizer)
        for parameter in filter(self.moves, parameters_of(optimizer)):
            self._ring_of(parameter).adopt(optimizer.state.get(parameter))

    def settle(self) -> None:
        if not self._is_stepping:
            for ring in self._rings.values():
                ring.settle()

    def run(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = _compat.step_without_hooks(type(optimizer))
        may_move = self._moves_host or torch.cuda.is_initialized()
        parameters = parameters_of(optimizer) if may_move else []
        if not any(map(self.moves, parameters)):
            return step(optimizer, *args, **kwargs)
        if any(map(_copies.is_capturing, {each.device for each in parameters})):
            raise UsageError(
                f"a graph cannot capture the step of an offloaded {type(optimizer).__name__}; "
                "call the step outside the graph"
            )
        if args or kwargs:
            call = inspect.signature(step).bind(optimizer, *args, **kwargs)
            args, kwargs = _with_closure_evaluated(call)
        # PyTorch's own optimizers leave alone a parameter with no gradient, and so its state.
        if is_stock(optimizer):
            parameters = [each for each in parameters if each.grad is not None]
        if not parameters:
            return step(optimizer, *args, **kwargs)

        self._watch(optimizer)
        results = []
        with self._in_pieces(optimizer) as restricted_to:

            def update(piece: Sequence[Tensor]) -> None:
                with restricted_to(piece):
                    results.append(step(optimizer, *args, **kwargs))

            by_device = collections.defaultdict(list)
            for each in parameters:
                by_device[each.device].append(each)
            for own in by_device.values():
                if self.moves(own[0]):
                    self._ring_of(own[0]).step(own, optimizer.state, update)
                else:
                    update(own)
        return results[-1]

    def _take_back(self, parameter: Any, state: Any) -> None:
        if not self._is_stepping and isinstance(parameter, Tensor) and self.moves(parameter):
            self._ring_of(parameter).take_back(state)

    def _ring_of(self, parameter: Tensor) -> Ring:
        if (device := parameter.device) not in self._rings:
            self._rings[device] = Ring(device, self._ring_bytes, self.min_bytes)
        return self._rings[device]

    def _watch(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer.state, _host_state.WatchedState):
            factory = getattr(optimizer.state, "default_factory", None)
            state = _host_state.WatchedState(factory, optimizer.state)
            state.before_access, state.after_visit = self.settle, self._take_back
            optimizer.state = state

    @contextlib.contextmanager
    def _in_pieces(self, optimizer: Optimizer) -> Iterator[Callable[[Sequence[Tensor]], Any]]:
        """Gives a context manager under which the optimizer has only some of its parameters."""
        groups = optimizer.param_groups
        lists = [group["params"] for group in groups]
        group_of = {id(each): index for index, own in enumerate(lists) for each in own}

        @contextlib.contextmanager
        def restricted_to(piece: Sequence[Tensor]) -> Iterator[None]:
            for group in groups:
                group["params"] = []
            for each in piece:
                groups[group_of[id(each)]]["params"].append(each)
            idle = {i for i, group in enumerate(groups) if lists[i] and not group["params"]}
            yield
            if shared is not None:
                shared.rewind(idle)

        # A subclass's step may call its base's, which would fire the hooks for each piece.
        hooks = {name: vars(optimizer)[name] for name in _compat.STEP_HOOKS}
        vars(optimizer).update(zip(hooks, itertools.repeat(collections.OrderedDict())))
        self._is_stepping = True
        try:
            shared = None if is_stock(optimizer) else SharedValues(optimizer)
            yield restricted_to
            if shared is not None:
                shared.advance()
        finally:
            self._is_stepping = False
            vars(optimizer).update(hooks)
            for group, own in zip(groups, lists, strict=True):
                group["params"] = own


def _with_closure_evaluated(call: inspect.BoundArguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Calls the closure, and returns the step's arguments with one that only gives its loss."""
    # A step that takes `*args` or `**kwargs` passes them on to PyTorch's, whose first is a closure.
    args, kwargs = list(call.args[1:]), dict(call.kwargs)
    names = [*call.signature.parameters][1:]
    position = names.index("closure") if "closure" in names else 0
    holder: Any = kwargs if "closure" in kwargs else args
    key = "closure" if holder is kwargs else position
    if (holder is kwargs or position < len(args)) and callable(holder[key]):
        with torch.enable_grad():
            loss = holder[key]()
        holder[key] = lambda: loss
    return tuple(args), kwargs
