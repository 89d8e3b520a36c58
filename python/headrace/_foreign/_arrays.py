"""Builds NumPy's values from the stand-ins for the calls that would unpickle them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace._foreign._files import DTYPES, shape_of
from headrace._foreign._pickles import StandIn, bytes_of, name_of


def _dtype_of(value: Any) -> np.dtype[Any] | None:
    """Returns a dtype of numbers or text. One that has objects, fields or units gives None."""
    code = value.arguments[0] if name_of(value) == "numpy.dtype" else "O"
    is_plain = code[:1] in "biufcSU" and code[1:].isdecimal()
    return np.dtype(value.state[1] + code) if is_plain else None


def plain_value_of(value: StandIn) -> Any:
    """Returns a scalar or a dtype, or else None."""
    if value.name != "numpy._core.multiarray.scalar":
        return _dtype_of(value)
    dtype = _dtype_of(value.arguments[0])
    return None if dtype is None else np.frombuffer(bytes_of(value.arguments[1]), dtype)[0]


def array_of(value: StandIn) -> NDArray[Any] | None:
    if value.name == "numpy._core.multiarray._reconstruct":
        if name_of(value.arguments[0]) != "numpy.ndarray":
            return None
        _, shape, described, is_fortran, data = value.state
    elif value.name == "numpy._core.numeric._frombuffer" and len(value.arguments) == 4:
        data, described, shape, order = value.arguments
        is_fortran = order == "F"
    else:
        return None
    if (dtype := _dtype_of(described)) is None:
        return None
    elements = np.frombuffer(bytes_of(data), dtype)
    return elements.reshape(shape_of(shape), order="F" if is_fortran else "C")


def as_stored(array: NDArray[Any]) -> tuple[NDArray[Any], dict[str, Any]]:
    """Returns a row-major array of a dtype that a manifest has, and the members for its node."""
    members: dict[str, Any] = {"order": "F"} if array.flags.fnc else {}
    dense = np.array(array, order="C")
    if array.dtype.name in DTYPES and array.dtype.isnative:
        return dense, members
    return dense[..., np.newaxis].view(np.uint8), members | {"dtype": array.dtype.str}
