"""Finds the Python values that a call may read, and tells later whether one has changed.

The guard starts from the function, and is told of each piece of code before that first runs. It
follows closures, containers, the globals that the code names, and those attributes of any object
whose names occur in the code. So an unrelated attribute, such as a trainer's count, may change.
"""

import array
import collections
import contextlib
import contextvars
import ctypes
import dis
import functools
import io
import itertools
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace import _native
from headrace.torch import _memory
from headrace.torch._capture import _compat

_ABSENT = object()
ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
ATOMS += (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, np.generic)  # type: ignore[assignment]
_FOLLOWED_IN_LIBRARIES = ("torch.nn.", "torch.optim.", "torch.ao.", "collections")
_READS_ALL_ATTRIBUTES = {"vars", "asdict", "astuple", "__dict__"}
_READS_ENVIRONMENT = {"environ", "getenv"}
# Another process may write the last three, as with the values and arrays of `multiprocessing`.
_BUFFERS = (bytearray, array.array, memoryview, ctypes.Array, *ctypes.c_int.__bases__)


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    strings: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType, is_library: bool) -> _Names:
    found: dict[bool, set[str]] = {True: set(), False: set()}
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname:
            found["GLOBAL" in each.opname or each.opname.endswith("D_NAME")].add(each.argval)
    # In a library's code, a tuple of strings has only the names of keyword arguments.
    tuples = () if is_library else (each for each in code.co_consts if type(each) is tuple)
    constants = itertools.chain(code.co_consts, *tuples)
    strings = frozenset(each for each in constants if type(each) is str)
    return _Names(frozenset(found[True]), frozenset(found[False]), strings)


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in {"torch", "numpy", "headrace"} or package in sys.stdlib_module_names


class Guard:
    """Holds what was read. It does not follow a value again once it has seen it."""

    def __init__(self) -> None:
        self.values = _native.ValueGuard(_ABSENT)
        self.labels: list[str] = []
        self.tensors = _native.DeclaredTensors()
        self.tensor_labels: list[str] = []
        # These compare something that has no items, such as an array, with its earlier content.
        self.checks: list[tuple[str, Callable[[], bool]]] = []

    def first_change(self) -> str | None:
        """Returns the name of a value that has changed, or None."""
        if (index := self.tensors.first_moved(len(self.tensor_labels))) is not None:
            return f"the memory of {self.tensor_labels[index]}"
        return self.first_changed_value()

    def first_changed_value(self) -> str | None:
        """Like `first_change`, but a tensor's memory may have moved."""
        if (index := self.values.first_changed(0)) is not None:
            return self.labels[index]
        for label, holds in self.checks:
            if not holds():
                return label
        return None

    def has_moved(self) -> bool:
        return self.tensors.first_moved(len(self.tensor_labels)) is not None


