"""Converts Lightning's checkpoint dict to a state, and back."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from headrace._state import _models
from headrace._state._flatten import FlatEntry, FlatState
from headrace._state._type_registry import Node, TypeHandler, register_type
from headrace._state._values import flatten_container
from headrace.lightning._package import pl
from headrace.lightning._stand_ins import rebuild
from headrace.lightning._types import LIGHTNING_TYPES
from headrace.torch import _memory, _steps
from headrace.torch._state import _tensor_handlers, _wrapper_aliases


@dataclass
class _Entry:
    """A part of Lightning's checkpoint dict."""

    members: dict[str, Any]
    # For the module's state dict, the trainer that tells which tensors the optimizers write.
    trainer: pl.Trainer | None = None


def _flatten_entry(entry: FlatEntry, part: _Entry, path: str) -> Node:
    entry.types = LIGHTNING_TYPES
    if part.trainer is None:
        return flatten_container(entry, part.members, path)
    for optimizer in part.trainer.optimizers:
        entry.state.optimized.update(map(id, map(_memory.local, _steps.written_by(optimizer))))
    if part.trainer.model is not None:
        _wrapper_aliases.note_users(part.trainer.model, entry.state)
    members = part.members.items()
    return _models.flatten_model(entry, members, path, Parameter, _tensor_handlers.flatten_elements)


register_type(_Entry, TypeHandler(_flatten_entry))


@contextlib.contextmanager
def as_state(
    checkpoint: dict[str, Any], trainer: pl.Trainer, *, is_sharded: bool = False
) -> Iterator[dict[str, Any]]:
    """In a sharded job each optimizer is an entry, so that a rank can read the rest without it."""
    rest, optimizers = dict(checkpoint), {}
    if is_sharded and "optimizer_states" in rest:
        saved, rest["optimizer_states"] = rest["optimizer_states"], []
        optimizers = {optimizer_entry(index): _Entry(each) for index, each in enumerate(saved)}
    if not isinstance(rest.get("state_dict"), dict):  # a hook may have taken it out
        yield {"trainer": _Entry(rest)} | optimizers
        return
    weights = rest.pop("state_dict")
    with _parameters_in(weights, trainer.lightning_module):
        yield {
            "model": _Entry(weights, trainer),
            "trainer": _Entry(rest),
            "module_versions": getattr(weights, "_metadata", None),
        } | optimizers


def optimizer_entry(index: int) -> str:
    return f"optimizer_{index}"


def as_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    checkpoint: dict[str, Any] = rebuild(state["trainer"])
    for name in itertools.takewhile(state.__contains__, map(optimizer_entry, itertools.count())):
        checkpoint["optimizer_states"].append(rebuild(state[name]))
    if "model" in state:
        checkpoint["state_dict"] = rebuild(state["model"])
        if state["module_versions"] is not None:
            checkpoint["state_dict"]._metadata = state["module_versions"]
    return checkpoint


def check_hyper_parameters(owner: pl.LightningModule | pl.LightningDataModule) -> None:
    """Raises the error that a save would, if a hyper-parameter cannot be stored."""
    values = {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)}
    FlatState.of({"trainer": _Entry(values)}).release()


@contextlib.contextmanager
def _parameters_in(weights: dict[str, Any], module: pl.LightningModule) -> Iterator[None]:
    """Replaces detached aliases in `weights` with their parameters, during the block.

    A save cannot guard a parameter against writes while such an alias exists.
    """
    parameters = {key: each for each in module.parameters() if (key := _extent(each))}
    swapped = {
        name: parameters[key]
        for name, value in weights.items()
        if type(_memory.local(value)) is Tensor
        and not isinstance(value, Parameter)
        and (key := _extent(value)) in parameters
    }
    weights.update(swapped)
    try:
        yield
    finally:
        weights.update({name: parameter.detach() for name, parameter in swapped.items()})


def _extent(tensor: Tensor) -> tuple[Any, ...] | None:
    """Returns a key that a tensor, sharded or not, shares with its aliases."""
    local = _memory.local(tensor)
    return (key := _memory.extent(local)) and (key, local is tensor)
