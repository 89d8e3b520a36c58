"""Optimizers in a tree. Their state follows each parameter's name, and keeps its dtype."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from headrace._capture import Entry, join
from headrace._decoding import fill_stateful
from headrace._models import match_parameters
from headrace._nodes import kind_of
from headrace._plan import ABSENT, SavedEntry
from headrace._values import Node
from headrace.torch import _dtensor, _leaves, _memory

# Stock algorithms whose state does not have its parameter's shape.
_FACTORED = ("Adafactor", "LBFGS")
_LONG_GROUP = 1000


def _pairs(optimizer: Optimizer, state: dict[str, Any]) -> Iterator[tuple[int, Tensor]]:
    """Each parameter, with the number that stands for it in the optimizer's state dict."""
    for group, packed in zip(optimizer.param_groups, state["param_groups"], strict=True):
        yield from zip(packed["params"], group["params"], strict=True)


def _has_stock_form(optimizer: Optimizer, state: Any) -> bool:
    """One that does not, such as a wrapper around two others, is an object like any other."""
    return (
        isinstance(state, dict)
        and {"state", "param_groups"} <= state.keys()
        and [len(group["params"]) for group in state["param_groups"]]
        == [len(group["params"]) for group in optimizer.param_groups]
    )


def _stock_class(optimizer: Optimizer) -> str | None:
    """The nearest of PyTorch's own algorithms that it derives from."""
    stock = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim."))
    return next((kind.__name__ for kind in stock if kind is not Optimizer), None)


def _partition_of(optimizer: Any) -> Optimizer | None:
    """This rank's part of a ZeroRedundancyOptimizer, which gives its own state only on one rank."""
    names = (kind.__name__ for kind in type(optimizer).__mro__)
    return optimizer.optim if "ZeroRedundancyOptimizer" in names else None


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
        ours.update({key: value for key, value in theirs.items() if key != "params"})


def encode_optimizer(entry: Entry, optimizer: Optimizer, path: str) -> Node:
    if entry.capture.ranks > 1 and (partition := _partition_of(optimizer)):
        _copy_settings(optimizer, partition)  # as its next step would
        part = encode_optimizer(entry, partition, path)
        part["partition"] = True
        return part
    state = optimizer.state_dict()
    if not _has_stock_form(optimizer, state):
        return entry.encode(state, path)
    capture = entry.capture
    node: Node = {}

    def encode() -> None:
        parameters = dict(_pairs(optimizer, state))
        names = {
            number: capture.parameter_names.get(id(parameter), number)
            for number, parameter in parameters.items()
        }
        capture.optimized.update(map(id, map(_memory.local, parameters.values())))
        for values in state["state"].values():
            if isinstance(values, dict):
                capture.optimized.update(map(id, map(_memory.local, values.values())))
        named = state | {
            "state": {names.get(key, key): values for key, values in state["state"].items()},
            "param_groups": [
                group | {"params": [names[number] for number in group["params"]]}
                for group in state["param_groups"]
            ],
            "param_shapes": [p.shape for p in parameters.values()],
            "class": _stock_class(optimizer),
        }
        node.update(entry.encode(named, path))

    capture.postponed.append(encode)
    return node


def fill_optimizer(entry: SavedEntry, node: Node, optimizer: Optimizer, path: str) -> Optimizer:
    if isinstance(node, dict) and "partition" in node and (partition := _partition_of(optimizer)):
        fill_optimizer(entry, node, partition, path)
        entry.plan.then(path, lambda: _copy_settings(partition, optimizer), last=True)
        return optimizer
    state = optimizer.state_dict()
    if not _has_stock_form(optimizer, state):
        fill_stateful(entry, node, optimizer, path)
        return optimizer
    saved = entry.items(node)
    if saved is None or not {"state", "param_groups"} <= saved.keys():
        entry.plan.mismatch(path, "is an optimizer, but was not saved as one")
    else:
        entry.plan.postponed.append(lambda: _Refill(entry, optimizer, state, path).plan(saved))
    return optimizer


