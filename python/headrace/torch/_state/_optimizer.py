"""The type handler for optimizers. State follows its parameter's name, and keeps its dtype."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from headrace._state import _models
from headrace._state._flatten import FlatEntry, join, to_json
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import Node, kind_of
from headrace._state._unflatten import fill_stateful, unflatten_for_loader
from headrace.torch import _compat, _dtensor, _memory
from headrace.torch._offload import _host_state
from headrace.torch._state import _master_weights, _subclasses, _tensor_handlers
from headrace.torch._state._optimizer_loading import loading
from headrace.torch._state._strides import strides_for

# Stock algorithms whose state does not have its parameter's shape.
_FACTORED = ("Adafactor", "LBFGS")


def _pairs(optimizer: Optimizer, state: dict[str, Any]) -> Iterator[tuple[int, Tensor]]:
    """Yields each parameter with the number that stands for it in the optimizer's state dict."""
    for group, packed in zip(optimizer.param_groups, state["param_groups"], strict=True):
        yield from zip(packed["params"], group["params"], strict=True)


def _has_stock_form(optimizer: Optimizer, state: Any) -> bool:
    """Whether the state dict has PyTorch's usual form. If not, it is stored like any other."""
    return (
        isinstance(state, dict)
        and hasattr(optimizer, "param_groups")  # One that wraps another may have none.
        and {"state", "param_groups"} <= state.keys()
        and [len(group["params"]) for group in state["param_groups"]]
        == [len(group["params"]) for group in optimizer.param_groups]
    )


def _stock_class(optimizer: Optimizer) -> str | None:
    """Returns the name of the nearest of PyTorch's own algorithms among the optimizer's bases."""
    stock = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim."))
    return next((kind.__name__ for kind in stock if kind is not Optimizer), None)


def _partition_of(optimizer: Any) -> Optimizer | None:
    """Returns this rank's part of a ZeroRedundancyOptimizer, or None for another optimizer."""
    names = (kind.__name__ for kind in type(optimizer).__mro__)
    return optimizer.optim if "ZeroRedundancyOptimizer" in names else None


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
        ours.update({key: value for key, value in theirs.items() if key != "params"})


def flatten_optimizer(entry: FlatEntry, optimizer: Optimizer, path: str) -> Node:
    if entry.state.ranks > 1 and (partition := _partition_of(optimizer)):
        _copy_settings(optimizer, partition)  # The optimizer's next step would do the same.
        part = flatten_optimizer(entry, partition, path)
        part["partition"] = True
        return part
    state = optimizer.state_dict()
    if not _has_stock_form(optimizer, state):
        return _master_weights.add_later(entry, entry.flatten(state, path), optimizer, path)
    flat = entry.state
    node: Node = {}

    def flatten() -> None:
        parameters = dict(_pairs(optimizer, state))
        names = {
            number: flat.parameter_names.get(id(parameter), number)
            for number, parameter in parameters.items()
        }
        flat.optimized.update(map(id, map(_memory.local, parameters.values())))
        for values in state["state"].values():
            if isinstance(values, dict):
                flat.optimized.update(map(id, map(_memory.local, values.values())))
        states = _subclasses.with_rank_pieces(optimizer, state["state"])
        named = state | {
            "state": {names.get(key, key): values for key, values in states.items()},
            "param_groups": [
                group | {"params": [names[number] for number in group["params"]]}
                for group in state["param_groups"]
            ],
            "param_shapes": [p.shape for p in parameters.values()],
            "class": _stock_class(optimizer),
        }
        if strided := {
            names[number]: list(each.stride())
            for number, each in parameters.items()
            if not each.is_contiguous() and not _memory.unsupported_reason(each)
        }:
            named["param_strides"] = strided
        node.update(entry.flatten(named, path))

    flat.postponed.append(flatten)
    return _master_weights.add_later(entry, node, optimizer, path)


