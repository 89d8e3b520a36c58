"""The NumPy adapter, and the type handlers for NumPy's values. Importing this registers them."""

import base64
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from headrace import _native
from headrace._base._errors import UsageError
from headrace._framework._frameworks import Description, Framework, register
from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import Node, TypeHandler, kind_of, register_type, subclass_of
from headrace._state._unflatten import restore_generator
from headrace._state._user_types._named_values import CLASS_TESTS
from headrace._state._values import to_base64

Array = NDArray[Any]

_HOST = _native.Device("cpu")
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"{c.upper()}{8 * n}": np.dtype(f"{c}{n}") for c in "ui" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    **{f"C{8 * n}": np.dtype(f"c{n}") for n in (8, 16)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


class _BFloat16Bits(np.ndarray[Any, np.dtype[np.uint16]]):
    """An array whose elements are described to C++ as bfloat16, which NumPy lacks."""


def _describe(array: Array, writable: bool) -> Description:
    if array.dtype not in _NAMES or isinstance(array, np.ma.MaskedArray):
        raise UsageError(f"cannot copy a {type(array).__name__} of {array.dtype}")
    if writable and not array.flags.writeable:
        raise UsageError("a destination array is read-only")
    dtype = "BF16" if type(array) is _BFloat16Bits else _NAMES[array.dtype]
    return array, (array.ctypes.data, dtype, array.shape, array.strides, _HOST), False


def _empty(like: Array, shape: Sequence[int]) -> Array:
    return np.empty(shape, like.dtype)


def _empty_like(arrays: list[Array], _size: int, device: str) -> list[Array]:
    if device != "cpu":
        raise UsageError(f"NumPy has no arrays on {device}; pass a tensor there as out")
    # The last argument is `subok`. A loop, or a keyword, would cost more than a small copy.
    make: Callable[..., Array] = np.empty_like
    return list(map(make, arrays, repeat(None), repeat("K"), repeat(False)))


class _Arrays:
    """Implements `Tensors`."""

    def reader(self, _kind: type[Array]) -> _native.TensorReader:
        hooks = _native.TensorHooks(_describe, None, None, _empty, _empty_like)
        return _native.ArrayReader(hooks, np.ndarray)

    def aliases(self, _arrays: Sequence[Any]) -> list[Any]:
        return []

    def note_write(self, _tensors: Sequence[Array]) -> None:
        pass


class NumpyFramework(Framework):
    tensor_type = np.ndarray
    tensors = _Arrays()


register("numpy", NumpyFramework())


# Saving


def _as_bytes(array: Array) -> Array:
    """Returns a view of the bytes, with one more axis, for a dtype that safetensors lacks."""
    return array[..., np.newaxis].view(np.uint8)


def _flatten_dtype(entry: FlatEntry, dtype: np.dtype[Any], path: str) -> Node:
    # A dtype from another package describes itself as plain bytes, and would come back as those.
    if dtype.hasobject or descr_to_dtype(description := dtype_to_descr(dtype)) != dtype:
        raise entry.refusal(path, f"the dtype {dtype} cannot be stored without pickle")
    return entry.flatten(description, path)


def _flatten_array(entry: FlatEntry, array: Array, path: str) -> Node:
    if array.dtype in _NAMES:
        node: Node = {"array": entry.add(array, path)}
    else:
        dtype = _flatten_dtype(entry, array.dtype, path)
        node = {"array": entry.add(_as_bytes(array), path), "dtype": dtype}
    return node | {"order": "F"} if array.flags.fnc else node


def _flatten_scalar(entry: FlatEntry, scalar: np.generic, path: str) -> Node:
    dtype = _flatten_dtype(entry, scalar.dtype, path)
    return {"scalar": to_base64(scalar.tobytes()), "dtype": dtype}


def _parts_of(generator: Any) -> tuple[str, dict[str, Any], Callable[[Any], None]]:
    """Returns a generator's stored type name, its state, and a function that sets the state."""
    if isinstance(generator, np.random.RandomState):
        return "numpy_legacy", dict(generator.get_state(legacy=False)), generator.set_state
    bits = getattr(generator, "bit_generator", generator)
    name = "numpy_bits" if bits is generator else "numpy"
    return name, bits.state, lambda state: setattr(bits, "state", state)


def _flatten_generator(entry: FlatEntry, generator: Any, path: str) -> Node:
    name, state, _ = _parts_of(generator)
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise entry.refusal(path, f"{state['bit_generator']} is not one of NumPy's own generators")
    return {"generator": entry.flatten(state, path), "type": name}


# Restoring


def _unflatten_dtype(entry: SavedEntry, node: Node) -> np.dtype[Any]:
    dtype: np.dtype[Any] = descr_to_dtype(entry.unflatten(node, ABSENT, ""))
    if dtype.hasobject:
        raise ValueError("a dtype with objects would read stored bytes as pointers")
    return dtype


def _fill_array(entry: SavedEntry, node: Node, array: Array, path: str) -> Array:
    if (stored := entry.stored(node)) is None:
        entry.plan.mismatch(path, f"is an array, but was saved as a {kind_of(node)}")
        return array
    saved = _unflatten_dtype(entry, node["dtype"]) if "dtype" in node else None
    if not array.flags.writeable:
        entry.plan.mismatch(path, "is read-only")
    elif saved is None and array.dtype in _NAMES:
        entry.fill(array, stored, path)
    elif saved is not None and saved == array.dtype:
        entry.fill(_as_bytes(array), stored, path)
    else:
        entry.plan.mismatch(path, f"is {array.dtype}, but was saved as {saved or stored.dtype}")
    return array


def _new_array(entry: SavedEntry, node: Node, _target: Any, path: str) -> Any:
    stored = entry.stored(node)
    assert stored is not None
    raw = "dtype" in node
    dtype = _unflatten_dtype(entry, node["dtype"]) if raw else _DTYPES[stored.dtype]
    if raw and dtype.itemsize != stored.shape[-1]:
        raise ValueError(f"{dtype} is not the size of the stored elements")
    key = (stored.id, dtype)
    if key not in entry.plan.made and "view" in node:
        base = _new_array(entry, {"array": node[kind_of(node)]}, ABSENT, path)
        offset, shape, strides = node["view"]
        in_bytes = [stride * dtype.itemsize for stride in strides]
        entry.plan.made[key] = np.ndarray(shape, dtype, base, offset * dtype.itemsize, in_bytes)
    elif key not in entry.plan.made:
        shape = stored.shape[:-1] if raw else stored.shape
        array = np.empty(shape, dtype, "F" if node.get("order") == "F" else "C")
        entry.plan.made[key] = _fill_array(entry, node, array, path)
    return entry.plan.made[key]


def _in_place_of_tensor(entry: SavedEntry, node: Node, _target: Any, path: str) -> Any:
    """Builds an array from the node of a tensor whose framework is not installed."""
    stored = entry.stored(node)
    assert stored is not None
    if stored.dtype in _DTYPES:
        return _new_array(entry, node, ABSENT, path)
    if stored.dtype != "BF16":
        raise UsageError(
            f"{path} is {stored.dtype}, which NumPy lacks; this needs PyTorch or Paddle"
        )
    key = (stored.id, stored.dtype)
    if key not in entry.plan.made:
        # A bfloat16 is the upper half of the float32 that has the same value.
        array = entry.plan.made[key] = np.zeros(stored.shape, np.float32)
        halves = array[..., np.newaxis].view(np.uint16)
        entry.fill(halves[..., int(np.little_endian)].view(_BFloat16Bits), stored, path)
    return entry.plan.made[key]


def _new_scalar(entry: SavedEntry, node: Node, _target: Any, _path: str) -> Any:
    data = bytearray(base64.b64decode(node["scalar"]))
    return np.ndarray((), _unflatten_dtype(entry, node["dtype"]), data)[()]


def _saved_algorithm(entry: SavedEntry, node: Node) -> Any:
    state = entry.items(node["generator"]) if kind_of(node) == "generator" else None
    return (state or {}).get("bit_generator")


def _fill_generator(entry: SavedEntry, node: Node, generator: Any, path: str) -> Any:
    name, state, put = _parts_of(generator)
    if (saved := _saved_algorithm(entry, node)) not in {None, state["bit_generator"]}:
        entry.plan.mismatch(path, f"uses {state['bit_generator']}, but was saved with {saved}")
        return generator
    return restore_generator(entry, node, path, name, generator, put)


def _new_generator(entry: SavedEntry, node: Node, _target: Any, path: str) -> Any:
    bits = _BIT_GENERATORS[_saved_algorithm(entry, node)]()
    wrapper = {"numpy": np.random.Generator, "numpy_legacy": np.random.RandomState}.get(
        node["type"]
    )
    return _fill_generator(entry, node, wrapper(bits) if wrapper else bits, path)


_ARRAYS = TypeHandler(
    _flatten_array, _fill_array, {"array": _new_array, "tensor:numpy": _in_place_of_tensor}
)
_GENERATORS = TypeHandler(_flatten_generator, _fill_generator, {"generator:numpy": _new_generator})
register_type(np.ndarray, _ARRAYS)
register_type(np.memmap, _ARRAYS)
CLASS_TESTS.append(subclass_of(np.generic))
for _kind in (np.random.Generator, np.random.RandomState, *_BIT_GENERATORS.values()):
    register_type(_kind, _GENERATORS)
register_type(
    subclass_of(np.generic), TypeHandler(_flatten_scalar, builders={"scalar": _new_scalar})
)
register_type(
    subclass_of(np.dtype),
    TypeHandler(
        lambda entry, dtype, path: {"numpy_dtype": _flatten_dtype(entry, dtype, path)},
        builders={
            "numpy_dtype": lambda entry, node, *_: _unflatten_dtype(entry, node["numpy_dtype"])
        },
    ),
)
