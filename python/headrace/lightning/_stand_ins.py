"""Type handlers for values that Lightning would pickle, and that the format has no node for.

Each value is stored as a stand-in: the tuple `("#lightning", name, *arguments)`. A class is stored
by name. Loading looks for it among the modules that are already imported, and accepts only the
kinds of class listed here, so a checkpoint cannot name code to run.
"""

import collections
import copy
import dataclasses
import enum
import functools
import importlib
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch

from headrace._base._errors import MismatchError, UsageError
from headrace._state import _type_registry
from headrace._state._flatten import FlatEntry
from headrace._state._type_registry import (
    COLLECTION_TYPES,
    TYPES,
    Node,
    TypeHandler,
    is_stateful,
    subclass_of,
)
from headrace._state._values import is_named_tuple
from headrace.lightning._package import pl

# These handlers apply only within Lightning's checkpoint dict.
LIGHTNING_TYPES = _type_registry.TypeRegistry(parent=TYPES)

_MARK = "#lightning"
_ADVICE = "leave it out, as with save_hyperparameters(ignore=...), or save plain values"
_BUILDING_BLOCKS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_BUILDERS: dict[str, Callable[..., Any]] = {}


def rebuild(value: Any) -> Any:
    """Returns a loaded value with each stand-in replaced by the value that it stands for."""
    kind: Any = type(value)
    if kind is tuple and value and type(value[0]) is str and value[0] == _MARK:
        if value[1] not in _BUILDERS:
            raise MismatchError(f"the checkpoint holds a {value[1]}, which needs a later headrace")
        return _BUILDERS[value[1]](*map(rebuild, value[2:]))
    if kind in _type_registry.MAPPING_TYPES.values():
        rebuilt = copy.copy(value)  # A copy keeps a defaultdict's factory.
        rebuilt.clear()
        for key, item in value.items():
            rebuilt[rebuild(key)] = rebuild(item)
        return rebuilt
    if kind is list or kind in COLLECTION_TYPES.values():
        members = map(rebuild, value)
        return kind(members, value.maxlen) if kind is collections.deque else kind(members)
    return value


def _register(
    kind: type | Callable[[type], bool],
    name: str,
    arguments_of: Callable[[Any], Any],
    build: Callable[..., Any],
) -> None:
    """Registers a stand-in. `arguments_of` returns the arguments from which `build` makes a value.

    It returns a false value to have the value stored as usual, or raises ValueError to refuse it.
    """

    def flatten(entry: FlatEntry, value: Any, path: str) -> Node:
        try:
            arguments = arguments_of(value)
        except ValueError as error:
            raise entry.refusal(path, f"{error}; {_ADVICE}") from error
        if not arguments:
            return TYPES[type(value)].flatten(entry, value, path)
        try:
            return {"tuple": entry.flatten_all((_MARK, name, *arguments), path)}
        except UsageError as error:  # The user's own path has no position in the stand-in.
            where = entry.full_path(path)
            message = re.sub(rf"(?<={re.escape(where)})\.\d", "", str(error), count=1)
            raise UsageError(message) from error.__cause__

    _BUILDERS[name] = build
    LIGHTNING_TYPES.register(kind, TypeHandler(flatten))


def _configs() -> tuple[type, ...]:
    omegaconf = sys.modules.get("omegaconf")
    return (omegaconf.DictConfig, omegaconf.ListConfig) if omegaconf else ()


def _may_be_named(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, _BUILDING_BLOCKS + _configs())


def _name_of(kind: Any) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _look_up(name) is not kind:
        raise ValueError(f"its class {name} is not at the top level of a module")
    return name


def _look_up(name: str) -> Any:
    module, _, qualified = name.partition(":")
    found = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _class(name: str, is_right_kind: Callable[[type], bool] = _may_be_named) -> Any:
    found = _look_up(name)
    if found is None:
        raise MismatchError(f"the checkpoint needs the class {name}; import it before loading")
    if not (isinstance(found, type) and is_right_kind(found)):
        raise MismatchError(f"{name} is not the kind of class that the checkpoint takes it for")
    return found


def _state_dict(members: dict[str, Any], metadata: Any) -> Any:
    state: Any = collections.OrderedDict(members)
    state._metadata = metadata
    return state


def _dataclass(name: str, members: dict[str, Any]) -> Any:
    value = object.__new__(_class(name, dataclasses.is_dataclass))
    for key, member in members.items():
        object.__setattr__(value, key, member)  # it may be frozen
    return value


def _fields_of(value: Any) -> dict[str, Any]:
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return fields | getattr(value, "__dict__", {})


def _refuse_object(entry: FlatEntry, value: Any, path: str) -> Node:
    """Refuses an object with a state dict, because it would be loaded as that dict."""
    reason = f"a {type(value).__qualname__} cannot be rebuilt without pickle"
    raise entry.refusal(path, f"{reason}; {_ADVICE}")


def _state_dict_arguments(state: Any) -> Any:
    return hasattr(state, "_metadata") and (dict(state), state._metadata)


_ATTRIBUTE_DICT = pl.utilities.AttributeDict
_register(collections.OrderedDict, "state_dict", _state_dict_arguments, _state_dict)
_register(_ATTRIBUTE_DICT, "attribute_dict", lambda v: [dict(v)], _ATTRIBUTE_DICT)
_register(Namespace, "namespace", lambda v: [vars(v)], lambda members: Namespace(**members))
_register(SimpleNamespace, "simple_namespace", lambda v: [vars(v)], lambda m: SimpleNamespace(**m))
_register(timedelta, "timedelta", lambda v: (v.days, v.seconds, v.microseconds), timedelta)
_register(
    functools.partial,
    "partial",
    lambda v: _may_be_named(v.func) and (_name_of(v.func), v.args, v.keywords),
    lambda name, args, keywords: functools.partial(_class(name), *args, **keywords),
)
_register(subclass_of(type), "class", lambda v: _may_be_named(v) and [_name_of(v)], _class)
_register(
    subclass_of(enum.Enum),
    "enum",
    lambda member: (_name_of(type(member)), member.value),
    lambda name, value: _class(name, subclass_of(enum.Enum))(value),
)
_register(
    is_named_tuple,
    "named_tuple",
    lambda value: (_name_of(type(value)), tuple(value)),
    lambda name, items: tuple.__new__(_class(name, is_named_tuple), items),
)
_register(
    lambda kind: dataclasses.is_dataclass(kind) and not is_stateful(kind),
    "dataclass",
    lambda value: (_name_of(type(value)), _fields_of(value)),
    _dataclass,
)
_register(
    lambda kind: issubclass(kind, _configs()),
    "omegaconf",
    # Interpolations are resolved, because they may refer to a parent that is not saved.
    lambda config: [sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=True)],
    lambda members: importlib.import_module("omegaconf").OmegaConf.create(members),
)
LIGHTNING_TYPES.register(
    lambda kind: is_stateful(kind) and not issubclass(kind, torch.Tensor),
    TypeHandler(_refuse_object),
)
