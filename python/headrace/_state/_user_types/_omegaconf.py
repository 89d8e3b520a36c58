"""The type handler for OmegaConf's configs, which Hydra uses.

A config is stored with its interpolations resolved. They may refer to a parent that is not saved,
and they can name resolvers, which a checkpoint must not make a program call.
"""

import importlib
import importlib.util
import re
import sys
from typing import Any

from headrace._state._flatten import FlatEntry, join
from headrace._state._restore_plan import ABSENT, RestorePlan, SavedEntry
from headrace._state._type_registry import (
    MAPPING_TYPES,
    Node,
    TypeHandler,
    kind_of,
    register_type,
)
from headrace._state._user_types import _instances
from headrace._state._user_types._named_values import CLASS_TESTS, substitute

_MISSING = "???"  # OmegaConf's own mark of a missing value.
_INTERPOLATION = re.compile(r"(\\*)\$\{")


class _Unresolved(str):
    """An interpolation that another tool has saved as its text."""

    __slots__ = ()


def _is_config(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("omegaconf"), "Container", ()))


def _is_dict(value: Any) -> bool:
    return isinstance(value, sys.modules["omegaconf"].DictConfig)


def _item(config: Any, key: Any) -> Any:
    """Returns an item's value. An interpolation that cannot be resolved counts as missing."""
    try:
        return config[key]
    except sys.modules["omegaconf"].errors.OmegaConfBaseException:
        return _MISSING


def _plain(value: Any) -> Any:
    if not _is_config(type(value)):
        return value
    if _is_dict(value):
        return {key: _plain(_item(value, key)) for key in value}
    items = [_plain(_item(value, index)) for index in range(len(value))]
    return items if isinstance(value, sys.modules["omegaconf"].ListConfig) else tuple(items)


def _escaped(value: Any) -> Any:
    """Escapes text that OmegaConf would take for an interpolation."""
    if type(value) is dict:
        return {key: _escaped(item) for key, item in value.items()}
    if type(value) in {list, tuple}:
        return type(value)(map(_escaped, value))
    if type(value) is str:
        return _INTERPOLATION.sub(lambda found: found[1] * 2 + "\\${", value)
    return str(value) if type(value) is _Unresolved else value


def _with_interpolations(saved: Any, live: Any) -> Any:
    """Marks the interpolations in another tool's config. `live` has those of ours as text.

    One that may name a resolver is refused, unless the program has the same one in its place.
    """
    if type(saved) is dict:
        had = live if type(live) is dict else {}
        return {key: _with_interpolations(each, had.get(key)) for key, each in saved.items()}
    if type(saved) in {list, tuple}:
        had = dict(enumerate(live if type(live) in {list, tuple} else ()))
        return type(saved)(_with_interpolations(each, had.get(i)) for i, each in enumerate(saved))
    if type(saved) is not str or "${" not in saved:
        return saved
    if ":" in saved.partition("${")[2].rpartition("}")[0] and saved != live:
        raise ValueError(f"{saved!r} may call a resolver; give your config the same text there")
    return _Unresolved(saved)


def _create(plain: Any) -> Any:
    omegaconf = importlib.import_module("omegaconf")
    try:
        return omegaconf.OmegaConf.create(_escaped(plain))
    except omegaconf.UnsupportedValueType:
        return omegaconf.OmegaConf.create(_escaped(plain), flags={"allow_objects": True})


def _assign(config: Any, saved: Any, *, interpolations: bool) -> None:
    """Assigns only the values that differ, so an interpolation that is right stays one."""
    omegaconf = sys.modules["omegaconf"]
    with omegaconf.flag_override(config, ["readonly", "struct"], False):
        if not _is_dict(config) and len(config) != len(saved):
            config.clear()
            config.extend(_escaped(saved))
            return
        keys = set(config) if _is_dict(config) else range(len(saved))
        for key, value in saved.items() if _is_dict(config) else enumerate(saved):
            is_link = key in keys and omegaconf.OmegaConf.is_interpolation(config, key)
            live = _item(config, key) if key in keys else ABSENT
            if not is_link and _can_assign(live, value):
                _assign(live, value, interpolations=interpolations)
            elif (interpolations or not is_link) and not _covers(_plain(live), value):
                config[key] = _escaped(value)


def _can_assign(config: Any, saved: Any) -> bool:
    is_list = isinstance(config, sys.modules["omegaconf"].ListConfig)
    return isinstance(saved, list) if is_list else _is_dict(config) and isinstance(saved, dict)


def _covers(live: Any, saved: Any) -> bool:
    """Whether `live` has all the saved values. Comparing text tells 1 from 1.0, and equates NaN."""
    if type(live) is dict and type(saved) is dict:
        return all(_covers(live.get(key, ABSENT), value) for key, value in saved.items())
    is_plain = isinstance(saved, bool | int | float | str | bytes | list | tuple | None)
    return repr(live) == repr(saved) if is_plain else live is saved


def _update(config: Any, saved: Any) -> None:
    _assign(config, saved, interpolations=False)
    # Assigning a value can change an interpolation that was compared before it.
    for _ in range(2):
        _assign(config, saved, interpolations=True)


def _warn_of_unsaved(plan: RestorePlan, live: Any, saved: Any, path: str) -> None:
    if isinstance(live, dict) and isinstance(saved, dict):
        unsaved = [key for key in live if key not in saved]
        plan.warn_of_unsaved(path, unsaved, "each keeps its present value")
        for key in (key for key in live if key in saved):
            _warn_of_unsaved(plan, live[key], saved[key], join(path, key))


def _flatten_config(entry: FlatEntry, config: Any, path: str) -> Node:
    return {"omegaconf": entry.flatten(_plain(config), path)}


def _build_config(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    if "omegaconf" in sys.modules or importlib.util.find_spec("omegaconf"):
        return _instances.build_now(entry, node["omegaconf"], _create, target, path)
    plain = entry.unflatten(node["omegaconf"], ABSENT, path)
    return substitute(entry, "omegaconf:Container", plain, target, path)


def _fill_config(entry: SavedEntry, node: Node, config: Any, path: str) -> Any:
    kind, plan = kind_of(node), entry.plan
    if kind not in {"omegaconf", "list", *MAPPING_TYPES}:
        return _instances.replace(entry, node, config, path)

    def plan_update(saved: Any) -> Any:
        if plan.is_foreign:
            texts = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
            saved = _with_interpolations(saved, texts)
        if not (_can_assign(config, saved) and _instances.claim(plan, config, node)):
            return _create(saved)
        _warn_of_unsaved(plan, _plain(config), saved, path)
        plan.then(path, lambda: _update(config, saved))
        return config

    content = node["omegaconf"] if kind == "omegaconf" else node
    return _instances.build_now(entry, content, plan_update, config, path)


register_type(
    _is_config,
    TypeHandler(_flatten_config, _fill_config, {"omegaconf": _build_config}, members=lambda _: {}),
)
CLASS_TESTS.append(_is_config)
