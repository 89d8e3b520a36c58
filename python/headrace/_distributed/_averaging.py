"""The part of data-parallel gradient averaging that the frameworks share."""

import abc
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, ClassVar

from headrace import _native
from headrace._base._errors import RankError
from headrace._distributed._group import Group

# These flags mark a gradient that is averaged outside the buckets. A sparse one does not fit them.
SPARSE = 1
# A parameter in several re-entrant checkpoints gets a gradient from each. Those after the first are
# always averaged apart, so the sum does not depend on whether its bucket had started.
REPEATED = 2

_serials = itertools.count()
_taken: "weakref.WeakSet[Group]" = weakref.WeakSet()  # The groups that a wrapper already uses.


def exclusive_group(group: Group) -> Group:
    """Returns `group` for the first wrapper that asks, and a new group of its ranks for others.

    Two wrappers fill their buckets in no fixed order, so they cannot share a group.
    """
    if group in _taken:
        return group.new_group(range(group.size)) or group
    _taken.add(group)
    return group


def replicate(group: Group, named: Iterable[tuple[str, Any]]) -> None:
    """Broadcasts rank 0's tensors to all ranks.

    They go one at a time, because they may share memory, and a batch would need room for them all.
    """
    for name, tensor in named:
        try:
            group.broadcast(tensor, 0, blocking=True)
        except RankError as error:
            raise RankError(f"cannot replicate {name!r}: {error}", error.ranks) from None
    group.barrier()  # This fails if another rank has more tensors.


def unclaimed(
    parameters: dict[str, Any], reducer_of: Callable[[Any], "GradientReducer | None"]
) -> dict[str, Any]:
    """Returns the parameters that have no reducer, since each may have only one.

    An earlier reducer whose parameters are all among these is retired first.
    """
    ids = set(map(id, parameters.values()))
    for earlier in set(map(reducer_of, parameters.values())):
        if earlier and ids.issuperset(map(id, earlier.parameters)):
            earlier.retire()
    return {name: each for name, each in parameters.items() if reducer_of(each) is None}


class DataParallelBase:
    """The base of the frameworks' `DataParallel` wrappers, which keeps their reducer up to date."""

    _reducer: "GradientReducer"
    _forms: dict[int, object]  # For each averaged parameter, by its id.

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulates gradients locally in the block. The next backward pass averages their sum."""
        before, self._reducer.hooks.enabled = self._reducer.hooks.enabled, False
        try:
            yield
        finally:
            self._reducer.hooks.enabled = before  # This may be a new reducer by now.

    def _start_averaging(self, known: Collection[int] = ()) -> None:
        """Averages the parameters that are trained, and frozen ones whose ids are `known`."""
        named = self._shared_parameters()
        chosen = {name: each for name, each in named if self._is_trained(each) or id(each) in known}
        self._reducer = self._new_reducer(chosen)
        self._forms = {id(each): self._form_of(each) for each in chosen.values()}

    def _follow_the_model(self, trained: Iterable[Any]) -> None:
        """Replaces the reducer if a parameter has been unfrozen, added, cast or moved."""
        if any(self._forms.get(id(each)) != self._form_of(each) for each in trained):
            enabled = self._reducer.hooks.enabled
            self._reducer.retire()
            self._start_averaging(self._forms)
            self._reducer.hooks.enabled = enabled

    def _watch_outputs(
        self, hook_adders: Iterable[Callable[..., object]], accumulates: Callable[[], bool]
    ) -> None:
        """Begins a step when a backward pass that `accumulates` gradients reaches an output.

        A rank then takes part in the averaging even if it uses no parameter in that step.
        """
        reducer = self._reducer

        def reached(_: Any) -> None:
            if accumulates():
                reducer.begin_step()

        for add_hook in hook_adders:
            add_hook(reached)

    @abc.abstractmethod
    def _shared_parameters(self) -> Iterable[tuple[str, Any]]:
        """Returns the named parameters, without those that are each rank's own."""

    @abc.abstractmethod
    def _is_trained(self, parameter: Any) -> bool: ...

    @abc.abstractmethod
    def _form_of(self, parameter: Any) -> object:
        """Returns a value that changes when the parameter no longer fits its place in a bucket."""

    @abc.abstractmethod
    def _new_reducer(self, parameters: dict[str, Any]) -> "GradientReducer": ...