def fill_optimizer(entry: SavedEntry, node: Node, optimizer: Optimizer, path: str) -> Optimizer:
    is_partition = isinstance(node, dict) and "partition" in node
    is_resized = entry.plan.resized_rank is not None
    entry.needs_same_ranks |= is_partition or (
        is_resized and '"local":' in to_json(node, entry.labels)
    )
    if is_partition and (partition := _partition_of(optimizer)):
        fill_optimizer(entry, node, partition, path)
        entry.plan.then(path, lambda: _copy_settings(partition, optimizer), last=True)
        return optimizer
    state = optimizer.state_dict()
    if not _has_stock_form(optimizer, state):
        rest, weights = _master_weights.split(node)
        fill_stateful(entry, rest, optimizer, path)
        if weights is not None:
            by_position = dict(enumerate(_master_weights.parameters_of(optimizer)))
            _models.fill_weights(entry, weights, by_position, _tensor_handlers.LOADER, path)
        return optimizer
    saved = entry.items(node)
    if saved is None or not {"state", "param_groups"} <= saved.keys():
        entry.plan.mismatch(path, "is an optimizer, but was not saved as one")
    else:
        entry.plan.postponed.append(
            lambda: _TorchOptimizerLoader(entry, optimizer, state, path).plan(saved)
        )
    return optimizer


