"""Lightning's checkpoint dict as a state, and back."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from headrace import _models
from headrace._capture import FlatEntry, FlatState
from headrace._type_registry import Node, TypeHandler, register_type
from headrace._values import flatten_mapping
from headrace.lightning._package import pl
from headrace.lightning._stand_ins import LIGHTNING_TYPES, rebuild
from headrace.torch import _leaves, _memory, _steps, _wrappers


@dataclass
class _Weights:
    """The module's state dict. Its handler asks the trainer which tensors the optimizers write."""

    members: dict[str, Any]
    trainer: pl.Trainer


@dataclass
class _TrainerState:
    """The rest of Lightning's checkpoint dict."""

    members: dict[str, Any]


def _flatten_weights(entry: FlatEntry, weights: _Weights, path: str) -> Node:
    for optimizer in weights.trainer.optimizers:
        entry.state.optimized.update(map(id, _steps.written_by(optimizer)))
    if weights.trainer.model is not None:
        _wrappers.note_users(weights.trainer.model, entry.state)
    entry.types = LIGHTNING_TYPES
    members = weights.members.items()
    return _models.flatten_model(entry, members, path, Parameter, _leaves.flatten_elements)


def _flatten_trainer_state(entry: FlatEntry, state: _TrainerState, path: str) -> Node:
    entry.types = LIGHTNING_TYPES
    return flatten_mapping(entry, state.members, path)


register_type(_Weights, TypeHandler(_flatten_weights))
register_type(_TrainerState, TypeHandler(_flatten_trainer_state))


@contextlib.contextmanager
def as_state(checkpoint: dict[str, Any], trainer: pl.Trainer) -> Iterator[dict[str, Any]]:
    rest = dict(checkpoint)
    if not isinstance(rest.get("state_dict"), dict):  # a hook may have taken it out
        yield {"trainer": _TrainerState(rest)}
        return
    weights = rest.pop("state_dict")
    with _parameters_in(weights, trainer.lightning_module):
        yield {
            "model": _Weights(weights, trainer),
            "trainer": _TrainerState(rest),
            "module_versions": getattr(weights, "_metadata", None),
        }


def as_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    checkpoint: dict[str, Any] = rebuild(state["trainer"])
    if "model" in state:
        checkpoint["state_dict"] = rebuild(state["model"])
        if state["module_versions"] is not None:
            checkpoint["state_dict"]._metadata = state["module_versions"]
    return checkpoint


def check_hyper_parameters(owner: pl.LightningModule | pl.LightningDataModule) -> None:
    """Raises the error that a save would, if a hyper-parameter cannot be stored."""
    values = {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)}
    FlatState.of({"trainer": _TrainerState(values)}).release()


@contextlib.contextmanager
def _parameters_in(weights: dict[str, Any], module: pl.LightningModule) -> Iterator[None]:
    """Swaps out the detached aliases, since a parameter that has one cannot be guarded."""
    parameters = {
        _extent(each): each for each in module.parameters() if not _memory.unsupported_reason(each)
    }
    swapped = {
        name: parameters[extent]
        for name, value in weights.items()
        if type(value) is Tensor
        and not _memory.unsupported_reason(value)
        and (extent := _extent(value)) in parameters
    }
    weights.update(swapped)
    try:
        yield
    finally:
        weights.update({name: parameter.detach() for name, parameter in swapped.items()})


def _extent(tensor: Tensor) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
