"""Reads and sets a loader's variables: the generators and counters that decide its batches.

They are the global generators, the generators in the attributes of the loader's parts, its
seeds and epochs, and its samplers' counters. Each is named by its dotted path from the loader.
"""

import collections
import copy
import random
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

# By path, the kind of each variable and its value.
Values = dict[str, tuple[str, Any]]

PARTS = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")
_GLOBAL = "#"  # This starts the paths of the global generators.
_SAMPLERS = {"sampler", "batch_sampler"}
# A sampler's other integers are taken for settings, which a resume leaves alone, until they have
# changed. A dataset's are always left alone, since they may describe a cache or an open file.
_SEED_NAMES = {"epoch", "seed", "initial_seed"}
# The search for generators is bounded, since a dataset may hold all of its samples.
_MOST_OBJECTS, _LONGEST_CONTAINER = 1000, 64
_LEAVES = (type, ModuleType, FunctionType, torch.Tensor, np.ndarray, str, bytes, float, int)


class _Kind(NamedTuple):
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    make: Callable[[], Any] | None = None


def _put_torch(generator: Any, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


_KINDS = {
    # A tensor would reach the training process through a file of shared memory.
    "torch": _Kind(lambda g: g.get_state().numpy().tobytes(), _put_torch, torch.Generator),
    "python": _Kind(lambda g: g.getstate(), lambda g, state: g.setstate(state), random.Random),
    "legacy": _Kind(lambda g: g.get_state(), lambda g, s: g.set_state(s), np.random.RandomState),
    "numpy": _Kind(
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
        np.random.default_rng,
    ),
    "object": _Kind(
        lambda each: copy.deepcopy(each.state_dict()),
        lambda each, state: each.load_state_dict(copy.deepcopy(state)),
    ),
}
_KIND_OF_TYPE = {
    torch.Generator: "torch",
    random.Random: "python",
    np.random.RandomState: "legacy",
    np.random.Generator: "numpy",
    int: "int",
}
_GLOBALS = {
    f"{_GLOBAL}torch": ("torch", torch.default_generator),
    f"{_GLOBAL}python": ("python", random),
    f"{_GLOBAL}numpy": ("legacy", np.random),
}


class Variables:
    """The variables of one loader, in the training process or in a worker.

    With `whole_dataset`, the dataset's state dict is one of them.
    """

    def __init__(self, parts: Mapping[str, Any], *, whole_dataset: bool) -> None:
        self._parts = {name: parts.get(name) for name in PARTS}
        self._whole_dataset = whole_dataset
        self._paths: dict[str, None] = {}
        self._settings: dict[str, int] = {}  # The integers that have never changed.
        self._made: set[str] = set()  # The generators that `put` had to make.
        self.search()

    def search(self) -> None:
        """Finds the variables again, since a part may create its generator on first use."""
        pending = collections.deque(self._parts.items())
        seen: set[int] = set()
        while pending and len(seen) < _MOST_OBJECTS:
            path, value = pending.popleft()
            if type(value) is int:
                *holders, name = path.split(".")
                if name.lstrip("_") in _SEED_NAMES and set(holders) <= _SAMPLERS | {"dataset"}:
                    self._paths[path] = None
                elif path not in self._paths and set(holders) <= _SAMPLERS:
                    self._paths[path], self._settings[path] = None, value
            elif id(value) not in seen and not issubclass(type(value), _LEAVES):
                seen.add(id(value))
                if type(value) in _KIND_OF_TYPE:
                    self._paths[path] = None
                else:
                    pending.extend((f"{path}.{key}", each) for key, each in _searched(value))

    def get(self) -> Values:
        values = {path: (kind, _KINDS[kind].get(each)) for path, (kind, each) in _GLOBALS.items()}
        if self._whole_dataset:
            values["dataset"] = "object", _KINDS["object"].get(self._parts["dataset"])
        for path in self._paths:
            value = self._at(path)
            if (kind := _KIND_OF_TYPE.get(type(value))) == "int":
                values[path] = kind, value
                if self._settings.get(path, value) != value:
                    del self._settings[path]
            elif kind:
                values[path] = kind, _KINDS[kind].get(value)
        return values

    def put(self, values: Values) -> None:
        """Sets the variables. It skips those that this loader lacks."""
        for path in self._made - values.keys():
            self._assign(path, None)
        for path, (kind, value) in values.items():
            if path in _GLOBALS:
                _KINDS[kind].put(_GLOBALS[path][1], value)
            elif kind == "object":
                if hasattr(self._parts["dataset"], "load_state_dict"):
                    _KINDS[kind].put(self._parts["dataset"], value)
            elif kind == "int":
                self._settings.pop(path, None)
                self._assign(path, value)
            else:
                make = _KINDS[kind].make
                if self._at(path) is None and make and self._assign(path, make()):
                    self._made.add(path)
                if _KIND_OF_TYPE.get(type(generator := self._at(path))) == kind:
                    _KINDS[kind].put(generator, value)

    def without_settings(self, values: Values) -> Values:
        return {path: each for path, each in values.items() if path not in self._settings}

    def _at(self, path: str) -> Any:
        value: Any = self._parts
        for key in path.split("."):
            if type(value) in {list, tuple}:
                value = value[int(key)] if key.isdigit() and int(key) < len(value) else None
            else:
                value = _attributes(value).get(key)
        return value

    def _assign(self, path: str, value: Any) -> bool:
        """Sets an attribute that exists, and returns whether it does."""
        holder, _, name = path.rpartition(".")
        attributes = _attributes(self._at(holder)) if holder else {}
        if exists := name in attributes:
            attributes[name] = value
            self._paths[path] = None
        return exists


def without_globals(values: Values) -> Values:
    return {path: each for path, each in values.items() if not path.startswith(_GLOBAL)}


def _attributes(value: Any) -> dict[str, Any]:
    try:  # A proxy's own lookup could load data, or raise.
        found = value if type(value) is dict else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _searched(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) in {list, tuple, dict} and len(value) > _LONGEST_CONTAINER:
        return ()
    if type(value) in {list, tuple}:
        return enumerate(value)
    return [(k, v) for k, v in _attributes(value).items() if type(k) is str and "." not in k]
