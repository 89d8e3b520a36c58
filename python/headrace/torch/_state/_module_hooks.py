"""Plans the restore of a module that has loading code of its own: hooks or overridden methods.

That code gets what `load_state_dict` would give it: the saved keys, values and versions, while the
layer still has its old values. So the tensors below such a layer are read aside, and keys that do
not pair up there are judged only after the code has run. All other tensors are filled in place.
"""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from headrace._base._errors import MismatchError
from headrace._state._flatten import join
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import Node, kind_of
from headrace._state._unflatten import unflatten_for_loader
from headrace.torch import _compat, _dtensor, _memory, _steps
from headrace.torch._state import _module_loading
from headrace.torch._state._foreign_names import versions_by_live_name
from headrace.torch._state._module_names import plain_names, wrapped_names

_STATE_METHODS = ("state_dict", "load_state_dict", "get_extra_state", _compat.SAVE_METHOD)
_OWN_METHODS = frozenset((*_STATE_METHODS, _compat.LOAD_METHOD))
_PLAIN_LOADERS = {
    _compat.load_method(kind) for kind in (Module, torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d)
}
# The loading code of these packages never makes up for a key that differs.
_KEEPS_KEYS = ("torch.distributed.", "torch.nn.modules.", "bitsandbytes.")
_COUNTER = "num_batches_tracked"


def has_custom_loading(module: Module) -> bool:
    kind = type(module)
    return bool(
        _compat.load_pre_hooks(module)
        or any(_compat.other_state_hooks(module))
        or _compat.load_method(kind) not in _PLAIN_LOADERS
        or any(getattr(kind, name) is not getattr(Module, name) for name in _STATE_METHODS)
        or not _OWN_METHODS.isdisjoint(vars(module))
    )


def lacks_a_counter(saved: dict[str, Node], members: list[tuple[str, Any]]) -> bool:
    """Whether a norm layer may need its own loader, which adds the counter that old files lack."""
    return len(saved) < len(members) and any(
        name.endswith(_COUNTER) and name not in saved for name, _ in members
    )


