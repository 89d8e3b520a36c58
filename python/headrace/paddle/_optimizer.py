"""The type handler for optimizers. State follows its parameter's structural name."""

import os
from collections.abc import Mapping
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from headrace._base._errors import UsageError
from headrace._state import _models
from headrace._state._flatten import FlatEntry, join
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import Node, kind_of
from headrace._state._unflatten import unflatten_for_loader
from headrace.paddle import (
    _accumulators,
    _compat,
    _devices,
    _distributed,
    _memory,
    _steps,
    _tensor_handlers,
)
from headrace.paddle._accumulators import MASTER, State

# LBFGS and LookAhead keep state in these attributes, besides their accumulators.
_OTHER_STATE = ("state", _compat.LOOKAHEAD_STEP, "inner_optimizer")
_SHARDING_STAGES = (dist.ShardingStage1, dist.ShardingStage2, dist.ShardingStage3)


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("paddle.")


def _stock_class(optimizer: Optimizer) -> str | None:
    """Returns the name of the nearest of Paddle's own algorithms among the optimizer's bases."""
    stock = filter(_is_stock, type(optimizer).__mro__)
    return next((kind.__name__ for kind in stock if kind is not Optimizer), None)


def _added_by_subclass(optimizer: Optimizer) -> dict[str, Any]:
    if _is_stock(next(kind for kind in type(optimizer).__mro__ if "state_dict" in vars(kind))):
        return {}
    stock = Optimizer.state_dict(optimizer)
    return {key: value for key, value in optimizer.state_dict().items() if key not in stock}


def _has_gradient(parameter: Tensor) -> bool:
    gradient = _compat.gradient_of(parameter)
    return gradient is not None and not gradient.is_selected_rows()


def flatten_optimizer(entry: FlatEntry, wrapped: Optimizer, path: str) -> Node:
    optimizer, flat = _accumulators.unwrapped(wrapped), entry.state
    if paddle.is_compiled_with_xpu() and os.environ.get("xpu_adamw_moment_dtype") == "fp16":  # noqa: SIM112
        raise entry.refusal(
            path,
            "the scaled moments of xpu_adamw_moment_dtype are not supported; unset that variable",
        )
    try:
        states = _accumulators.states_of(optimizer)
    except UsageError as error:
        raise entry.refusal(path, str(error)) from None
    node: Node = {}

    def flatten() -> None:
        parameters = _accumulators.parameters_of(optimizer)
        names = [flat.parameter_names.get(id(each), i) for i, each in enumerate(parameters)]
        flat.optimized.update(map(id, _accumulators.written_by(optimizer)))
        keeps_gradients = not _steps.drops_gradients(optimizer)
        named = {
            "state": {name: state for name, state in zip(names, states, strict=True) if state},
            "params": names,
            "param_shapes": [tuple(each.shape) for each in parameters],
            "has_gradient": [keeps_gradients and _has_gradient(each) for each in parameters],
            "learning_rate": _compat.learning_rate(optimizer),
            "attributes": {k: v for k, v in vars(optimizer).items() if k in _OTHER_STATE},
            "added": _added_by_subclass(optimizer),
            "class": _stock_class(optimizer),
        }
        node.update(entry.flatten(named, path))
        if unnamed := [i for i, name in enumerate(names) if not isinstance(name, str)]:
            stored = {id(_tensor_handlers.whole_of(each)) for each in flat.tensors()}
            weights = {
                i: parameters[i]
                for i in unnamed
                if id(parameters[i]) not in stored
                and (states[i] or not parameters[i].stop_gradient)
            }
            _models.add_weights(entry, node, weights, _tensor_handlers.flatten_elements, path)

    flat.postponed.append(flatten)
    return node


def fill_optimizer(entry: SavedEntry, node: Node, wrapped: Optimizer, path: str) -> Optimizer:
    saved = entry.items(node)
    if saved is None or not {"state", "params", "has_gradient"} <= saved.keys():
        entry.plan.mismatch(path, "is a Paddle optimizer, but was not saved as one")
    else:
        # Ranks may have used different parameters, which must not prevent a change in their number.
        entry.allow_rank_difference(saved["has_gradient"])
        entry.plan.postponed.append(
            lambda: _PaddleOptimizerLoader(entry, wrapped, saved, path).plan()
        )
    return wrapped


