"""Runs a program before its graph is captured, so that libraries initialize, and undoes its writes.

The warm-up also learns which tensors the program uses, declared or not, since the graph will point
to them.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from headrace._base._errors import UsageError
from headrace.torch import _compat, _memory, _steps

# For these optimizers, a state of zeros gives the same next step as no state.
_START_FROM_ZERO = (
    *(optim.Adadelta, optim.Adam, optim.Adamax, optim.AdamW),
    *(optim.RAdam, optim.RMSprop, optim.SGD),
)


class WarmupMode(_compat.TorchDispatchMode):
    """A dispatch mode that records the tensors in use, and backs up each before it is written."""

    supports_higher_order_operators = True

    def __init__(self, declared: Iterable[Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # These are the tensors that existed before the warm-up, by storage id.
        self.used: dict[int, Tensor] = {}
        # This holds the original gradient of each leaf that requires one.
        self.gradients: dict[Tensor, Tensor | None] = {
            each: each.grad for each in declared if each.requires_grad and each.is_leaf
        }
        # The program adds to these parameters' gradients, and leaves them in place.
        self.accumulating: list[Tensor] = []
        # This maps each optimizer that stepped to the parameters that already had state.
        self.optimizers: dict[Optimizer, set[Tensor]] = {}
        self.streams: set[int] = set()  # The operators ran on the streams with these handles.
        # The program made these storages. The weak references keep their ids from being reused.
        self._made: dict[int, StorageWeakRef] = {}
        # A storage is carried if the first run made it and the second uses it. Its entry says
        # whether the second run updates it from its old values.
        self._made_earlier: set[int] = set()
        self._carried: dict[int, tuple[torch.Size, bool]] = {}
        self._backups: dict[int, tuple[Tensor, Tensor]] = {}

    def perform(self, run: Callable[[], None]) -> None:
        """Calls the blocking function `run` three times, and then undoes its writes.

        The last call runs outside this mode, since a dispatch mode can change the choice of
        kernels.
        """
        hook = register_optimizer_step_pre_hook(self._note_step)
        try:
            with self:
                run()
            after_one = {leaf: leaf.grad for leaf in self.gradients}
            self._made_earlier = set(self._made)
            with self:
                run()
            self._refuse_carried_state(after_one.values())
            run()
            self.accumulating = [
                leaf
                for leaf, gradient in after_one.items()
                if gradient is not None
                and leaf.grad is gradient
                and self._is_used_by_program(leaf, gradient)
            ]
            self._zero_new_state()
        except BaseException:
            self.forget_new_state()
            raise
        finally:
            hook.remove()
            self._restore_backups()

    def uses(self, tensor: Tensor) -> bool:
        return not _memory.unsupported_reason(tensor) and _key(tensor) in self.used

    def restore_gradients(self) -> None:
        for leaf, gradient in self.gradients.items():
            leaf.grad = gradient

    def forget_new_state(self) -> None:
        for optimizer, parameter in list(self._new_state()):
            del optimizer.state[parameter]
        _steps.forget_unfinished(self.used.values())

    def __torch_dispatch__(
        self, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, Tensor) and _memory.is_wrapper(kind) for kind in types):
            # PyTorch calls this again with the tensors that the wrappers hold.
            return NotImplemented
        kwargs = kwargs or {}
        for tensor in _tensors((args, kwargs)):
            self._note_use(tensor)
        for tensor in _tensors(list(_written(func, args, kwargs))):
            self._back_up(tensor)
        if args and (target := next(_tensors(args[0]), None)) is not None and _updates(func):
            self._note_carried(target, is_updated=True)
        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            if (key := _key(tensor)) not in self.used and key not in self._made:
                self._made[key] = StorageWeakRef(tensor.untyped_storage())
        return result

    def _note_use(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            self.streams.add(_compat.current_stream_handle(tensor.device.index))
        if _key(tensor) in self._made:
            self._note_carried(tensor, is_updated=False)
            return
        self.used.setdefault(_key(tensor), tensor)
        if tensor.requires_grad and tensor.is_leaf:
            self.gradients.setdefault(tensor, tensor.grad)

    def _note_carried(self, tensor: Tensor, is_updated: bool) -> None:
        if (key := _key(tensor)) in self._made_earlier and (is_updated or key not in self._carried):
            self._carried[key] = tensor.shape, is_updated

    def _refuse_carried_state(self, gradients: Iterable[Tensor | None]) -> None:
        """Raises if one run makes a tensor for the next, other than gradients and optimizer state.

        A graph would go on reading the memory that such a tensor had at the capture.
        """
        states = [list(optimizer.state.values()) for optimizer in self.optimizers]
        managed = set(map(_key, _tensors([states, list(gradients)])))
        for key, (shape, is_updated) in self._carried.items():
            if key not in managed and (is_updated or self._made[key].expired()):
                raise UsageError(
                    f"a tensor of shape {list(shape)} is made in one run and carried into the "
                    "next, which a graph cannot do; make it before the capture, and update it in "
                    "place"
                )

    def _back_up(self, tensor: Tensor) -> None:
        key = _key(tensor)
        if key in self.used and key not in self._backups:
            with torch.inference_mode(False):
                whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
                whole.set_(tensor.untyped_storage())
                self._backups[key] = whole, whole.to("cpu", copy=True)

    def _note_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if optimizer not in self.optimizers:
            self.optimizers[optimizer] = {each for each, state in optimizer.state.items() if state}

    def _is_used_by_program(self, leaf: Tensor, gradient: Tensor) -> bool:
        return gradient is not self.gradients[leaf] or self.uses(gradient)

    def _new_state(self) -> Iterator[tuple[Optimizer, Tensor]]:
        for optimizer, had_state in self.optimizers.items():
            yield from ((optimizer, each) for each in optimizer.state if each not in had_state)

    def _zero_new_state(self) -> None:
        """Zeroes new optimizer state, which must stay, or each replay would create it again."""
        for optimizer, parameter in self._new_state():
            damps = any(group.get("dampening") for group in optimizer.param_groups)
            if optimizer.state[parameter] and (type(optimizer) not in _START_FROM_ZERO or damps):
                raise UsageError(
                    f"{type(optimizer).__name__} makes its state in its first step, which cannot "
                    "be captured; run the program once before the capture"
                )
            for tensor in _tensors(optimizer.state[parameter]):
                tensor.detach().zero_()

    def _restore_backups(self) -> None:
        for whole, kept in self._backups.values():
            whole.copy_(kept)
        self._backups.clear()
        self.restore_gradients()


def _key(tensor: Tensor) -> int:
    return int(_compat.storage_id(tensor.untyped_storage()))


def _tensors(tree: Any) -> Iterator[Tensor]:
    leaves = _compat.tree_leaves(tree)
    return (
        each for each in leaves if isinstance(each, Tensor) and not _memory.unsupported_reason(each)
    )


def _updates(func: Any) -> bool:
    """Whether the operator changes its first argument in place, based on its old values."""
    name = getattr(getattr(func, _compat.SCHEMA, None), "name", "").removeprefix("aten::")
    overwrites = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"}
    return name.endswith("_") and name not in overwrites


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yields the arguments that the operator writes to."""
    arguments = getattr(getattr(func, _compat.SCHEMA, None), "arguments", ())
    for position, argument in enumerate(arguments):
        # Batch norm's schemas do not say that they update its statistics.
        alias = argument.alias_info
        if (alias and alias.is_write) or argument.name in {"running_mean", "running_var"}:
            yield args[position] if position < len(args) else kwargs.get(argument.name)
