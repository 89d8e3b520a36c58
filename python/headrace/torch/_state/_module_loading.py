"""Calls a module's `load_state_dict`, and finds out what its own loading code has left unloaded."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from headrace._base._errors import MismatchError
from headrace.torch import _compat, _dtensor, _memory
from headrace.torch._state import _bitsandbytes

# PyTorch's error starts with this. It is raised after everything that fits has been loaded.
_LOAD_ERRORS = "Error(s) in loading state_dict"


class Outcome(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    errors: list[str]


class Sources:
    """Turns the tensors of a planned state dict into those that a layer's own code receives.

    That happens as each layer is reached, to bound the memory on a device.
    """

    def __init__(self) -> None:
        # By a tensor's id, the tensor and the device that it must move to, or None if it is live.
        self._tensors: dict[int, tuple[Tensor, torch.device | None]] = {}

    def stage(self, live: Tensor) -> Tensor:
        """Returns a new tensor that takes the saved value of `live` until the layer is loaded."""
        device = live.device if _dtensor.is_dtensor(live) else "cpu"
        if type(_memory.local(live)) in {Tensor, torch.nn.Parameter}:
            staged = _memory.trainable_empty(live.shape, live.dtype, device, live)
        else:
            staged = _memory.trainable_empty(live.shape, live.dtype, device)
        self._tensors[id(staged)] = staged, live.device
        return staged

    def note_live(self, live: Any) -> Any:
        self._tensors[id(live)] = live, None
        return live

    def hand_over(self, state: dict[str, Any], prefix: str) -> None:
        """Moves staged tensors, and copies live ones, which a loader may reset before it reads."""
        for key, value in state.items():
            if key.startswith(prefix) and id(value) in self._tensors:
                device = self._tensors[id(value)][1]
                state[key] = value.detach().clone() if device is None else value.to(device)


def home_of(function: Any) -> str:
    """Returns the name of the module that defines a hook or a method."""
    function = getattr(function, "hook", function)
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__module__", None) or ""


def is_custom(function: Any) -> bool:
    """Whether it may do anything with the state dict. bitsandbytes' code only copies from it."""
    return not home_of(function).startswith(("torch.", "bitsandbytes."))


def readers_of(layer: Module, *, is_root: bool = False) -> list[Any]:
    """Returns the code that receives the layer's part of a state dict."""
    own = [layer.load_state_dict] if is_root else []
    return [*own, _compat.load_method(layer), *_compat.load_pre_hooks(layer).values()]


def load_module(
    module: Module, state: Any, sources: Sources, *, strict: bool, keys_differ: bool
) -> Outcome:
    """Calls `load_state_dict`, and raises if that ignores a value that the module then lacks."""
    state = copy.copy(state)
    with contextlib.ExitStack() as stack:
        for name, layer in module.named_modules(remove_duplicate=False):
            _bitsandbytes.load_quantization(layer, name and f"{name}.", state)
        for layer in module.modules():
            if any(map(is_custom, readers_of(layer))):
                stack.enter_context(_handing_over(layer, sources))
        given = copy.copy(state)
        is_overridden = is_custom(module.load_state_dict)
        if is_overridden:
            sources.hand_over(given, "")
        # An override may tolerate keys that differ, so it has to judge those itself.
        options = {"strict": strict and keys_differ and is_overridden}
        try:
            result = module.load_state_dict(given, **options if _takes_strict(module) else {})
        except RuntimeError as error:
            if not str(error).startswith(_LOAD_ERRORS):
                raise
            return Outcome([], [], [line.strip() for line in str(error).splitlines()[1:]])

    missing = list(getattr(result, "missing_keys", ()))
    unexpected = list(getattr(result, "unexpected_keys", ()))
    now = module.state_dict() if unexpected else {}
    ignored = [key for key in unexpected if key in now and key in state]
    if lost := [key for key in ignored if not _are_equal(now[key], state[key])]:
        raise MismatchError(
            f"its state_dict gives {', '.join(lost[:5])}, but its load_state_dict ignores "
            "that, and the module has another value; make it load the value"
        )
    if is_overridden and strict:
        return Outcome([], [], [])
    return Outcome(missing, [key for key in unexpected if key not in now], [])


def _takes_strict(module: Module) -> bool:
    return any(
        each.name == "strict" or each.kind is each.VAR_KEYWORD
        for each in inspect.signature(module.load_state_dict).parameters.values()
    )


@contextlib.contextmanager
def _handing_over(layer: Module, sources: Sources) -> Iterator[None]:
    load, own = _compat.load_method(layer), vars(layer).get(_compat.LOAD_METHOD)

    def hand_over_and_load(state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        sources.hand_over(state, prefix)
        load(state, prefix, *args, **kwargs)

    vars(layer)[_compat.LOAD_METHOD] = hand_over_and_load
    try:
        yield
    finally:
        del vars(layer)[_compat.LOAD_METHOD]
        if own is not None:
            vars(layer)[_compat.LOAD_METHOD] = own


def _are_equal(ours: Any, saved: Any) -> bool:
    """Compares plain values and the bits of dense tensors. Other values count as equal."""
    if isinstance(ours, Tensor) and isinstance(saved, Tensor):
        if _memory.unsupported_reason(ours) or _memory.unsupported_reason(saved):
            return True
        bits = (
            each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in (ours, saved)
        )
        return ours.shape == saved.shape and torch.equal(*bits)
    return not isinstance(saved, bool | int | float | str | bytes) or repr(ours) == repr(saved)
