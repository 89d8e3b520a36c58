"""The data-parallel wrapper for Paddle. Pickles record this module's path, so it must not move."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.nn import Layer

from headrace._base._checks import whole_number
from headrace._base._errors import UsageError
from headrace._distributed._averaging import (
    DataParallelBase,
    exclusive_group,
    replicate,
    unclaimed,
)
from headrace._distributed._group import Group
from headrace.paddle import _backward, _compat, _memory
from headrace.paddle._averaging import GradientReducer, reducer_of

_DEEPEST_OUTPUT = 8


class DataParallel(DataParallelBase, Layer):
    """Averages a model's gradients over the ranks, during the backward pass.

    Every rank wraps its own copy of the model, which receives rank 0's parameters and buffers. All
    ranks must run the same number of backward passes, but may use different parameters in each.
    Parameters with a true `no_sync` attribute are neither broadcast nor averaged.

    Args:
        layers: The model, available as `._layers`, as in `paddle.DataParallel`.
        group: A `Group`. The default is all ranks.
        bucket_bytes: The size of the buckets in which gradients are averaged.
    """

    def __init__(
        self, layers: Layer, group: Group | None = None, bucket_bytes: int = 25 << 20
    ) -> None:
        super().__init__()
        if not isinstance(layers, Layer):
            raise UsageError(f"expected a paddle.nn.Layer, not {type(layers).__qualname__}")
        if not (group is None or isinstance(group, Group)):
            raise UsageError(f"group must be a headrace.Group, not {group!r}")
        self._layers = layers
        self._bucket_bytes = whole_number("bucket_bytes", bucket_bytes, least=1)
        replicas = _replicable(layers)
        self.group = exclusive_group(Group() if group is None else group)
        replicate(self.group, replicas)
        self._start_averaging()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():
            raise UsageError("a DataParallel cannot be converted by to_static, but its layers can")
        self._reducer.drop_broken_step()
        trains = (
            paddle.is_grad_enabled() and not _backward.is_running() and self._prepare_training()
        )
        outputs = self._layers(*args, **kwargs)
        if trains:
            tensors = _tensors_in(outputs, _DEEPEST_OUTPUT)
            adders = (t.register_hook for t in tensors if not t.stop_gradient and not t.is_leaf)
            self._watch_outputs(adders, _backward.is_running)
        return outputs

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._layers.state_dict(*args, **kwargs)

    def set_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._layers.set_state_dict(*args, **kwargs)

    set_dict = load_dict = set_state_dict

    def __getstate__(self) -> NoReturn:
        raise UsageError("a DataParallel cannot be copied or pickled, but its ._layers can")

    def _shared_parameters(self) -> list[tuple[str, Tensor]]:
        return _shared(self._layers.named_parameters())

    def _is_trained(self, parameter: Tensor) -> bool:
        return not parameter.stop_gradient

    def _form_of(self, parameter: Tensor) -> object:
        return parameter.dtype, parameter.place, tuple(parameter.shape)

    def _new_reducer(self, parameters: dict[str, Any]) -> GradientReducer:
        if strided := [name for name, each in parameters.items() if not each.is_contiguous()]:
            raise UsageError(
                f"cannot average {strided[0]!r}, which is not contiguous; "
                "replace the parameter with a contiguous copy"
            )
        reducer = GradientReducer(self.group, unclaimed(parameters, reducer_of), self._bucket_bytes)
        # The averaging goes on for as long as the model does, even if this wrapper is dropped.
        vars(self._layers)["_headrace_reducer"] = reducer
        return reducer

    def _prepare_training(self) -> bool:
        """Follows changes to the parameters, and returns whether any of them is trained."""
        trained = [each for _, each in self._shared_parameters() if not each.stop_gradient]
        if _compat.amp_state().use_master_grad or any(hasattr(p, "main_grad") for p in trained):
            raise UsageError(
                "DataParallel does not support master_grad, nor a main_grad; "
                "turn that off, or use paddle.DataParallel"
            )
        self._follow_the_model(trained)
        return bool(trained)


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, Layer | type):
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for each in value if isinstance(value, list | tuple) else members.values():
            yield from _tensors_in(each, depth - 1)


def _shared(named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Leaves out the tensors that are marked as each rank's own, as `paddle.DataParallel` does."""
    return [(name, each) for name, each in named if not getattr(each, "no_sync", False)]


def _replicable(layers: Layer) -> list[tuple[str, Tensor]]:
    parameters, buffers = _shared(layers.named_parameters()), _shared(layers.named_buffers())
    for name, parameter in parameters:
        if reason := _memory.unsupported_reason(parameter):
            raise UsageError(
                f"cannot replicate {name!r}, which is {reason}; "
                "DataParallel needs dense, initialized parameters"
            )
    return parameters + [
        (name, each) for name, each in buffers if not _memory.unsupported_reason(each)
    ]