class _TorchOptimizerLoader(_models.OptimizerLoader):
    """Plans the restore of one optimizer, by matching its parameters with the saved ones."""

    def __init__(
        self, entry: SavedEntry, optimizer: Optimizer, state: dict[str, Any], path: str
    ) -> None:
        super().__init__(entry, dict(_pairs(optimizer, state)), _tensor_handlers.LOADER, path)
        self.optimizer = optimizer
        # This is passed to `load_state_dict`. Whatever matches nothing saved stays as it is.
        self.state = state
        # State tensors are kept by stored id, so that shared ones stay shared.
        self.made: dict[int, Tensor] = {}
        # The group, name and present value of each setting that is hidden from the hooks.
        self.unsaved_settings: list[tuple[int, str, Any]] = []

    def plan(self, saved: dict[str, Node]) -> None:
        entry, path = self.entry, self.path
        now = _stock_class(self.optimizer)
        if not self._check_class(saved.pop("class", None), now):
            return
        groups = entry.unflatten(saved.pop("param_groups"), ABSENT, join(path, "param_groups"))
        if entry.plan.is_foreign and not self._check_settings(groups):
            return
        names = [name for group in groups for name in group["params"]]
        shapes = entry.unflatten(saved.pop("param_shapes", None), ABSENT, path)
        saved_states = entry.items(saved.pop("state")) or {}
        if shapes is None and now not in {None, *_FACTORED}:
            # A state dict that the user saved directly records no shapes.
            shapes = [self._shape_in(saved_states.get(name)) for name in names]
        if self._is_left_to_hooks(groups):
            self._plan_as_saved(saved, groups, saved_states)
            return
        numbers = self._match_parameters(names, shapes)
        self._plan_groups(groups, numbers)
        strides = entry.unflatten(saved.pop("param_strides", None), ABSENT, path) or {}
        self._plan_weights(saved.pop(_models.WEIGHTS, None), names, numbers)
        known = set(names)
        # State that is not filed under its own parameter may go by position, as LBFGS's does.
        is_positional = now == "LBFGS" or any(
            isinstance(each, dict | list)
            for each in (*saved.values(), *(v for k, v in saved_states.items() if k not in known))
        )
        if is_positional and not self._check_order(names, numbers):
            return

        matched = set(numbers.values())
        states = {key: each for key, each in self.state["state"].items() if key not in matched}
        for name, node in saved_states.items():
            where = join(join(path, "state"), name)
            if name in numbers:
                states[numbers[name]] = self._plan_state(
                    node, numbers[name], strides.get(name), where
                )
            elif name not in known:  # Some optimizers keep state that belongs to no parameter.
                states[name] = unflatten_for_loader(entry, node, states.get(name), where)
        self.state["state"] = states
        for key, node in saved.items():
            self.state[key] = unflatten_for_loader(
                entry, node, self.state.get(key), join(path, key)
            )
        entry.plan.then(path, self._load)

    def _check_settings(self, groups: list[dict[str, Any]]) -> bool:
        """Returns false, and records a mismatch, if the settings are those of another algorithm.

        Other tools record no class. Flags do not count, since PyTorch adds those over time.
        """
        kind = type(self.optimizer)
        if kind.__name__ != _stock_class(self.optimizer) or self._has_load_hooks():
            return True
        needed = [key for key, each in self.optimizer.defaults.items() if _is_numeric(each)]
        if lacking := [key for key in needed if groups and all(key not in g for g in groups)]:
            self.entry.plan.mismatch(
                self.path,
                f"is a {kind.__name__}, but was saved by an optimizer with no "
                f"{', '.join(lacking)}; use the class that saved it, or leave it out of the state",
            )
        return not lacking

    def _has_load_hooks(self) -> bool:
        return bool(vars(self.optimizer).get(_compat.OPTIMIZER_LOAD_HOOKS))

    def _is_left_to_hooks(self, groups: list[dict[str, Any]]) -> bool:
        """Whether PyTorch would refuse the saved groups, unless the load hooks adapt them."""
        saved, live = (
            [len(g["params"]) for g in each] for each in (groups, self.state["param_groups"])
        )
        return saved != live and self.entry.plan.strict and self._has_load_hooks()

    def _plan_as_saved(
        self, saved: dict[str, Node], groups: list[dict[str, Any]], states: dict[Any, Node]
    ) -> None:
        """Plans to load the state dict as it was saved, with its parameters numbered in order."""
        entry, plan, path = self.entry, self.entry.plan, self.path
        names = [name for group in groups for name in group["params"]]
        numbers = dict(zip(names, itertools.count(), strict=False))
        saved.pop("param_strides", None)
        if entry.items(saved.pop(_models.WEIGHTS, None)):
            plan.mismatch(path, "was saved with master weights, and with other parameter groups")
        self.state = {
            k: unflatten_for_loader(entry, v, None, join(path, k)) for k, v in saved.items()
        }
        self.state["param_groups"] = [
            group | {"params": [numbers[name] for name in group["params"]]} for group in groups
        ]
        self.state["state"] = {}
        for name, node in states.items():
            where = join(join(path, "state"), name)
            for key, each in (entry.items(node) or {}).items():
                if type(each) is dict and "sharded" in each:
                    plan.sharding_templates[join(where, key)] = plan.parameters.get(name)
            value = unflatten_for_loader(entry, node, None, where)
            self.state["state"][numbers.get(name, name)] = value
        plan.then(path, self._load)

    def _shape_of(self, parameter: Tensor) -> torch.Size | None:
        return None if torch.nn.parameter.is_lazy(parameter) else parameter.shape

    def _count_unfilled(self, parameters: Mapping[int, Tensor]) -> int:
        return len(_master_weights.not_among(self.entry.plan.tensors, self.optimizer, parameters))

    def _shape_in(self, state: Node) -> torch.Size | None:
        """Returns a parameter's shape, as far as its saved state shows it."""
        tensors = map(self.entry.stored, (self.entry.items(state) or {}).values())
        return next((torch.Size(each.shape) for each in tensors if each and each.shape), None)

    def _plan_groups(self, groups: list[dict[str, Any]], numbers: dict[Any, int]) -> None:
        """Gives each parameter group the settings of the saved group that had its parameters."""
        saved_in = {
            numbers[name]: index
            for index, group in enumerate(groups)
            for name in group["params"]
            if name in numbers
        }
        plan, live = self.entry.plan, self.state["param_groups"]
        sources = [
            {saved_in[number] for number in packed["params"] if number in saved_in}
            if packed["params"] or index >= len(groups)
            else {index}
            for index, packed in enumerate(live)
        ]
        uses = collections.Counter(source for each in sources for source in each)
        for index, (packed, each) in enumerate(zip(live, sources, strict=True)):
            where = f"{self.path}.param_groups.{index}"
            remedy = "give the optimizer the groups that it was saved with"
            if len(each) > 1:
                plan.mismatch(where, f"has parameters that were in different groups; {remedy}")
            elif each and uses[source := min(each)] > 1:
                plan.mismatch(where, f"has only a part of the saved group {source}; {remedy}")
            elif each:
                if self._has_load_hooks():  # A hook may look for settings that were not saved.
                    for key in packed.keys() - groups[source].keys() - {"param_names"}:
                        self.unsaved_settings.append((index, key, packed.pop(key)))
                packed.update(
                    {k: v for k, v in groups[source].items() if k not in {"params", "param_names"}}
                )
        if len(live) != len(groups) or any(each - {i} for i, each in enumerate(sources)):
            _models.leave_out_followers(plan, self.optimizer, self.path)

    def _plan_state(
        self, node: Node, number: int, parameter_strides: list[int] | None, path: str
    ) -> Any:
        """Returns one parameter's new state, whose tensors the restore will fill."""
        entry, parameter = self.entry, self.parameters[number]
        saved = entry.items(node)
        live = self.state["state"].get(number, {})
        if saved is None or "object" in node:
            return unflatten_for_loader(entry, node, live, path)
        was_on_device = any(
            kind_of(each) == "tensor" and "device" in each for each in saved.values()
        )

        values = {}
        for key, each in saved.items():
            stored = entry.stored(each) if kind_of(each) == "tensor" else None
            if kind_of(each) == "pickled":
                entry.plan.sharding_templates[join(path, key)] = parameter
            if kind_of(each) in _subclasses.TAGS:
                where = join(path, key)
                values[key] = _subclasses.refill_or_build(
                    entry, each, live.get(key), parameter, where
                )
                continue
            if stored is None:
                values[key] = unflatten_for_loader(entry, each, live.get(key), join(path, key))
                continue
            if stored.id in self.made and 0 not in stored.shape:
                values[key] = self.made[stored.id]
                continue
            # A tensor that was on the host beside device state, such as a counter, stays there.
            on_host = "device" not in each and (was_on_device or key == "step")
            # State that had its parameter's dtype is cast along with the parameter.
            is_cast = key != "step" and entry.plan.cast_from.get(id(parameter)) == stored.dtype
            dtype = parameter.dtype if is_cast else _memory.DTYPES[stored.dtype]
            on_host |= _host_state.keeps_on_host(
                self.optimizer, parameter, stored.shape, dtype.itemsize
            )
            device = torch.device("cpu") if on_host else parameter.device
            form = (dtype, torch.Size(stored.shape), device)
            like = None if key == "step" else parameter
            # State that had its parameter's strides gets the current ones, as fused steps require.
            has_its_shape = form[1] == self._shape_of(parameter)
            follows = has_its_shape and each.get("strides") == parameter_strides
            if follows or "sharded" in each or _dtensor.is_dtensor(parameter) or key == "step":
                old = live.get(key)
                if follows and _can_reuse(old, form) and not _is_laid_out_as(old, parameter):
                    old = None
                values[key] = _tensor_of(form, old, like, "sharded" in each)
            else:
                values[key] = _strided_tensor_of(form, live.get(key), each.get("strides"))
            self.made[stored.id] = values[key]
            _tensor_handlers.fill_elements(entry, values[key], stored, join(path, key))
        return values

    def _load(self) -> None:
        optimizer = self.optimizer
        old_groups = optimizer.param_groups
        with loading(optimizer):
            optimizer.load_state_dict(self.state)
        for index, key, value in self.unsaved_settings:
            optimizer.param_groups[index].setdefault(key, value)
        # A captured graph may hold the address of a setting that is a tensor.
        for old, new in zip(old_groups, optimizer.param_groups, strict=True):
            for key, value in new.items():
                if isinstance(value, Tensor) and _has_form(old.get(key), value.dtype, value.shape):
                    new[key] = old[key].copy_(value)


