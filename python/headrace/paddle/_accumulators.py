"""Reads and replaces an optimizer's state tensors, which Paddle calls accumulators, by parameter.

Paddle keeps them under generated names, which depend on what the process has built before.
"""

import re
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer import Optimizer
from paddle.utils import unique_name

from headrace._base._errors import UsageError
from headrace.paddle import _compat

MASTER = "master_weight"

State = dict[str, Tensor]  # One parameter's state has keys such as "moment1" and `MASTER`.


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer that holds the state, which `shard_optimizer` may have wrapped."""
    return vars(optimizer).get(_compat.WRAPPED_OPTIMIZER, optimizer)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    groups = _compat.parameter_groups(optimizer) or []
    listed = (p for each in groups for p in (each["params"] if isinstance(each, dict) else [each]))
    # A tied parameter may be listed twice.
    return list({id(each): each for each in listed}.values())


def written_by(optimizer: Optimizer) -> Iterator[Tensor]:
    yield from parameters_of(optimizer)
    yield from list(_compat.master_weights(optimizer).values())
    for by_name in list(_compat.accumulators(optimizer).values()):
        yield from list(by_name.values())


def states_of(optimizer: Optimizer, *, pending: bool = True) -> list[State]:
    """Returns each parameter's state, in the order of `parameters_of`."""
    states: list[State] = []
    by_owner: dict[str, State] = {}
    for parameter in parameters_of(optimizer):
        if parameter.name in by_owner:
            raise UsageError(
                f"two of its parameters have the name {parameter.name}; give each its own name"
            )
        state = by_owner[parameter.name] = {}
        if (master := _compat.master_weights(optimizer).get(parameter.name)) is not None:
            state[MASTER] = master
            by_owner[master.name] = state
        states.append(state)
    for kind, by_name in _compat.accumulators(optimizer).items():
        for owner, tensor in by_name.items():
            if owner not in by_owner:
                raise UsageError(f"its {kind} of {owner} belongs to none of its parameters")
            by_owner[owner][kind] = tensor
    if pending:
        _add_pending(optimizer, by_owner)
    return states


def _add_pending(optimizer: Optimizer, by_owner: dict[str, State]) -> None:
    """Adds the tensors that `set_state_dict` has left for a later step, as "owner_kind_number"."""
    for key, value in getattr(optimizer, _compat.PENDING_STATE).items():
        stem = re.sub(r"_\d+$", "", key)
        cuts = (match.start() for match in reversed(list(re.finditer("_", stem))))
        if (cut := next((each for each in cuts if stem[:each] in by_owner), None)) is not None:
            state, kind = by_owner[stem[:cut]], stem[cut + 1 :]
            if kind not in state:
                state[kind] = value if isinstance(value, Tensor) else paddle.to_tensor(value)
        elif isinstance(value, Tensor) and not _compat.accumulators(optimizer):
            raise UsageError(
                f"set_state_dict gave it {key}, which belongs to none of its parameters; "
                "load a state dict that was saved with the same parameter names"
            )


def install(optimizer: Optimizer, parameter: Tensor, state: State) -> None:
    """Replaces a parameter's state. The next step creates only what is missing."""
    old_master = _compat.master_weights(optimizer).pop(parameter.name, parameter)
    old = {id(old_master)}
    for by_name in _compat.accumulators(optimizer).values():
        old.update(id(by_name.pop(name, None)) for name in (parameter.name, old_master.name))
    getattr(optimizer, _compat.HAVE_ACCUMULATORS, set()).discard(parameter.name)

    owner = state.get(MASTER, parameter)
    if owner is not parameter:
        if id(owner) not in old:
            owner.name = _compat.master_weight_namer(optimizer)(parameter)
        _compat.master_weights(optimizer)[parameter.name] = owner
    for kind, tensor in state.items():
        if kind != MASTER:
            if id(tensor) not in old:
                # Paddle's own `state_dict` needs the name that a step would give.
                tensor.name = unique_name.generate(f"{owner.name}_{kind}")
            _compat.accumulators(optimizer)[kind][owner.name] = tensor


def forget_derived(optimizer: Optimizer) -> None:
    """Clears the optimizer's caches, so that the next step looks its tensors up again."""
    setattr(optimizer, _compat.PENDING_STATE, {})
    accumulators = _compat.accumulators(optimizer)
    for kind in [kind for kind, by_name in accumulators.items() if not by_name]:
        del accumulators[kind]
    optimizer.need_refuse()
    # `use_multi_tensor` keeps lists of tensors by dtype and group.
    tables: list[Any] = [each for each in vars(optimizer).values() if isinstance(each, dict)]
    for table in tables:
        for key in ("FP32_DenseTensor", "FP16_DenseTensor"):
            for tensors in table.get(key) or ():
                tensors.clear()
