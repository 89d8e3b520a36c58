"""Reads the stand-ins of checkpoints of format version 1.

That version stored a value that Lightning would pickle as the tuple
`("#lightning", name, *arguments)`. A class is looked for only among the modules that are already
imported, and must be of the expected kind, so a checkpoint cannot name code to run.
"""

import collections
import copy
import dataclasses
import enum
import functools
import importlib
from argparse import Namespace
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from headrace._base._errors import MismatchError
from headrace._state._type_registry import COLLECTION_TYPES, MAPPING_TYPES, subclass_of
from headrace._state._user_types import _class_names, _named_values
from headrace.lightning._package import pl

_MARK = "#lightning"


def rebuild(value: Any) -> Any:
    """Returns a loaded value with each stand-in replaced by the value that it stands for."""
    kind: Any = type(value)
    if kind is tuple and value and type(value[0]) is str and value[0] == _MARK:
        return _BUILDERS[value[1]](*map(rebuild, value[2:]))
    if kind in MAPPING_TYPES.values():
        rebuilt = copy.copy(value)  # A copy keeps a defaultdict's factory.
        rebuilt.clear()
        for key, item in value.items():
            rebuilt[rebuild(key)] = rebuild(item)
        return rebuilt
    if kind is list or kind in COLLECTION_TYPES.values():
        members = map(rebuild, value)
        return kind(members, value.maxlen) if kind is collections.deque else kind(members)
    return value


def _class(name: str, accepts: Callable[[type], bool] = _named_values.needs_no_registering) -> Any:
    if _class_names.imported(name) is None:
        raise MismatchError(f"the checkpoint needs the class {name}; import it before loading")
    if (found := _class_names.find_class(name, accepts)) is None:
        raise MismatchError(f"{name} is not the kind of class that the checkpoint takes it for")
    return found


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    for key, member in attributes.items():
        object.__setattr__(value, key, member)  # It may be frozen.
    return value


_BUILDERS: dict[str, Callable[..., Any]] = {
    "attribute_dict": pl.utilities.AttributeDict,
    "class": _class,
    "dataclass": lambda name, members: _with_attributes(
        object.__new__(_class(name, dataclasses.is_dataclass)), members
    ),
    "enum": lambda name, value: _class(name, subclass_of(enum.Enum))(value),
    "named_tuple": lambda name, items: tuple.__new__(_class(name, subclass_of(tuple)), items),
    "namespace": lambda members: Namespace(**members),
    "omegaconf": lambda members: importlib.import_module("omegaconf").OmegaConf.create(members),
    "partial": lambda name, args, keywords: functools.partial(_class(name), *args, **keywords),
    "simple_namespace": lambda members: SimpleNamespace(**members),
    "state_dict": lambda members, metadata: _with_attributes(
        collections.OrderedDict(members), {"_metadata": metadata}
    ),
    "timedelta": timedelta,
}
