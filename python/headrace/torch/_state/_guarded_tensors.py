"""Chooses the host tensors of a state that get write guards, and are copied after the call.

A write before the fence costs more time and memory than a copy at the call. So only tensors that
seldom change between optimizer steps are guarded: weights, and those that have a weight's shape, as
an optimizer's moments and an average of the weights do.
"""

import collections
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Parameter

from headrace import _native
from headrace._framework._frameworks import StateTensors
from headrace.torch import _compat, _steps
from headrace.torch._state import _write_guard


def guard_weights(
    state: StateTensors, tensors: Iterable[Tensor], views: _native.Views, room: float
) -> set[int]:
    """Guards what it can of the state's `tensors`, and returns their ids.

    A write before the fence copies a guarded tensor, so their sizes add up to at most `room`.
    """
    by_storage = _large_by_storage(tensors)
    # A state dict has detached aliases, whose parameters are found through their optimizers.
    in_state = [each for group in by_storage.values() for each in group.values()]
    has_others = any(not _is_weight(state, each) for each in in_state)
    trained = _large_by_storage(_steps.trained_parameters() if has_others else ())
    shapes = {each.shape for each in in_state if _is_weight(state, each)}
    shapes.update(each.shape for group in trained.values() for each in group.values())

    guarded: set[int] = set()
    for storage, group in by_storage.items():
        aliases = list((group | trained.get(storage, {})).values())
        if aliases[0].shape not in shapes or aliases[0].nbytes > room:
            continue
        own_views = max(state.known_views.get(key, 0) for key in group)
        if _write_guard.guard(aliases, views, state.known_holders, own_views):
            guarded.update(group)
            room -= aliases[0].nbytes
    return guarded


def _is_weight(state: StateTensors, tensor: Tensor) -> bool:
    return id(tensor) in state.optimized or isinstance(tensor, Parameter)


def _large_by_storage(tensors: Iterable[Tensor]) -> dict[int, dict[int, Tensor]]:
    """Returns the host tensors that are worth a guard, by their storage's id and their own."""
    groups: dict[int, dict[int, Tensor]] = collections.defaultdict(dict)
    for each in tensors:
        if each.is_cpu and each.nbytes >= _write_guard.SMALLEST_BYTES:
            groups[_compat.storage_id(each.untyped_storage())][id(each)] = each
    return groups
