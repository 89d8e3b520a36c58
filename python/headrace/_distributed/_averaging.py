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
from headrace._framework import _frameworks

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
        before, self._reducer.enabled = self._reducer.enabled, False
        try:
            yield
        finally:
            self._reducer.enabled = before  # This may be a new reducer by now.

    def _start_averaging(self, known: Collection[int] = ()) -> None:
        """Averages the parameters that are trained, and frozen ones whose ids are `known`."""
        named = self._shared_parameters()
        chosen = {name: each for name, each in named if self._is_trained(each) or id(each) in known}
        self._reducer = self._new_reducer(chosen)
        self._forms = {id(each): self._form_of(each) for each in chosen.values()}

    def _follow_the_model(self, trained: Iterable[Any]) -> None:
        """Replaces the reducer if a parameter has been unfrozen, added, cast or moved."""
        if any(self._forms.get(id(each)) != self._form_of(each) for each in trained):
            enabled = self._reducer.enabled
            self._reducer.retire()
            self._start_averaging(self._forms)
            self._reducer.enabled = enabled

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

    A framework's subclass calls `before_accumulation` and `accumulated` from its hooks.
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
        streams: Callable[[str], _native.Stream],
        devices: Collection[str],
    ) -> None:
        self.enabled = True
        self.parameters = list(parameters.values())
        self._group = group
        self._native = _native.Reducer(
            group._native,
            [(name, id(parameter) in sparse) for name, parameter in parameters.items()],
            self._values(),
            bucket_bytes,
            allocate,
        )
        self._stream_on = streams
        self._devices = devices

        self._lock = threading.RLock()  # each device may have an autograd thread
        self._serial = next(_serials)
        self._given: dict[int, Any] = {}  # kept until its bucket has started
        self._repeated: set[int] = set()
        self._started: list[int] = []

    @classmethod
    def finish_all(cls) -> None:
        """Finishes the reducers in order of creation, which is the same on every rank."""
        while cls._begun:
            cls._begun[min(cls._begun)]._finish()

    def retire(self) -> None:
        self.enabled = False

    def begin_step(self) -> None:
        """Makes the running backward pass end with the averaging."""
        with self._lock:
            if self.enabled and self._serial not in self._begun:
                self._begun[self._serial] = self
                self._finish_after_backward()

    def drop_broken_step(self) -> None:
        """Completes the collectives of a backward pass that raised, and discards its gradients."""
        if self._serial in self._begun and not self._backward_is_running():
            self._finish()
            for index in range(len(self.parameters)):
                self._set_gradient(index, None)

    def before_accumulation(self, index: int) -> None:
        with self._lock:
            if index in self._given and index not in self._repeated:
                self._repeated.add(index)
                self._set_gradient(index, None)

    def accumulated(self, index: int) -> None:
        if not self.enabled:
            return
        with self._lock:
            self.begin_step()
            # Gradients move to their buckets one hook late, after the program's hooks saw them.
            for each in self._started:
                if each not in self._repeated:
                    self._set_gradient(each, self._view(each))
                self._given[each] = None
            self._started = self._give(index)

    def _give(self, index: int) -> list[int]:
        """Passes a gradient to its bucket. Returns the parameters whose buckets have started."""
        if index in self._given or (gradient := self._dense_gradient(index)) is None:
            return []
        self._given[index] = gradient
        views, devices = _frameworks.describe([gradient])
        return self._native.ready(index, views, self._stream_on(devices[0]) if devices else None)

    def _finish(self) -> None:
        with self._lock:
            try:
                extras = self._give_the_rest()
                streams = list(map(self._stream_on, self._devices))
                outcomes = self._native.finish(streams, self._values())
            finally:
                del self._begun[self._serial]
                self._given, self._repeated, self._started = {}, set(), []
            for index, (averaged, notes) in enumerate(outcomes):
                total = self._view(index) if averaged else None
                if notes:
                    total = self._add_extras(index, total, notes, extras.get(index))
                self._set_gradient(index, total)

    def _give_the_rest(self) -> dict[int, Any]:
        """Passes on the gradients that no hook did, such as those accumulated under `no_sync`.

        Returns the sparse and repeated gradients, which are averaged outside the buckets.
        """
        extras = {}
        for index in range(len(self.parameters)):
            if (own := self._sparse_gradient(index)) is not None:
                extras[index] = own
                self._native.note(index, SPARSE)
            elif index not in self._repeated:
                self._give(index)
            elif (own := self._dense_gradient(index)) is not None:
                extras[index] = own
                self._native.note(index, REPEATED)
        return extras

    def _sparse_gradient(self, _index: int) -> Any:
        """Returns the parameter's gradient, if `_add_extras` must average it as a sparse one."""
        return None

    @abc.abstractmethod
    def _dense_gradient(self, index: int) -> Any:
        """Returns the parameter's gradient in a form that a bucket takes, or None."""

    @abc.abstractmethod
    def _set_gradient(self, index: int, gradient: Any) -> None: ...

    @abc.abstractmethod
    def _view(self, index: int) -> Any:
        """Returns the parameter's part of its bucket, as a tensor."""

    @abc.abstractmethod
    def _add_extras(self, index: int, total: Any, notes: int, own: Any, /) -> Any:
        """Averages a sparse or repeated gradient, this rank's being `own`, into `total`."""

    @abc.abstractmethod
    def _values(self) -> _native.Views:
        """Returns views of the parameters, which are valid for immediate reading."""

    @abc.abstractmethod
    def _finish_after_backward(self) -> None:
        """Arranges for `finish_all` to be called when the running backward pass ends."""

    @abc.abstractmethod
    def _backward_is_running(self) -> bool: ...