class Walk:
    """Builds a guard, and can restore what it has found. `on_object` sees each object first."""

    def __init__(self, on_object: Callable[[Any, str], None]) -> None:
        self.guard = Guard()
        self.seen: dict[int, Any] = {}
        self.attributes: set[str] = set()
        self.strings: set[str] = set()
        self._on_object = on_object
        self._globals: set[str] = set()  # The user's code has these names.
        self._iterators: list[str] = []
        self._texts: set[str] = set()  # These values and keys may be given to `getattr`.
        self._prefixes: tuple[str, ...] = ()  # These may begin a name that `getattr` is given.
        self._todo: list[tuple[Any, str]] = []
        self._guarded: set[tuple[int, Any]] = set()
        self._ran: set[types.CodeType] = set()
        # These wait for code that has their name, that has it as a string, or that is theirs.
        self._by_name: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)
        self._by_string: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)
        self._plain_attributes: list[Callable[[], None]] = []  # These wait for `vars`.
        self._by_code: dict[types.CodeType, list[Any]] = collections.defaultdict(list)
        self._undo: list[Callable[[], object]] = []

    def add(self, value: Any, label: str) -> None:
        self._todo.append((value, label))
        self._drain()

    def add_code(self, code: types.CodeType, names: dict[str, Any]) -> None:
        """Takes code that is about to run, and its globals."""
        self._ran.add(code)
        for function in self._by_code.pop(code, ()):
            self._add_closure(function)
        module = str(names.get("__name__"))
        if not _is_library(module) or module.startswith(_FOLLOWED_IN_LIBRARIES):
            found = _names_in(code, _is_library(module))
            for name in found.globals:
                if name in names or not hasattr(sys.modules["builtins"], name):
                    self.add_entry(names, name, name)
            wanted = {*found.attributes, *found.strings} - self.attributes
            if not _is_library(module):
                # Packages such as Transformers use the other names only on objects of their own.
                is_installed = "-packages" in code.co_filename
                used = found.globals | (found.attributes & _READS_ALL_ATTRIBUTES)
                self._globals |= used & {"getattr"} if is_installed else used
            if _READS_ENVIRONMENT & (found.globals | found.attributes):
                for name in filter(str.isidentifier, found.strings):
                    self._add_check(f"${name}", functools.partial(os.environ.get, name))
            if "getattr" in found.globals and not _is_library(module):
                self._prefixes += tuple(x for x in found.strings if len(x) > 2 and x.isidentifier())
                wanted.update(name for name in self._by_name if name.startswith(self._prefixes))
            self.attributes |= wanted
            self.strings |= found.strings
            for waiting, keys in ((self._by_name, wanted), (self._by_string, found.strings)):
                for key in keys:
                    for add in waiting.pop(key, ()):
                        add()
        self._drain()

    def advanced_iterator(self) -> str | None:
        """Names an iterator that the code may advance, which can be neither guarded nor undone."""
        return self._iterators[0] if self._iterators and "next" in self._globals else None

    def add_entry(self, namespace: Any, key: Any, label: str) -> None:
        if (id(namespace), key) not in self._guarded:
            self._guarded.add((id(namespace), key))
            value = self._note(self.guard.values.add_item(namespace, key), label)
            if isinstance(namespace, MutableMapping):
                self._undo.append(functools.partial(_restore_entry, namespace, key, value))

    def undo(self) -> None:
        """Ends the walk. It drops its callbacks, whose cycles would keep tensors alive."""
        while self._undo:
            self._undo.pop()()
        self._by_name.clear()
        self._by_string.clear()
        self._plain_attributes.clear()
        del self._on_object

    def _note(self, value: Any, label: str) -> Any:
        self.guard.labels.append(label)
        self._todo.append((value, label))
        return value

    def _drain(self) -> None:
        with _compat.without_dispatch_modes():
            while self._todo or self._add_computed_names():
                value, label = self._todo.pop()
                if type(value) is str:
                    self._texts.add(value)
                elif not issubclass(type(value), ATOMS) and id(value) not in self.seen:
                    self.seen[id(value)] = value
                    self._add_object(value, label)

    def _add_computed_names(self) -> bool:
        """Guards attributes that the code may read without naming. Returns whether any is new."""
        if "getattr" in self._globals:
            self.attributes |= self._texts
            while self._texts:
                for add in self._by_name.pop(self._texts.pop(), ()):
                    add()
        while self._plain_attributes and self._globals & _READS_ALL_ATTRIBUTES:
            self._plain_attributes.pop()()
        return bool(self._todo)

    def _add_object(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._add_tensor(value, label)
        elif kind is types.FunctionType:
            if value.__code__ in self._ran:
                self._add_closure(value)
            else:
                self._by_code[value.__code__].append(value)
        elif kind in {types.MethodType, types.BuiltinMethodType}:
            owner = value.__self__
            self._todo += [(owner, type(owner).__name__), (getattr(value, "__func__", None), label)]
        elif issubclass(kind, functools.partial):
            self._todo += [(each, label) for each in (value.func, value.args, value.keywords)]
        elif issubclass(kind, weakref.ref):
            self._todo.append((weakref.ref.__call__(value), label))
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError, AttributeError):
                self._todo.append((value.__repr__.__self__, label))
            return
        elif issubclass(kind, types.ModuleType):
            if not _is_library(str(vars(value).get("__name__"))):
                self._add_namespace(vars(value), label, is_closed=False)
            return
        elif issubclass(kind, type):
            for base in value.__mro__:
                if not _is_library(str(base.__module__)):
                    self._add_class(base, value)
            return
        else:
            self._add_content(value, label)
        with contextlib.suppress(AttributeError, TypeError):
            names = object.__getattribute__(value, "__dict__")
            if type(names) is dict and id(names) not in self.seen:
                is_closed = not issubclass(kind, Tensor | torch.optim.Optimizer)
                self._add_namespace(names, label, is_closed)
                self._plain_attributes += [
                    functools.partial(self.add_entry, names, name, f"{label}.{name}")
                    for name, each in names.items()
                    if issubclass(type(each), ATOMS)
                ]
        for base in kind.__mro__:
            for name, each in vars(base).items() if "__slots__" in vars(base) else ():
                if type(each) is types.MemberDescriptorType:
                    self._when_named(name, self.add_attribute, value, name, f"{label}.{name}")
        self._todo.append((kind, kind.__name__))
        if issubclass(kind, torch.optim.Optimizer):
            self._add_groups(value, label)
        elif issubclass(kind, getattr(torch.jit, "ScriptModule", ())):
            # Such a module keeps its attributes in C++.
            self.add_attribute(value, "training", f"{label}.training")
        self._on_object(value, label)

    def _add_class(self, base: type, value: type) -> None:
        if base is not value:
            self._todo.append((base, base.__name__))
            return
        for name in vars(base):
            self._when_named(name, self._add_class_entry, base, name)
        # Python calls such methods without naming them.
        self._todo += [(x, name) for name, x in vars(base).items() if type(x) is types.FunctionType]

    def _add_class_entry(self, kind: type, name: str) -> None:
        value = self._note(self.guard.values.add_item(vars(kind), name), f"{kind.__name__}.{name}")
        self._undo.append(functools.partial(_restore_class_entry, kind, name, value))

    def _add_tensor(self, tensor: Tensor, label: str) -> None:
        if _memory.unsupported_reason(tensor):
            return
        self.guard.tensors.add([tensor])
        self.guard.tensor_labels.append(label)
        if torch.is_grad_enabled() or tensor.requires_grad:
            hooks = (_compat.GRADIENT_HOOKS, _compat.ACCUMULATION_HOOKS)
            is_trained = tensor.requires_grad and torch.is_grad_enabled()
            for name in ("requires_grad", *(hooks if is_trained else ())):
                self.add_attribute(tensor, name, f"{label}.{name}")
        self._undo.append(functools.partial(_restore_data, tensor, tensor.data))

    def _add_content(self, value: Any, label: str) -> None:
        kind, values = type(value), self.guard.values
        if issubclass(kind, dict | list | collections.deque):
            is_mapping = issubclass(kind, dict)
            self._note(values.add_length(value), f"the length of {label}")
            items = dict(dict.items(value)) if is_mapping else dict(enumerate(value))
            # A module's own tables are left out of a name.
            prefix, _, last = label.rpartition(".")
            is_table = is_mapping and last in _compat.MODULE_TABLES
            for key in items:
                shown = key if isinstance(key, str | int) else ...
                name = f"{prefix}.{key}" if is_table else f"{label}[{shown!r}]"
                self._note(values.add_item(value, key), name)
            self._texts.update(key for key in items if type(key) is str)
            self._undo.append(functools.partial(_restore_items, value, items))
        elif issubclass(kind, tuple | frozenset):
            self._todo += [(each, f"{label}[{index}]") for index, each in enumerate(value)]
        elif issubclass(kind, set):
            members = set(value)
            self.guard.checks.append((label, lambda: value == members))
            self._undo.append(lambda: value == members or (value.clear(), value.update(members)))
        elif kind is np.ndarray:
            kept = value.copy()
            self.guard.checks.append((label, lambda: value.tobytes() == kept.tobytes()))
            self._undo.append(functools.partial(_restore_array, value, kept))
        elif issubclass(kind, _BUFFERS):
            self._add_check(label, functools.partial(bytes, value))
        elif issubclass(kind, threading.local):
            self._add_check(label, lambda: set(vars(value)))
            for name in list(vars(value)):
                self._when_named(name, self.add_attribute, value, name, f"{label}.{name}")
        elif kind is contextvars.ContextVar:
            held = value.get(_ABSENT)
            self.guard.checks.append((label, lambda: value.get(_ABSENT) is held))
            self._todo.append((held, label))
        elif hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
            self._iterators.append(label)

    def _add_check(self, label: str, read: Callable[[], object]) -> None:
        """Guards a value that is compared by its content, and that a trial does not restore."""
        first = read()
        self.guard.checks.append((label, lambda: read() == first))

    def _add_groups(self, optimizer: Any, label: str) -> None:
        """Guards only the options that the code names, since each call runs the step itself."""
        for index, group in enumerate(vars(optimizer).get("param_groups", ())):
            self.seen[id(group)] = group
            for key in group:
                name = f"{label}.param_groups[{index}][{key!r}]"
                add = functools.partial(self.add_entry, group, key, name)
                if key == "params" or key in self.strings:
                    add()
                else:
                    self._by_string[key].append(add)

    def _add_closure(self, function: types.FunctionType) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self.add_attribute(cell, "cell_contents", name)
        self._todo += [(function.__defaults__, "a default"), (function.__kwdefaults__, "a default")]

    def add_attribute(self, owner: Any, name: str, label: str) -> None:
        value = self._note(self.guard.values.add_attribute(owner, name), label)
        self._undo.append(functools.partial(_restore_attribute, owner, name, value))

    def _add_namespace(self, names: dict[str, Any], label: str, is_closed: bool) -> None:
        """If it is closed, a new name counts as a change, since it may hide one of the class."""
        if is_closed:
            self._note(self.guard.values.add_length(names), f"the attributes of {label}")
            self._undo.append(functools.partial(_drop_new_names, names, set(names)))
        for name in list(names):
            if type(name) is str:
                self._when_named(name, self.add_entry, names, name, f"{label}.{name}")

    def _when_named(self, name: str, add: Callable[..., None], *args: Any) -> None:
        if name in self.attributes or name.startswith(self._prefixes):
            add(*args)
        else:
            self._by_name[name].append(functools.partial(add, *args))