class GradientReducer(abc.ABC):
    """Averages the gradients of a fixed list of parameters during the backward pass.

    A framework's subclass has each parameter call `before_accumulation` and `accumulated` of
    `hooks`. Those are in C++, and use this object's public members.
    """

    # The reducers that the running backward pass has reached. Each subclass has its own dict.
    _begun: ClassVar[dict[int, "GradientReducer"]]

    def __init__(
        self,
        group: Group,
        parameters: dict[str, Any],
        sparse: Collection[int],
        bucket_bytes: int,
        allocate: Callable[[str, int, str], _native.Views],
        access: _native.GradientAccess,
    ) -> None:
        self.parameters = tuple(parameters.values())
        self._group = group
        names = [(name, id(parameter) in sparse) for name, parameter in parameters.items()]
        self.hooks = _native.GradientHooks(
            self, group._native, names, self.values(), bucket_bytes, allocate, access
        )
        self._lock = threading.Lock()  # each device may have an autograd thread
        self._serial = next(_serials)

    @classmethod
    def finish_all(cls) -> None:
        """Finishes the reducers in order of creation, which is the same on every rank."""
        while cls._begun:
            cls._begun[min(cls._begun)]._finish()

    def retire(self) -> None:
        self.hooks.enabled = False

    def begin_step(self) -> None:
        """Makes the running backward pass end with the averaging."""
        with self._lock:
            if self.hooks.enabled and self._serial not in self._begun:
                self._begun[self._serial] = self
                self._finish_after_backward()

    def drop_broken_step(self) -> None:
        """Completes the collectives of a backward pass that raised, and discards its gradients."""
        if self._serial in self._begun and not self._backward_is_running():
            self._finish()
            for parameter in self.parameters:
                self._set_gradient(parameter, None)

    @abc.abstractmethod
    def dense_gradient(self, index: int) -> Any:
        """Returns the parameter's gradient in a form that a bucket takes, or None."""

    @abc.abstractmethod
    def new_view(self, index: int) -> Any:
        """Returns the parameter's part of its bucket, as a tensor."""

    @abc.abstractmethod
    def values(self) -> _native.Views:
        """Returns views of the parameters, which are valid for immediate reading."""

    def _finish(self) -> None:
        try:
            extras = self._note_extras(self.hooks.give_the_rest())
            noted = self.hooks.finish()
        finally:
            del self._begun[self._serial]
            self.hooks.forget_step()
        for index, notes, average in noted:
            total = self._add_extras(index, average, notes, extras.get(index))
            self._set_gradient(self.parameters[index], total)

    def _note_extras(self, indices: list[int]) -> dict[int, Any]:
        """Returns these parameters' sparse and repeated gradients, and tells the other ranks."""
        extras = {}
        for index in indices:
            if (own := self._sparse_gradient(index)) is not None:
                extras[index] = own
                self.hooks.note(index, SPARSE)
            elif (own := self.dense_gradient(index)) is not None:
                extras[index] = own
                self.hooks.note(index, REPEATED)
        return extras

    def _sparse_gradient(self, _index: int) -> Any:
        """Returns the parameter's gradient, if `_add_extras` must average it as a sparse one."""
        return None

    @abc.abstractmethod
    def _set_gradient(self, parameter: Any, gradient: Any) -> None: ...

    @abc.abstractmethod
    def _add_extras(self, index: int, total: Any, notes: int, own: Any, /) -> Any:
        """Averages a sparse or repeated gradient, this rank's being `own`, into `total`."""

    @abc.abstractmethod
    def _finish_after_backward(self) -> None:
        """Arranges for `finish_all` to be called when the running backward pass ends."""

    @abc.abstractmethod
    def _backward_is_running(self) -> bool: ...