def _is_numeric(setting: Any) -> bool:
    return type(setting) in {int, float, tuple}


def _has_form(value: Any, dtype: torch.dtype, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.dtype == dtype and value.shape == shape


def _strided_tensor_of(
    form: tuple[torch.dtype, torch.Size, torch.device], live: Any, saved: list[int] | None
) -> Any:
    dtype, shape, device = form
    if _can_reuse(live, form) and live.stride() == strides_for(shape, saved):
        return live
    return _tensor_handlers.new_strided(shape, saved, dtype, device)


def _is_laid_out_as(state: Tensor, parameter: Tensor) -> bool:
    return parameter.is_sparse or state.stride() == parameter.stride()


def _can_reuse(live: Any, form: tuple[torch.dtype, torch.Size, torch.device]) -> bool:
    dtype, shape, device = form
    return (
        _has_form(live, dtype, shape)
        and live.device == device
        and not _memory.unsupported_reason(_memory.local(live))
    )


def _tensor_of(
    form: tuple[torch.dtype, torch.Size, torch.device], live: Any, like: Any, sharded: bool
) -> Any:
    dtype, shape, device = form
    if _can_reuse(live, form):
        return live
    if (
        like is not None
        and _dtensor.is_dtensor(like)
        and shape != like.shape
        and (sharded or len(shape) == like.ndim)
    ):
        return _sharded_on_shared_axes(shape, dtype, like)
    return _memory.trainable_empty(shape, dtype, device, like)


def _sharded_on_shared_axes(shape: torch.Size, dtype: torch.dtype, like: Any) -> Any:
    """Allocates a DTensor that is sharded like its parameter on the axes where their sizes agree.

    This is for state such as Adafactor's, which has only some axes of its parameter.
    """
    from torch.distributed.tensor import Replicate, empty

    def has_axis(axis: int | None) -> bool:
        return axis is not None and len(shape) == like.ndim and shape[axis] == like.shape[axis]

    placements = [
        each if has_axis(getattr(each, "dim", None)) else Replicate() for each in like.placements
    ]
    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