class _Refill:
    def __init__(
        self, entry: SavedEntry, optimizer: Optimizer, state: dict[str, Any], path: str
    ) -> None:
        self.entry = entry
        self.optimizer = optimizer
        self.path = path
        # What load_state_dict will get. All that does not match stays as it is.
        self.state = state
        self.parameters = dict(_pairs(optimizer, self.state))

    def plan(self, saved: dict[str, Node]) -> None:
        entry, path = self.entry, self.path
        was, now = saved.pop("class", None), _stock_class(self.optimizer)
        if was and now and was != now:
            entry.plan.mismatch(path, f"is a {now}, but was saved as a {was}")
            return
        groups = entry.decode(saved.pop("param_groups"), ABSENT, join(path, "param_groups"))
        names = [name for group in groups for name in group["params"]]
        shapes = entry.decode(saved.pop("param_shapes", None), ABSENT, path)
        saved_states = entry.items(saved.pop("state")) or {}
        if shapes is None and now not in {None, *_FACTORED}:  # a state dict that was saved by hand
            shapes = [self._shape_in(saved_states.get(name)) for name in names]
        numbers = match_parameters(entry.plan, path, self.parameters, names, shapes, _has_shape)
        self._plan_groups(groups, numbers)

        matched = set(numbers.values())
        states = {key: each for key, each in self.state["state"].items() if key not in matched}
        known = set(names)
        for name, node in saved_states.items():
            where = join(join(path, "state"), name)
            if name in numbers:
                states[numbers[name]] = self._plan_state(node, numbers[name], where)
            elif name not in known:  # some optimizers keep state of their own there
                states[name] = entry.decode(node, ABSENT, where)
        self.state["state"] = states
        for key, node in saved.items():
            self.state[key] = entry.decode(node, ABSENT, join(path, key))
        entry.plan.then(path, self._load)

    def _shape_in(self, state: Node) -> torch.Size | None:
        """A parameter's shape, as far as its saved state shows it."""
        tensors = map(self.entry.stored, (self.entry.items(state) or {}).values())
        return next((torch.Size(each.shape) for each in tensors if each and each.shape), None)

    def _plan_groups(self, groups: list[dict[str, Any]], numbers: dict[Any, int]) -> None:
        """A group takes the settings of the saved one that had its parameters."""
        saved_in = {
            numbers[name]: index
            for index, group in enumerate(groups)
            for name in group["params"]
            if name in numbers
        }
        for index, packed in enumerate(self.state["param_groups"]):
            sources = {saved_in[number] for number in packed["params"] if number in saved_in}
            if not packed["params"] and index < len(groups):
                sources = {index}
            where = f"{self.path}.param_groups.{index}"
            if len(sources) > 1:
                self.entry.plan.mismatch(where, "has parameters that were in different groups")
            elif sources:
                settings = groups[sources.pop()]
                packed.update(
                    {k: v for k, v in settings.items() if k not in {"params", "param_names"}}
                )

    def _plan_state(self, node: Node, number: int, path: str) -> Any:
        entry, parameter = self.entry, self.parameters[number]
        saved = entry.items(node)
        if saved is None:
            return entry.decode(node, ABSENT, path)
        live = self.state["state"].get(number, {})
        was_on_device = any(
            kind_of(each) == "tensor" and "device" in each for each in saved.values()
        )

        values = {}
        for key, each in saved.items():
            stored = entry.stored(each) if kind_of(each) == "tensor" else None
            if stored is None:
                values[key] = entry.decode(each, ABSENT, join(path, key))
                continue
            # What was on the host beside state on a device, such as a counter, stays there.
            on_host = "device" not in each and (was_on_device or key == "step")
            device = torch.device("cpu") if on_host else parameter.device
            form = (_memory.DTYPES[stored.dtype], torch.Size(stored.shape), device)
            like = None if key == "step" else parameter
            values[key] = _tensor_of(form, live.get(key), like, "sharded" in each)
            _leaves.fill_elements(entry, values[key], stored, join(path, key))
        return values

    def _load(self) -> None:
        optimizer = self.optimizer
        old_groups = optimizer.param_groups
        for group in self.state["param_groups"]:
            # It looks each parameter up in its group, which in a list would be quadratic.
            numbers = group["params"]
            if len(numbers) > _LONG_GROUP and numbers == list(range(numbers[0], numbers[-1] + 1)):
                group["params"] = range(numbers[0], numbers[-1] + 1)
        preserve = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)
        with preserve():
            optimizer.load_state_dict(self.state)

        # It casts state to each parameter's dtype and device, so put ours back. It rightly moves
        # `step` to where the settings need it.
        for number, parameter in self.parameters.items():
            values, loaded = self.state["state"].get(number), optimizer.state.get(parameter)
            if isinstance(values, dict) and isinstance(loaded, dict):
                loaded.update({k: v for k, v in values.items() if k in loaded and k != "step"})
        # A captured graph may hold the address of a setting that is a tensor.
        for old, new in zip(old_groups, optimizer.param_groups, strict=True):
            for key, value in new.items():
                if isinstance(value, Tensor) and _has_form(old.get(key), value.dtype, value.shape):
                    new[key] = old[key].copy_(value)


def _has_shape(parameter: Tensor, shape: torch.Size) -> bool:
    return torch.nn.parameter.is_lazy(parameter) or parameter.shape == shape


def _has_form(value: Any, dtype: torch.dtype, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.dtype == dtype and value.shape == shape


def _tensor_of(
    form: tuple[torch.dtype, torch.Size, torch.device], live: Any, like: Any, sharded: bool
) -> Any:
    dtype, shape, device = form
    if (
        _has_form(live, dtype, shape)
        and live.device == device
        and not _memory.obstacle(_memory.local(live))
    ):
        return live
    if (
        like is not None
        and _dtensor.is_dtensor(like)
        and shape != like.shape
        and (sharded or len(shape) == like.ndim)
    ):
        return _sharded_where_it_can_be(shape, dtype, like)
    return _memory.trainable_empty(shape, dtype, device, like)


def _sharded_where_it_can_be(shape: torch.Size, dtype: torch.dtype, like: Any) -> Any:
    """For state such as Adafactor's, which has only some axes of its parameter."""
    from torch.distributed.tensor import Replicate, empty

    def has_axis(axis: int | None) -> bool:
        return axis is not None and len(shape) == like.ndim and shape[axis] == like.shape[axis]

    placements = [
        each if has_axis(getattr(each, "dim", None)) else Replicate() for each in like.placements
    ]
    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
