"""`offload_activations`, whose hooks decide which saved tensors are candidates for the host."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Parameter

from headrace._base._checks import whole_number
from headrace._base._errors import UsageError
from headrace.torch import _compat, _dtensor, _memory
from headrace.torch._offload import _copies, _history
from headrace.torch._offload._pass import Pass
from headrace.torch._offload._saved import Kept, Movable, Sharded

# Copies that have no plan run this many times `min_bytes` behind the saves and ahead of the uses.
_WINDOW = 64
# A view of less than this share of its storage is taken for a slice of something long-lived.
_LEAST_SHARE = 1 / 8


def offload_activations(
    *, fraction: float | None = None, min_bytes: int = 4 << 20
) -> "ActivationOffload":
    """Returns a context manager under which large tensors saved for backward move to the host.

    The first step offloads all of them, and is timed. Later steps at the same place in the program
    offload what the link can carry without a stall, or else `fraction` of the bytes. Tensors under
    `min_bytes` stay on the device.
    """
    if fraction is not None and not (isinstance(fraction, int | float) and 0 <= fraction <= 1):
        raise UsageError(f"fraction must be None or a number from 0 to 1, not {fraction!r}")
    return ActivationOffload(
        _compat.calling_place(), fraction, whole_number("min_bytes", min_bytes, 1)
    )


class ActivationOffload:
    """The context manager. It may be entered again for each step."""

    def __init__(self, site: Hashable, fraction: float | None, min_bytes: int) -> None:
        self._recorder = functools.partial(_Recorder, site, fraction, min_bytes)
        self._entered: list[contextlib.ExitStack | None] = []
        self._records: list[_history.Record] = []

    @property
    def offloaded_bytes(self) -> int:
        """The bytes that its latest forward pass has sent to the host."""
        return sum(each.offloaded_bytes for each in self._records)

    def __enter__(self) -> Self:
        moves_host = _copies.moves_host_tensors()
        if not (moves_host or torch.cuda.is_initialized()):
            self._entered.append(None)
            return self
        with contextlib.ExitStack() as stack:
            recorder = self._recorder(moves_host)
            self._records = recorder.records
            stack.callback(recorder.end_forward)
            stack.enter_context(saved_tensors_hooks(_eager(recorder.pack), _eager(_unpack)))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        if stack := self._entered.pop():
            stack.close()


def _eager(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keeps `torch.compile` from tracing a hook. Importing the compiler would take seconds."""
    return torch.compiler.disable(hook) if _compat.COMPILER in sys.modules else hook


def _unpack(saved: Kept) -> Tensor:
    return saved.unpack()


class _Recorder:
    """Gives each candidate to the pass of its stream."""

    def __init__(
        self, site: Hashable, fraction: float | None, min_bytes: int, moves_host: bool
    ) -> None:
        self._site = site
        self._fraction = fraction
        self._min_bytes = min_bytes
        self._moves_host = moves_host
        self._ordinal = 0
        self.records: list[_history.Record] = []
        # Each stream has its present pass, and the ordinal at which that began.
        self._passes: dict[Hashable, tuple[Pass, int]] = {}

    def pack(self, tensor: Tensor) -> Kept:
        # What a backward pass saves, as in a recomputation, it is about to use.
        if _compat.backward_pass_id() != -1:
            return Kept(tensor)
        self._ordinal += 1
        if type(tensor) is Tensor:
            return self._movable(tensor, tensor) or Kept(tensor)
        if _dtensor.is_dtensor(tensor) and type(piece := _memory.local(tensor)) is Tensor:
            movable = self._movable(piece, tensor)
            return Sharded(tensor, movable) if movable else Kept(tensor)
        return Kept(tensor)

    def end_forward(self) -> None:
        for each, _ in self._passes.values():
            each.end_forward()
        self._passes.clear()

    def _movable(self, tensor: Tensor, whole: Tensor) -> Movable | None:
        if not (tensor.is_cuda or self._moves_host) or not _compat.has_plain_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if size < self._min_bytes or _memory.unsupported_reason(tensor) or _is_weight(whole):
            return None
        device = tensor.device
        if _copies.is_capturing(device) or storage in _memory.GRAPH_STORAGES:
            return None

        key = (
            (device.index, _compat.current_stream_handle(device.index)) if tensor.is_cuda else None
        )
        current, first = self._passes.get(key, (None, 0))
        if current is not None and not current.is_open:
            current.end_forward()
            current = None
        if current is not None and (saved := current.holder_of(storage)):
            # An alias that stays keeps the memory alive, and then the others use that memory too.
            return Movable(tensor, saved) if saved.has_values_of(tensor) else None
        if tensor.nbytes < _LEAST_SHARE * size:
            return None
        if current is None:
            current, first = self._passes[key] = self._begin(tensor, size), self._ordinal
        return Movable(tensor, current.save(tensor, self._ordinal - first))

    def _begin(self, tensor: Tensor, size: int) -> Pass:
        device = tensor.device
        stream = torch.cuda.current_stream(device) if tensor.is_cuda else None
        # One line of a program may run several models.
        site = (self._site, self._min_bytes, tensor.dtype, tensor.ndim, _maker_of(tensor))
        window = _WINDOW * self._min_bytes
        record = _history.begin_pass(site, size, device, stream, self._fraction, window)
        self.records[:] = [*(each for each in self.records if not each.has_ended), record]
        return Pass(record, device, stream)


def _maker_of(tensor: Tensor) -> str | None:
    return None if tensor.grad_fn is None else tensor.grad_fn.name()


def _is_weight(tensor: Tensor) -> bool:
    """Whether it is a parameter, autocast's cached copy of one, or a view of either."""
    base = _compat.view_base(tensor)
    base = tensor if base is None else base
    if (node := base.grad_fn) is None:
        return isinstance(base, Parameter) or base.requires_grad
    return node.name() == "ToCopyBackward0" and isinstance(
        getattr(node.next_functions[0][0], "variable", None), Parameter
    )
