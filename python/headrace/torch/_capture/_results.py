"""Takes a function's result apart into tensors, and builds the like of it from others."""

import copyreg
import enum
import types
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from headrace.torch._capture._guard import ATOMS

Builder = Callable[[list[Tensor]], Any]
_SHARED = (*ATOMS, type, enum.Enum, types.BuiltinFunctionType, types.ModuleType)


class Result:
    """The structure of a result. Objects in `earlier`, by id, existed before the call."""

    def __init__(self, result: Any, earlier: Container[int]) -> None:
        self.tensors: list[Tensor] = []
        self.constants: list[str] = []
        self._earlier = earlier
        self.build = self._builder(result)
        del self._earlier

    def _builder(self, item: Any) -> Builder:
        kind = type(item)
        if isinstance(item, Tensor):
            position = len(self.tensors)
            self.tensors.append(item)
            return lambda tensors: tensors[position]
        is_global = kind is types.FunctionType and not item.__closure__
        if isinstance(item, _SHARED) or is_global or id(item) in self._earlier:
            self.constants.append(repr(item) if isinstance(item, ATOMS) else kind.__name__)
            return lambda _: item
        if kind is list or kind is tuple:
            members = list(map(self._builder, item))
            return lambda tensors: kind([each(tensors) for each in members])
        if kind is dict:
            entries = self._builder(list(item.items()))
            return lambda tensors: dict(entries(tensors))
        # Any other object is built as `copy.deepcopy` would build it.
        reduce = copyreg.dispatch_table.get(kind)
        make, args, state, items, pairs = (
            *(reduce(item) if reduce else item.__reduce_ex__(4)),
            *(None, None, None),
        )[:5]
        parts = self._builder((args, state, list(items or ()), list(pairs or ())))
        return lambda tensors: _rebuilt(make, *parts(tensors))


def _rebuilt(make: Any, args: Any, state: Any, items: list[Any], pairs: list[Any]) -> Any:
    made = make(*args)
    if state is not None and hasattr(made, "__setstate__"):
        made.__setstate__(state)
    elif state is not None:
        names, slots = state if isinstance(state, tuple) else (state, {})
        if names:
            vars(made).update(names)
        for name, value in slots.items():
            object.__setattr__(made, name, value)
    for item in items:
        made.append(item)
    for key, value in pairs:
        made[key] = value
    return made