class _PaddleOptimizerLoader(_models.OptimizerLoader):
    """Plans the restore of one optimizer, by matching its parameters with the saved ones."""

    def __init__(
        self, entry: SavedEntry, wrapped: Optimizer, saved: dict[str, Node], path: str
    ) -> None:
        self.optimizer = _accumulators.unwrapped(wrapped)
        self.saved = saved
        parameters = dict(enumerate(_accumulators.parameters_of(self.optimizer)))
        super().__init__(entry, parameters, _tensor_handlers.LOADER, path)

    def plan(self) -> None:
        plan, path, optimizer = self.entry.plan, self.path, self.optimizer
        now = _stock_class(optimizer)
        if not self._check_class(self.saved["class"], now):
            return
        names, shapes = self._unflatten("params"), self._unflatten("param_shapes")
        numbers = self._match_parameters(names, shapes)
        if now == "LBFGS" and not self._check_order(names, numbers):
            return
        self._plan_weights(self.saved.get(_models.WEIGHTS), names, numbers)
        # The restore drops what `set_state_dict` has left pending, whether or not that fits.
        live = _accumulators.states_of(optimizer, pending=False)
        saved_states = self.entry.items(self.saved["state"]) or {}
        states = {
            number: self._plan_state(saved_states.get(name), number, live[number], name)
            for name, number in numbers.items()
        }
        had = dict(zip(names, self._unflatten("has_gradient"), strict=True))
        gradients = {number: had[name] for name, number in numbers.items()}
        plan.then(path, lambda: self._load(states, gradients))
        self._plan_learning_rate()
        self._plan_other_state()

    def _shape_of(self, parameter: Tensor) -> tuple[int, ...]:
        return tuple(parameter.shape)

    def _count_unfilled(self, parameters: Mapping[int, Tensor]) -> int:
        filled = set(map(id, self.entry.plan.tensors))
        return sum(id(p) not in filled and not p.stop_gradient for p in parameters.values())

    def _unflatten(self, key: str, template: Any = ABSENT) -> Any:
        return self.entry.unflatten(self.saved[key], template, join(self.path, key))

    def _plan_state(self, node: Node, number: int, live: State, name: Any) -> State:
        entry, parameter = self.entry, self.parameters[number]
        saved = entry.items(node) or {}
        path = f"{self.path}.state.{name}"
        is_half = parameter.dtype in {paddle.float16, paddle.bfloat16}
        has_master = is_half and getattr(self.optimizer, _compat.MULTI_PRECISION, False)
        if saved and (MASTER in saved) != has_master:
            entry.plan.mismatch(
                path, f"was saved with multi_precision={not has_master}; use the same setting"
            )
            return live
        was_on_device = any("device" in each for each in saved.values())
        parameter_device = _memory.device_of(_distributed.local(parameter))

        state = {}
        for kind, each in saved.items():
            stored, where = entry.stored(each), join(path, kind)
            assert stored is not None
            # A host tensor beside device state, such as a power of beta, stays on the host.
            device = _devices.HOST if was_on_device and "device" not in each else parameter_device
            dtype, tensor = _tensor_handlers.dtype_of(stored, where), live.get(kind)
            if tensor is None or (tensor.dtype, list(tensor.shape)) != (dtype, stored.shape):
                tensor = self._new_tensor(kind, parameter, stored.shape, dtype, device)
            _tensor_handlers.fill_elements(entry, tensor, stored, where)
            state[kind] = tensor
        return state

    def _new_tensor(
        self, kind: str, parameter: Tensor, shape: list[int], dtype: Any, device: str
    ) -> Tensor:
        """Makes an accumulator, laid out as the optimizer's first step would lay it out."""
        stage = getattr(self.optimizer, _compat.SHARDING_STAGE, None)
        if isinstance(stage, _SHARDING_STAGES) and kind != MASTER and parameter.shape[:1] != [1]:
            return stage(kind, parameter, _memory.new(shape, dtype, device))
        return _tensor_handlers.new_like(
            None if "beta" in kind else parameter, shape, dtype, device
        )

    def _plan_learning_rate(self) -> None:
        live = _compat.learning_rate(self.optimizer)
        was_scheduled = kind_of(self.saved["learning_rate"]) != "value"
        if was_scheduled != isinstance(live, LRScheduler):
            had = "a scheduler" if was_scheduled else "a fixed learning rate"
            self.entry.plan.mismatch(self.path, f"was saved with {had}, and has none; give it one")
        elif was_scheduled:
            self._unflatten("learning_rate", live)
        else:
            rate = self._unflatten("learning_rate")
            self.entry.plan.then(self.path, lambda: self.optimizer.set_lr(rate))

    def _plan_other_state(self) -> None:
        entry, optimizer = self.entry, self.optimizer
        attributes = {}
        for key, node in (entry.items(self.saved["attributes"]) or {}).items():
            if key in _OTHER_STATE:
                live = getattr(optimizer, key, None)
                template = live if isinstance(live, Optimizer) else ABSENT
                attributes[key] = entry.unflatten(node, template, f"{self.path}.attributes.{key}")
        entry.plan.then(self.path, lambda: vars(optimizer).update(attributes))
        if entry.items(self.saved["added"]):
            live, where = _added_by_subclass(optimizer), join(self.path, "added")
            added = unflatten_for_loader(entry, self.saved["added"], live, where)
            entry.plan.then(self.path, lambda: self._load_added(added))

    def _load(self, states: dict[int, State], gradients: dict[int, bool]) -> None:
        for number, state in states.items():
            _accumulators.install(self.optimizer, self.parameters[number], state)
            _clear_gradient(self.parameters[number], to_zeros=gradients[number])
        _accumulators.forget_derived(self.optimizer)

    def _load_added(self, added: dict[str, Any]) -> None:
        self.optimizer.set_state_dict(Optimizer.state_dict(self.optimizer) | added)
        _accumulators.forget_derived(self.optimizer)


def _clear_gradient(parameter: Tensor, to_zeros: bool) -> None:
    """Sets the gradient to zeros or to None, as it was at the save.

    The next step updates an unused parameter if its gradient is zeros, and skips it if that is
    None.
    """
    if to_zeros and _compat.gradient_of(parameter) is None:
        if parameter.stop_gradient or not _compat.is_initialized(parameter):
            return
        device = _memory.device_of(_distributed.local(parameter))
        gradient = _tensor_handlers.new_like(parameter, parameter.shape, parameter.dtype, device)
        _compat.set_gradient(parameter, gradient)
    if _compat.gradient_of(parameter) is not None:
        parameter.clear_gradient(to_zeros)
