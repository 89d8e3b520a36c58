"""Runs a module's own loading code, after its tensors have been filled in place."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from headrace._base._errors import MismatchError
from headrace.torch import _compat, _memory
from headrace.torch._state import _bitsandbytes


def load_module(module: Module, state: Any) -> None:
    """Calls `load_state_dict`, and raises if that ignores a value that the module then lacks."""
    state = copy.copy(state)
    with contextlib.ExitStack() as stack:
        for name, layer in module.named_modules(remove_duplicate=False):
            _bitsandbytes.load_quantization(layer, name and f"{name}.", state)
        for layer in module.modules():
            hooks = (getattr(each, "hook", each) for each in _compat.load_pre_hooks(layer).values())
            if any(map(_is_custom, (_compat.load_method(layer), *hooks))):
                stack.enter_context(_loading_copies(layer))
        given = copy.copy(state)
        if _is_custom(module.load_state_dict):
            _detach_from_module(given, "")
        takes_strict = any(
            each.name == "strict" or each.kind is each.VAR_KEYWORD
            for each in inspect.signature(module.load_state_dict).parameters.values()
        )
        outcome = module.load_state_dict(given, **{"strict": False} if takes_strict else {})

    if ignored := [key for key in getattr(outcome, "unexpected_keys", ()) if key in state]:
        now = module.state_dict()
        if lost := [key for key in ignored if not _are_equal(now.get(key), state[key])]:
            raise MismatchError(
                f"its state_dict gives {', '.join(lost[:5])}, but its load_state_dict ignores "
                "that, and the module has another value; make it load the value"
            )


def _is_custom(function: Any) -> bool:
    return not (getattr(function, "__module__", None) or "").startswith("torch.")


@contextlib.contextmanager
def _loading_copies(layer: Module) -> Iterator[None]:
    """Gives the layer's loader copies of its tensors. They are made late, to bound the memory."""
    load, own = _compat.load_method(layer), vars(layer).get(_compat.LOAD_METHOD)

    def load_copies(state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        _detach_from_module(state, prefix)
        load(state, prefix, *args, **kwargs)

    vars(layer)[_compat.LOAD_METHOD] = load_copies
    try:
        yield
    finally:
        del vars(layer)[_compat.LOAD_METHOD]
        if own is not None:
            vars(layer)[_compat.LOAD_METHOD] = own


def _detach_from_module(state: dict[str, Any], prefix: str) -> None:
    """Replaces tensors by copies, since a loader may reset the module before it reads them."""
    for key, value in state.items():
        if key.startswith(prefix) and isinstance(value, Tensor):
            state[key] = value.detach().clone()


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