def _layers_above(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


class HookedLoad:
    """Collects the state dict for one call of a module's `load_state_dict`, and makes the call."""

    def __init__(
        self, entry: SavedEntry, node: Node, module: Module, live: dict[str, Any], path: str
    ) -> None:
        self._entry, self._module, self._path = entry, module, path
        self._keys = dict(zip(plain_names(module, list(live)), live, strict=True))
        self._live_metadata = getattr(live, _compat.STATE_METADATA, None)
        self._saved_metadata = entry.unflatten(node.get("metadata"), ABSENT, path)
        self._state: Any = collections.OrderedDict()
        self._sources = _module_loading.Sources()
        self._unpaired: list[str] = []
        self._expected: set[str] = set()  # The names that are a mismatch if they are not loaded.
        self._read_aside: list[Tensor] = []

        # These have the plain names of the layers whose code may change values, and keys.
        self._changes_values: set[str] = set()
        self._changes_keys: set[str] = set()
        self._resizable: set[int] = set()
        named = dict(module.named_modules(remove_duplicate=False))
        self._layers = dict(zip(named, plain_names(module, list(named)), strict=True))
        if entry.plan.is_foreign and self._saved_metadata:
            layers = self._layers.values()
            self._saved_metadata = versions_by_live_name(self._saved_metadata, layers)
        for name, layer in named.items():
            if has_custom_loading(layer):
                self._note(self._layers[name], layer)
        # What a layer adds to its state dict, such as quantization settings, may vary in size.
        registered = {id(each) for each in (*module.parameters(), *module.buffers())}
        self._resizable.update(
            id(each)
            for each in live.values()
            if id(each) not in registered and not isinstance(each, Parameter)
        )

    def _note(self, name: str, layer: Module) -> None:
        readers = _module_loading.readers_of(layer, is_root=layer is self._module)
        if any(map(_module_loading.is_custom, readers)):
            self._changes_values.add(name)
        code = (*readers, *_compat.load_post_hooks(layer).values())
        if not all(_module_loading.home_of(each).startswith(_KEEPS_KEYS) for each in code):
            self._changes_keys.add(name)
        self._resizable.update(map(id, layer.buffers(recurse=False)))

    def take_unpaired(
        self, saved: dict[str, Node], members: list[tuple[str, Any]]
    ) -> list[tuple[str, Any]]:
        """Takes from `saved` the keys that the module's code may deal with, but the module lacks.

        It returns `members`, without those that the code may make up for.
        """
        entry, plan, path = self._entry, self._entry.plan, self._path
        missing = {
            name: value
            for name, value in members
            if name not in saved and join(path, name) not in plan.skipped
            if self._may_differ(name) or self._is_new_counter(name, saved)
        }
        extra = [n for n in saved if type(n) is str and n not in self._keys and self._may_differ(n)]
        self._unpaired = [*missing, *extra]
        self._expected.update(missing)
        plan.left_to_hooks.update(join(path, name) for name in self._unpaired)
        plan.parameters.update(
            (join(path, name), each)
            for name, each in missing.items()
            if isinstance(each, Parameter)
        )
        templates = {each.shape: each for each in missing.values() if _dtensor.is_dtensor(each)}
        keys = wrapped_names(self._module, list(self._keys.values()), extra) if extra else []
        key_of = self._keys | dict(zip(extra, keys, strict=True))
        self._state.update((key_of[name], None) for name in saved if name in key_of)  # the order
        for name, key in zip(extra, keys, strict=True):
            item, where = saved.pop(name), join(path, name)
            if (stored := entry.stored(item)) and tuple(stored.shape) in templates:
                plan.sharding_templates[where] = templates[tuple(stored.shape)]
            self._state[key] = unflatten_for_loader(entry, item, None, where)
        return [member for member in members if member[0] not in missing]

    def _may_differ(self, name: str) -> bool:
        return not self._changes_keys.isdisjoint(_layers_above(name))

    def _is_new_counter(self, name: str, saved: dict[str, Node]) -> bool:
        """Whether it is the counter of a norm layer that was saved before those had one."""
        layer, _, last = name.rpartition(".")
        version = (self._saved_metadata or {}).get(layer, {}).get("version")
        return last == _COUNTER and join(layer, "running_mean") in saved and (version or 0) < 2

    def plan_member(self, name: str, item: Node, value: Any, path: str) -> None:
        """Plans the value of a key that both the module and the checkpoint have."""
        entry, key = self._entry, self._keys[name]
        self._expected.add(name)
        stored = entry.stored(item) if kind_of(item) == "tensor" else None
        is_hooked = bool(self._changes_values) and not self._changes_values.isdisjoint(
            _layers_above(name)
        )
        # Extra state, a lazy parameter and an observer's buffer take whatever form was saved.
        if (
            not isinstance(value, Tensor)
            or key.endswith(_compat.EXTRA_STATE_SUFFIX)
            or is_lazy(value)
            or (
                stored is not None
                and stored.shape != list(value.shape)
                and (is_hooked or id(value) in self._resizable)
            )
        ):
            self._state[key] = unflatten_for_loader(entry, item, value, path)
        elif is_hooked and stored and _can_read_aside(value, _memory.DTYPES[stored.dtype]):
            self._state[key] = entry.unflatten(item, self._sources.stage(value), path)
            self._read_aside.append(value)
        else:
            self._state[key] = self._sources.note_live(entry.unflatten(item, value, path))

    def _metadata(self) -> Any:
        """Returns each layer's saved version. If none was saved, layers that fit have their own."""
        if self._saved_metadata is not None:
            saved = self._saved_metadata
            return {name: saved[plain] for name, plain in self._layers.items() if plain in saved}
        if self._live_metadata is None:
            return None
        changed = {layer for name in self._unpaired for layer in _layers_above(name)}
        items = self._live_metadata.items()
        return {name: each for name, each in items if self._layers.get(name) not in changed}

    def run(self) -> None:
        plan = self._entry.plan
        setattr(self._state, _compat.STATE_METADATA, self._metadata())
        outcome = _module_loading.load_module(
            self._module,
            self._state,
            self._sources,
            strict=plan.strict,
            keys_differ=bool(self._unpaired),
        )
        _steps.forget_unfinished(self._read_aside)
        in_paths = functools.partial(plain_names, self._module)
        complaints = [
            *outcome.errors,
            *(
                f"{join(self._path, name)} is not in the checkpoint"
                for name in in_paths(outcome.missing)
                if name in self._expected
            ),
            *(
                f"{join(self._path, name)} is not in the state"
                for name in in_paths(outcome.unexpected)
            ),
        ]
        if complaints and plan.strict:
            raise MismatchError("after its own loading code has run, " + "; ".join(complaints))
        if complaints:
            plan.warn(f"left out what does not match {self._path}: " + "; ".join(complaints))


def _can_read_aside(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a new tensor like this one is sure to be filled."""
    return tensor.dtype == dtype and not _memory.unsupported_reason(_memory.local(tensor))
