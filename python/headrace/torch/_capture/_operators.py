"""What recording needs to know of each ATen operator, from its schema and tags."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor

from headrace.torch import _compat as _shared
from headrace.torch._capture import _compat
from headrace.torch._capture._tape import flattened

_ALLOCATE = {"empty", "empty_like", "empty_permuted", "empty_strided"}
_ALLOCATE |= {"new_empty", "new_empty_strided"}
_TAKE_ONLY_A_SHAPE = {"full_like", "ones_like", "zeros_like", "new_full", "new_ones", "new_zeros"}
_TAKE_ONLY_A_SHAPE |= {"rand_like", "randint_like", "randn_like"}
_CHANGE_LAYOUT = {"record_stream", "resize_as_", "set_", "shallow_copy_data_"}
# These operators write arguments of these names, though their schemas do not say so.
_STATISTICS = {"running_mean", "running_var"}
_RNN_STATE = {"dropout_state", "reserve", "workspace"}
# Attention passes these from forward to backward, and keeps them on the host outside a graph.
SEEDS = {"philox_seed", "philox_offset"}


class Operator(NamedTuple):
    name: str
    names: tuple[str, ...]  # Those of its arguments.
    written: frozenset[str]
    is_own: bool  # It is PyTorch's, and not an extension's.
    allocates: bool
    takes_only_a_shape: bool
    changes_layout: bool
    is_collective: bool

    def undeclared_writes(self, named: dict[str, Any]) -> set[str]:
        if "rnn" in self.name:
            return _RNN_STATE
        is_training = named.get("training", named.get("use_input_stats", True))
        return _STATISTICS if is_training and "backward" not in self.name else set()


@functools.cache
def describe(func: Any) -> Operator:
    schema = getattr(func, _shared.SCHEMA)
    namespace, _, name = schema.name.partition("::")
    is_own = namespace == "aten"
    return Operator(
        str(func),
        tuple(each.name for each in schema.arguments),
        frozenset(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        is_own,
        is_own and name in _ALLOCATE,
        is_own and name in _TAKE_ONLY_A_SHAPE,
        Tag.inplace_view in func.tags or name in _CHANGE_LAYOUT,
        "c10d" in namespace or namespace in {"fsdp", "symm_mem"},
    )


def draws(func: Any, named: dict[str, Any]) -> bool:
    if "dropout_p" in describe(func).names:
        return bool(named.get("dropout_p"))
    return Tag.nondeterministic_seeded in func.tags and named.get("dropout") != 0


def gives_data_to_python(func: Any) -> bool:
    return Tag.data_dependent_output in func.tags


def has_shape_from_data(func: Any, named: dict[str, Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        indices = [each for each in named["indices"] if each is not None]
        return any(each.dtype in {torch.bool, torch.uint8} for each in indices)
    return Tag.dynamic_output_shape in func.tags and named.get("output_size") is None


def replayer(func: Any, result: Any) -> Callable[..., Any]:
    """Returns the function that a replay calls for the operator, with gradients off."""
    operator = describe(func)
    call: Callable[..., Any] = _compat.unwrapped_operator(func)
    if not operator.is_own:
        return functools.partial(_call_checked, call, _shapes(result))
    if "mkldnn_rnn" in operator.name and torch.is_grad_enabled():
        return functools.partial(_call_with_gradients, call)
    return call


def _shapes(result: Any) -> list[Any]:
    return [each.shape for each in flattened(result) if isinstance(each, Tensor)]


def _call_checked(call: Callable[..., Any], shapes: list[Any], *args: Any, **kwargs: Any) -> Any:
    """An extension's operator need not declare that the shape of its result depends on data."""
    result = call(*args, **kwargs)
    if _shapes(result) != shapes:
        raise ValueError(
            f"its result has the shapes {_shapes(result)}, but had {shapes} when it was captured; "
            "call it outside the captured function"
        )
    return result


def _call_with_gradients(call: Callable[..., Any], *args: Any) -> Any:
    """oneDNN's RNN keeps what its backward pass needs only while gradients are on."""
    detached = [each.detach() if isinstance(each, Tensor) else each for each in args]
    with torch.enable_grad():
        return call(*detached)