def _restore_entry(namespace: Any, key: Any, value: Any) -> None:
    if value is _ABSENT:
        namespace.pop(key, None)
    elif namespace.get(key, _ABSENT) is not value:
        namespace[key] = value


def _restore_class_entry(kind: type, name: str, value: Any) -> None:
    if vars(kind).get(name) is not value:
        setattr(kind, name, value)


def _restore_array(array: Any, kept: Any) -> None:
    if array.tobytes() != kept.tobytes():
        np.copyto(array, kept)


def _restore_attribute(owner: Any, name: str, value: Any) -> None:
    try:
        now = getattr(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises the latter.
        now = _ABSENT
    if now is not value:
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    if _memory.extent(tensor) != _memory.extent(data):
        tensor.data = data


def _restore_items(container: Any, items: dict[Any, Any]) -> None:
    is_mapping = isinstance(container, dict)
    now = dict(dict.items(container)) if is_mapping else dict(enumerate(container))
    if len(now) != len(items) or any(now.get(key, _ABSENT) is not x for key, x in items.items()):
        container.clear()
        container.update(items) if is_mapping else container.extend(items.values())


def _drop_new_names(names: dict[str, Any], earlier: set[str]) -> None:
    for name in names.keys() - earlier:
        del names[name]


@contextlib.contextmanager
def host_draws_undone(generators: list[Any]) -> Iterator[Callable[[], bool]]:
    """Restores generators of Python and NumPy, also ones that the block adds to the list.

    The list holds what `host_generator_state` gives. This yields a test of whether any has drawn.
    """
    generators += map(host_generator_state, (random.random.__self__, np.random.rand.__self__))  # type: ignore[attr-defined]
    try:
        yield lambda: any(repr(host_generator_state(g)[1]) != repr(then) for g, then in generators)
    finally:
        for generator, state in generators:
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state


def host_generator_state(value: Any) -> Any:
    """Returns a generator of Python or NumPy with its state, or None for any other value."""
    kind = type(value)
    if issubclass(kind, random.Random) and kind is not random.SystemRandom:
        return value, value.getstate()
    if issubclass(kind, np.random.RandomState):
        return value, value.get_state(legacy=False)
    return (value, value.bit_generator.state) if issubclass(kind, np.random.Generator) else None
