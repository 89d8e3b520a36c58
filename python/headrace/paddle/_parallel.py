import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.amp.auto_cast import amp_global_state
from paddle.nn import Layer

from headrace._averaging import disabled, free_of_wrappers, replicate, unclaimed
from headrace._checks import whole_number
from headrace._errors import UsageError
from headrace._group import Group
from headrace.paddle import _backward, _memory
from headrace.paddle._averaging import Averager, averager_of

_DEEPEST_OUTPUT = 8


class DataParallel(Layer):
    """Averages a model's gradients over the ranks, while backward goes on.

    Every rank wraps its copy, which takes rank 0's parameters and buffers, and runs the same number
    of backward passes. Which parameters a pass uses is free to vary by rank and by step.
    Parameters with a true `no_sync` attribute stay each rank's own.

    Args:
        layers: Stays at hand as `._layers`, as in `paddle.DataParallel`.
        group: A `Group`. By default, the whole job.
        bucket_bytes: How much is averaged at a time.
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
        self.group = free_of_wrappers(Group() if group is None else group)
        replicate(self.group, replicas)
        self._averager = self._new_averager(known=set())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():
            raise UsageError("a DataParallel cannot be converted by to_static, but its layers can")
        self._averager.drop_broken_step()
        trains = (
            paddle.is_grad_enabled() and not _backward.is_running() and self._follow_the_model()
        )
        outputs = self._layers(*args, **kwargs)
        if trains:
            self._watch_outputs(outputs)
        return outputs

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only accumulate. The next one outside averages all of it."""
        with disabled(lambda: self._averager):
            yield

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._layers.state_dict(*args, **kwargs)

    def set_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._layers.set_state_dict(*args, **kwargs)

    set_dict = load_dict = set_state_dict

    def __getstate__(self) -> NoReturn:
        raise UsageError("a DataParallel cannot be copied or pickled, but its ._layers can")

    def _new_averager(self, known: set[int]) -> Averager:
        named = _shared(self._layers.named_parameters())
        chosen = {name: each for name, each in named if not each.stop_gradient or id(each) in known}
        if strided := [name for name, each in chosen.items() if not each.is_contiguous()]:
            raise UsageError(f"cannot average {strided[0]!r}, which is not contiguous")
        self._forms = {id(each): _form(each) for each in chosen.values()}
        averager = Averager(self.group, unclaimed(chosen, averager_of), self._bucket_bytes)
        # The averaging goes on for as long as the model does, even if this wrapper is dropped.
        vars(self._layers)["_headrace_averager"] = averager
        return averager

    def _follow_the_model(self) -> bool:
        """Parameters may be unfrozen, added, cast or moved. Gives whether any are trained."""
        shared = _shared(self._layers.named_parameters())
        trainable = [each for _, each in shared if not each.stop_gradient]
        if amp_global_state().use_master_grad or any(hasattr(p, "main_grad") for p in trainable):
            raise UsageError("DataParallel does not support master_grad, nor a main_grad")
        if any(self._forms.get(id(each)) != _form(each) for each in trainable):
            enabled = self._averager.enabled
            self._averager.retire()
            self._averager = self._new_averager(known=set(self._forms))
            self._averager.enabled = enabled
        return bool(trainable)

    def _watch_outputs(self, outputs: Any) -> None:
        """So that a rank takes part even in a step in which it uses no parameter at all."""
        averager = self._averager

        def reached(_: Tensor) -> None:
            if _backward.is_running():
                averager.begin_step()

        for output in _tensors_in(outputs, _DEEPEST_OUTPUT):
            if not output.stop_gradient and not output.is_leaf:
                output.register_hook(reached)


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, Layer | type):
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for each in value if isinstance(value, list | tuple) else members.values():
            yield from _tensors_in(each, depth - 1)


def _form(parameter: Tensor) -> tuple[Any, ...]:
    return parameter.dtype, parameter.place, tuple(parameter.shape)


def _shared(named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Leaves out the tensors that are marked as each rank's own, as `paddle.DataParallel` does."""
    return [(name, each) for name, each in named if not getattr(each, "no_sync", False)]


def _replicable(layers: Layer) -> list[tuple[str, Tensor]]:
    parameters, buffers = _shared(layers.named_parameters()), _shared(layers.named_buffers())
    for name, parameter in parameters:
        if reason := _memory.obstacle(parameter):
            raise UsageError(f"cannot replicate {name!r}, which is {reason}")
    return parameters + [(name, each) for name, each in buffers if not _memory.obstacle(each)]
