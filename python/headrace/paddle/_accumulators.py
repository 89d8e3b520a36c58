"""An optimizer's tensors by their parameter.

Paddle files them under names that it generates, which depend on what the process has built before.
"""

import re
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer import Optimizer
from paddle.utils import unique_name

from headrace._base._errors import UsageError

MASTER = "master_weight"

State = dict[str, Tensor]  # of one parameter: "moment1" and the like, and `MASTER`


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """`shard_optimizer` keeps all state in the optimizer that it wraps."""
    return vars(optimizer).get("_inner_opt", optimizer)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    groups = optimizer._param_groups or []
    listed = (p for each in groups for p in (each["params"] if isinstance(each, dict) else [each]))
    return list({id(each): each for each in listed}.values())  # a tied one may be there twice


def written_by(optimizer: Optimizer) -> Iterator[Tensor]:
    yield from parameters_of(optimizer)
    yield from list(optimizer._master_weights.values())
    for by_name in list(optimizer._accumulators.values()):
        yield from list(by_name.values())


def states_of(optimizer: Optimizer) -> list[State]:
    """In the order of its parameters."""
    states: list[State] = []
    by_owner: dict[str, State] = {}
    for parameter in parameters_of(optimizer):
        if parameter.name in by_owner:
            raise UsageError(f"two of its parameters have the name {parameter.name}")
        state = by_owner[parameter.name] = {}
        if (master := optimizer._master_weights.get(parameter.name)) is not None:
            state[MASTER] = master
            by_owner[master.name] = state
        states.append(state)
    for kind, by_name in optimizer._accumulators.items():
        for owner, tensor in by_name.items():
            if owner not in by_owner:
                raise UsageError(f"its {kind} of {owner} belongs to none of its parameters")
            by_owner[owner][kind] = tensor
    _add_pending(optimizer, by_owner)
    return states


def _add_pending(optimizer: Optimizer, by_owner: dict[str, State]) -> None:
    """What `set_state_dict` has left for a later step to take up, as "owner_kind_number"."""
    for key, value in optimizer._accumulators_holder.items():
        stem = re.sub(r"_\d+$", "", key)
        cuts = (match.start() for match in reversed(list(re.finditer("_", stem))))
        if (cut := next((each for each in cuts if stem[:each] in by_owner), None)) is not None:
            state, kind = by_owner[stem[:cut]], stem[cut + 1 :]
            if kind not in state:
                state[kind] = value if isinstance(value, Tensor) else paddle.to_tensor(value)
        elif isinstance(value, Tensor) and not optimizer._accumulators:
            raise UsageError(f"set_state_dict gave it {key}, which is of none of its parameters")


def install(optimizer: Optimizer, parameter: Tensor, state: State) -> None:
    """Replaces a parameter's state. The next step makes only what is missing."""
    old_master = optimizer._master_weights.pop(parameter.name, parameter)
    old = {id(old_master)}
    for by_name in optimizer._accumulators.values():
        old.update(id(by_name.pop(name, None)) for name in (parameter.name, old_master.name))
    getattr(optimizer, "_already_create_accumulator", set()).discard(parameter.name)

    owner = state.get(MASTER, parameter)
    if owner is not parameter:
        if id(owner) not in old:
            owner.name = optimizer._gen_master_weight_var_name(parameter)
        optimizer._master_weights[parameter.name] = owner
    for kind, tensor in state.items():
        if kind != MASTER:
            if id(tensor) not in old:  # as a step would name it, for Paddle's own `state_dict`
                tensor.name = unique_name.generate(f"{owner.name}_{kind}")
            optimizer._accumulators[kind][owner.name] = tensor


def forget_derived(optimizer: Optimizer) -> None:
    """Has the next step look its tensors up again."""
    optimizer._accumulators_holder = {}
    for kind in [kind for kind, by_name in optimizer._accumulators.items() if not by_name]:
        del optimizer._accumulators[kind]
    optimizer.need_refuse()
    # The lists of `use_multi_tensor`, by dtype and group.
    tables: list[Any] = [each for each in vars(optimizer).values() if isinstance(each, dict)]
    for table in tables:
        for key in ("FP32_DenseTensor", "FP16_DenseTensor"):
            for tensors in table.get(key) or ():
                tensors.clear()
