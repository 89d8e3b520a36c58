"""`offload_optimizer`, which gives one optimizer a streamed `step` and `load_state_dict`."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from headrace._base._checks import whole_number
from headrace._base._errors import UsageError
from headrace._state._attributes import held_by
from headrace.torch import _compat
from headrace.torch._offload import _copies, _host_state, _separability
from headrace.torch._offload._streamed_step import StreamedStep, is_stock, parameters_of

T = TypeVar("T", bound=Optimizer)


def offload_optimizer(
    optimizer: T, *, buffer_bytes: int | None = None, min_bytes: int = 64 << 10, check: bool = True
) -> T:
    """Keeps the optimizer's state in pinned memory between its steps, and returns the optimizer.

    A step streams the state through `buffer_bytes` of device memory, by default about a fifth of
    the state. Tensors under `min_bytes` stay on the device. An optimizer that is not PyTorch's own
    is first tried on tiny parameters, unless `check` is false, and is refused if it does not update
    each parameter separately.
    """
    _refuse_unsuitable(optimizer)
    if _host_state.ATTRIBUTE in vars(optimizer):
        return optimizer
    streamed = StreamedStep(
        None if buffer_bytes is None else whole_number("buffer_bytes", buffer_bytes, 1),
        whole_number("min_bytes", min_bytes, 1),
        _copies.moves_host_tensors(),
    )
    checker = _Checker(streamed, is_needed=check and not is_stock(optimizer))
    checker.check(optimizer, is_last_chance=False)
    if any(map(streamed.moves, parameters_of(optimizer))):
        streamed.adopt(optimizer)

    @functools.wraps(_compat.step_without_hooks(type(optimizer)))
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        checker.check(self, is_last_chance=True)
        setattr(self, _compat.STEP_WAS_CALLED, True)
        return streamed.run(self, args, kwargs)

    hooked = torch.compiler.disable(Optimizer.profile_hook_step(step))
    # A scheduler then leaves the step as it is, and one that has wrapped the old step is content.
    setattr(hooked, _compat.WRAPPED_BY_SCHEDULER, True)
    vars(optimizer).update(
        {
            "step": _bound(hooked, optimizer),
            "load_state_dict": _bound(_load_state_dict, optimizer),
            _host_state.ATTRIBUTE: streamed,
        }
    )
    return optimizer


def _bound(function: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    """Makes a method that does not keep the optimizer alive, so its memory is freed with it."""
    reference = weakref.ref(optimizer)

    @functools.wraps(function)
    def method(_self: Any, *args: Any, **kwargs: Any) -> Any:
        if (alive := reference()) is None:
            raise UsageError(
                "this method's offloaded optimizer has been freed; keep a reference to the "
                "optimizer itself"
            )
        return function(alive, *args, **kwargs)

    return types.MethodType(method, weakref.proxy(optimizer))


def _refuse_unsuitable(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"expected a torch.optim.Optimizer, not a {name}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError(
            f"cannot offload {name}: LBFGS updates all its parameters as one vector, so its state "
            "cannot stream in pieces; use it without offload_optimizer"
        )
    if any(isinstance(each, Optimizer) for each in held_by(optimizer)[1:]):
        raise UsageError(
            f"cannot offload {name}, which wraps another optimizer; offload the inner one"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UsageError(
            f"cannot offload {name} with differentiable=True, since autograd keeps its state on "
            "the device; use it without offload_optimizer"
        )
    own = vars(optimizer).get("step")
    if own is not None and not hasattr(own, _compat.WRAPPED_BY_SCHEDULER):
        raise UsageError(
            f"cannot offload this {name}, whose step has been replaced by {own!r}; call "
            "offload_optimizer before whatever replaces it"
        )


class _Checker:
    """Tries an optimizer on tiny parameters, and again whenever it has gained a group."""

    def __init__(self, streamed: StreamedStep, is_needed: bool) -> None:
        self._streamed = streamed
        self._is_needed = is_needed
        self._groups = 0

    def check(self, optimizer: Optimizer, is_last_chance: bool) -> None:
        if not self._is_needed or self._groups == len(optimizer.param_groups):
            return
        name = type(optimizer).__name__
        try:
            objection = _separability.objection_to(optimizer)
        except Exception as error:
            # An optimizer may not be ready yet, and one on the host is never cut into pieces.
            if is_last_chance and any(map(self._streamed.moves, parameters_of(optimizer))):
                raise UsageError(
                    f"cannot tell whether {name} updates each parameter separately, since a copy "
                    f"of it with tiny parameters failed with {error!r}; if it does, pass "
                    "check=False to offload_optimizer"
                ) from error
            objection = None
            if not is_last_chance:
                return
        if objection:
            raise UsageError(
                f"cannot offload {name}: {objection}, so its state cannot stream in pieces; use it "
                "without offload_optimizer, or turn off what couples the parameters, such as "
                "clipping by a global norm"
            )
        self._groups = len(optimizer.param_groups)


class _Withheld:
    """Carries a host tensor past `Optimizer.load_state_dict`, which would move it to the device."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _load_state_dict(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    streamed: StreamedStep = vars(optimizer)[_host_state.ATTRIBUTE]
    if not any(map(streamed.moves, parameters_of(optimizer))):
        return type(optimizer).load_state_dict(optimizer, *args, **kwargs)
    streamed.settle()

    def withhold(_optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        states = dict(packed["state"])
        for saved, live in zip(packed["param_groups"], optimizer.param_groups, strict=False):
            for number, parameter in zip(saved["params"], live["params"], strict=False):
                if streamed.moves(parameter) and number in states:
                    states[number] = _withheld(states[number], parameter, streamed.min_bytes)
        return packed | {"state": states}

    def put_back(_optimizer: Optimizer) -> None:
        for key, state in list(optimizer.state.items()):
            if any(isinstance(each, _Withheld) for each in _compat.tree_leaves(state)):
                optimizer.state[key] = _compat.tree_map_only(_Withheld, lambda w: w.tensor, state)
        streamed.adopt(optimizer)

    with (
        optimizer.register_load_state_dict_pre_hook(withhold),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        return type(optimizer).load_state_dict(optimizer, *args, **kwargs)


def _withheld(state: Any, parameter: Tensor, min_bytes: int) -> Any:
    """Returns a copy of a parameter's saved state, with its large tensors in pinned memory."""
    state = _compat.tree_map_only(Tensor, lambda tensor: tensor, state)
    for _, (container, key) in _host_state.tensor_slots(state):
        if _host_state.is_worth_moving(tensor := container[key], min_bytes):
            dtype = _compat.loaded_dtype(parameter, tensor)
            container[key] = _Withheld(_host_state.host_copy(tensor, dtype, parameter.device))
    return state
