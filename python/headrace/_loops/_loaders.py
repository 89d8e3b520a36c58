"""Tracks the position of a loader that a library has wrapped, and saves and restores it."""

import abc
import contextlib
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from headrace._base._errors import MismatchError
from headrace._base._loop_recording import recording
from headrace._loops import _compat, _workers
from headrace._loops._passes import Pass, Source
from headrace._loops._variables import without_globals
from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import (
    Node,
    TypeHandler,
    is_stateful,
    register_type,
    subclass_of,
)
from headrace._state._unflatten import state_dict_node

# The key that tells our state of a loader from torchdata's.
_VARIABLES = "headrace_variables"
UNTRACKED = "it began before headrace was imported; import headrace before the loop"
_UNRECORDED = "{} began before there was a Checkpointer; make that before the loader's first pass"

_trackers: weakref.WeakKeyDictionary[Any, "LoaderTracker"] = weakref.WeakKeyDictionary()
_open_passes: set["Progress"] = set()


class Progress:
    """How far a pass over a wrapped loader has come."""

    def __init__(self, inner: Pass, epoch: int) -> None:
        self.inner = inner
        self.epoch = epoch  # The wrapper's counter as the pass began.
        self.batches = 0  # Those that the loop has received.
        self.is_finished = False
        # Whether the program has left the pass early, but not because `stopping` told it to.
        self.is_left = False
        self.may_be_stop = False  # Whether it may have left in order to end the job.
        self.extra: dict[str, Any] = {}  # What a library's tracker saves besides.


class LoaderTracker(abc.ABC):
    """Follows the passes over one wrapper. A subclass describes a library's wrapper.

    It keeps neither the wrapper nor an iterator alive, so workers end when they otherwise would.
    """

    # The wrapper's attributes that hold PyTorch's loader, and count the epochs.
    INNER: ClassVar[str]
    EPOCH: ClassVar[str]
    LOOKS_AHEAD: ClassVar[bool]

    def __init__(self, source: Source) -> None:
        self.source = source
        self.progress: Progress | None = None
        self._restored: dict[str, Any] | None = None  # It waits for the next pass.
        self._name, self._is_strict = "", True
        self._has_begun = False  # Whether this process has begun a pass.
        self._is_unrecorded = False  # Whether the latest pass is open, and has no record.
        self._left_at = 0  # The batches of the latest pass that the program left.
        self._has_looked = False  # Whether the run began with a look at the first batch.
        self._has_lost_position = False  # Whether that look has taken the restored pass.

    @classmethod
    def watch(cls, kind: Any) -> None:
        """Tracks every pass over an instance of `kind`, and registers the type's handler."""
        stock = kind.__iter__

        @functools.wraps(stock)
        def iterate(wrapper: Any) -> Iterator[Any]:
            batches = stock(wrapper)
            if _compat.iterates_as_stock(getattr(wrapper, cls.INNER, None)):
                batches = cls.of(wrapper)._iterate(wrapper, batches)
            yield from batches

        kind.__iter__ = iterate
        register_type(subclass_of(kind), TypeHandler(cls._flatten, cls._fill), first=True)

    @classmethod
    def of(cls, wrapper: Any) -> "LoaderTracker":
        if wrapper not in _trackers:
            inner = getattr(wrapper, cls.INNER)
            source = Source(vars(inner), is_stateful_loader=is_stateful(type(inner)))
            source.has_unrecorded_workers = source.is_persistent and (
                vars(inner).get(_compat.ITERATOR) is not None
            )
            cls(source).attach(wrapper)
        return _trackers[wrapper]

    def attach(self, wrapper: Any) -> None:
        _trackers[wrapper] = self

    def fetches_per_batch(self, _wrapper: Any) -> int:
        return 1

    @abc.abstractmethod
    def has_given_last_batch(self, wrapper: Any) -> bool:
        """Whether the wrapper knows that its pass has no batch left."""

    @abc.abstractmethod
    def is_set_to_other_epoch(self, wrapper: Any, saved: int) -> bool:
        """Whether the program has chosen another epoch since the restore."""

    @classmethod
    @abc.abstractmethod
    def obstacle(cls, wrapper: Any, *, is_tracked: bool) -> str | None:
        """Says why the wrapper's position cannot be saved, or returns None if it can."""

    def surroundings(self, _wrapper: Any) -> Any:
        """Returns what other loaders have changed in the library since the pass began."""
        return None

    def put_surroundings(self, _wrapper: Any, _saved: Any) -> None:
        """Restores that, once the pass has been resumed."""
        return

    def while_creating(self, _progress: Progress) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which a resume makes the iterator of PyTorch's loader."""
        return contextlib.nullcontext()

    def while_starting(
        self, _wrapper: Any, _progress: Progress
    ) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which the wrapper gives the first batch of this process."""
        return contextlib.nullcontext()

    def _iterate(self, wrapper: Any, batches: Any) -> Iterator[Any]:
        is_first, self._has_begun = not self._has_begun, True
        self._is_unrecorded = not (recording.is_on or self._restored)
        if not self._is_unrecorded:
            yield from self._record(wrapper, batches, is_first=is_first)
            return
        self.progress = None
        self.source.has_unrecorded_workers = self.source.is_persistent
        try:
            yield from batches
        finally:
            self._is_unrecorded = False

    def _record(self, wrapper: Any, batches: Any, *, is_first: bool) -> Iterator[Any]:
        self._check_position()
        restored, self._restored = self._restored, None
        saved = restored and restored["pass"]
        if restored and saved and self.is_set_to_other_epoch(wrapper, restored["epoch"]):
            saved = None
        if restored and saved and saved["inner"] is None:  # Only the end of the pass is left.
            setattr(wrapper, self.EPOCH, restored["epoch"] + 1)
            self._restored = restored | {"pass": None}
            return

        outer = self.progress
        progress = self._next_progress(wrapper)
        if saved:
            progress.epoch, progress.batches = saved["epoch"], saved["batches"]
            progress.extra = dict(saved["extra"])
            setattr(wrapper, self.EPOCH, saved["epoch"])
        _open_passes.add(progress)
        stops, before = recording.stops, progress.batches
        try:
            with self._opening(wrapper, progress, restored, saved):
                first = [next(batches, ABSENT)]
            if restored and saved:
                setattr(wrapper, self.EPOCH, restored["epoch"])
                self.put_surroundings(wrapper, saved["surroundings"])
            while first[0] is not ABSENT:
                self.progress = progress
                progress.batches += 1
                yield first.pop()
                first.append(next(batches, ABSENT))
            progress.is_finished = True
        finally:
            _open_passes.discard(progress)
            batches.close()
            if progress.batches and not progress.is_finished and recording.stops == stops:
                self._leave(progress)
                if is_first and progress.batches == before + 1:
                    self._has_lost_position = bool(saved and restored and restored["has_looked"])
                    self._has_looked |= not restored
            # A pass inside the training loop, such as an evaluation, leaves that loop's position.
            if outer is not None and outer in _open_passes and outer.batches > 1:
                self.progress = outer
            elif self.progress is outer:
                self.progress = progress

    def _leave(self, progress: Progress) -> None:
        """Ends a pass that the program has left. Its next pass would start from the beginning."""
        progress.may_be_stop = not _open_passes and progress.batches not in {1, self._left_at}
        progress.is_left, self._left_at = True, progress.batches

    def _check_position(self) -> None:
        """Reports a restored position that the pass which is beginning cannot go on from."""
        if self._has_lost_position:
            self._has_lost_position = False
            self._refuse_or_warn(
                f"{self._name} has lost its restored position to a look at its first batch; take "
                "that look before the restore"
            )
        if self._restored and self._restored["may_be_stop"]:
            warnings.warn(
                f"{self._name} starts a new pass, because the loop had left the last one at batch "
                f"{self._restored['left_at']} before the save. A loop that stops in order to go "
                "on from there has to save before its break",
                stacklevel=1,
            )

    def _next_progress(self, wrapper: Any) -> Progress:
        """Returns a new pass, or the one whose iterator the wrapper has made in advance."""
        epoch = getattr(wrapper, self.EPOCH)
        progress = self.progress
        if progress is None or progress.batches or progress.is_finished:
            progress = Progress(Pass(self.source), epoch)
        progress.epoch = epoch
        progress.inner.ahead = self.fetches_per_batch(wrapper) if self.LOOKS_AHEAD else 0
        return progress

    @contextlib.contextmanager
    def _opening(
        self, wrapper: Any, progress: Progress, restored: Any, saved: Any
    ) -> Iterator[None]:
        """Gives the wrapper our iterator, when it asks PyTorch's loader for one in the block."""
        loader, variables = getattr(wrapper, self.INNER), self.source.variables
        # The wrapper may overwrite generators with those of rank 0, as at the start of an epoch.
        present = variables.get() if progress.batches else None

        def open_loader() -> Iterator[Any]:
            setattr(wrapper, self.INNER, loader)
            if not saved:
                workers = restored["workers"] if restored and self.source.is_persistent else None
                return progress.inner.begin(loader, workers and _workers.from_state(workers))
            afterwards = present or variables.get()
            try:
                creating = self.while_creating(progress)
                return progress.inner.resume(loader, saved["inner"], creating, self._differs)
            finally:
                variables.put(afterwards)

        setattr(wrapper, self.INNER, _Intercepted(loader, open_loader))
        try:
            with self.while_starting(wrapper, progress):
                yield
        finally:
            setattr(wrapper, self.INNER, loader)

    def _differs(self, number: int) -> None:
        self._refuse_or_warn(
            f"{self._name} gives another batch {number} than it did before the save: its data or "
            "settings have changed, or it draws from a generator that cannot be saved"
        )

    def _refuse_or_warn(self, message: str) -> None:
        if self._is_strict:
            raise MismatchError(
                f"{message}; restore with strict=False to go on from there, or leave it out of "
                "the state to start it afresh"
            )
        warnings.warn(message, stacklevel=1)

    def _state(self, wrapper: Any) -> dict[str, Any]:
        source, loader = self.source, getattr(wrapper, self.INNER)
        source.variables.search()
        own = source.variables.without_settings(without_globals(source.variables.get()))
        state = {_VARIABLES: own, "epoch": getattr(wrapper, self.EPOCH)}
        if self._restored is not None:
            return self._restored | state | {_VARIABLES: self._restored[_VARIABLES] | own}
        record = self._pass_state(wrapper)
        is_between = record is None or record["inner"] is None
        if record is None:
            source.end_pass(loader)
        has_workers = source.is_persistent and vars(loader)[_compat.ITERATOR] is not None
        workers = _workers.to_state(source.reports) if has_workers else None
        # A dataset with snapshots may go on from where the last pass left it.
        if is_between and source.has_snapshots and not source.workers:
            own["dataset"] = "object", loader.dataset.state_dict()
        elif is_between and source.has_snapshots and workers:
            datasets = _compat.dataset_states(vars(loader)[_compat.ITERATOR])
            for worker, report in workers.items():
                report["variables"]["dataset"] = "object", datasets[worker]
        may_be_stop = bool(record is None and self.progress and self.progress.may_be_stop)
        habits = {"left_at": self._left_at, "has_looked": self._has_looked}
        return state | habits | {"may_be_stop": may_be_stop, "workers": workers, "pass": record}

    def _pass_state(self, wrapper: Any) -> dict[str, Any] | None:
        progress = self.progress
        if progress is None or progress.is_finished:
            return None
        # A save in an `except` or `finally` shows that an exception has ended the loop.
        if progress.is_left and not (progress.may_be_stop and sys.exc_info()[0]):
            return None
        is_over = progress.batches and self.has_given_last_batch(wrapper)
        position = progress.batches * self.fetches_per_batch(wrapper)
        return {
            "epoch": progress.epoch,
            "batches": progress.batches,
            "length": len(wrapper) if self.source.is_indexed and _has_length(wrapper) else None,
            "inner": None if is_over else progress.inner.state(position),
            "extra": progress.extra,
            "surroundings": self.surroundings(wrapper),
        }

    def _load(self, wrapper: Any, state: dict[str, Any], name: str, is_strict: bool) -> None:
        _compat.drop_iterator(getattr(wrapper, self.INNER))
        self.source.variables.put(state[_VARIABLES])
        setattr(wrapper, self.EPOCH, state["epoch"])
        self.progress, self._restored = None, state
        self._name, self._is_strict = name, is_strict
        self._left_at, self._has_looked = state["left_at"], state["has_looked"]
        self._is_unrecorded = self._has_lost_position = self.source.has_unrecorded_workers = False

    @classmethod
    def _flatten(cls, entry: FlatEntry, wrapper: Any, path: str) -> Node:
        if not _compat.iterates_as_stock(loader := getattr(wrapper, cls.INNER)):
            if is_stateful(type(loader)):
                return entry.flatten(loader, path)
            raise entry.refusal(
                path,
                f"a {type(loader).__qualname__} iterates in a way of its own; give it state_dict "
                "and load_state_dict, or leave it out",
            )
        if reason := cls.obstacle(wrapper, is_tracked=wrapper in _trackers):
            raise entry.refusal(path, reason)
        tracker = cls.of(wrapper)
        if tracker._is_unrecorded or tracker.source.has_unrecorded_workers:
            what = "its pass" if tracker._is_unrecorded else "its persistent workers"
            raise entry.refusal(path, _UNRECORDED.format(what))
        return entry.flatten(tracker._state(wrapper), path)

    @classmethod
    def _fill(cls, entry: SavedEntry, node: Node, wrapper: Any, path: str) -> Any:
        plan, loader, items = entry.plan, getattr(wrapper, cls.INNER), entry.items(node) or {}
        if _VARIABLES in items and _compat.iterates_as_stock(loader):
            tracker = cls.of(wrapper)
            entry.depends_on_ranks |= items["pass"] is not None
            state = entry.unflatten(state_dict_node(node), ABSENT, path)

            def load() -> None:
                fitted = state if plan.resized_rank is None else _rescaled(tracker, wrapper, state)
                tracker._load(wrapper, fitted, path, plan.strict)

            plan.then(path, load)
        elif _VARIABLES not in items and is_stateful(type(loader)):
            entry.unflatten(node, loader, path)  # This is the loader's own state dict.
        else:
            plan.mismatch(path, "is a prepared loader, but was not saved as one of its kind")
        return wrapper


class _Intercepted:
    """Stands in for a loader until it is asked for its iterator."""

    def __init__(self, loader: Any, open_loader: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._open = loader, open_loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._open()


def _rescaled(tracker: LoaderTracker, wrapper: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Moves a position to the same fraction of the epoch, on another number of ranks."""
    saved, state = state["pass"], state | {"workers": None}
    if saved is None or saved["inner"] is None:
        return state
    has_lengths = saved["length"] and _has_length(wrapper)
    batches = saved["batches"] * len(wrapper) // saved["length"] if has_lengths else 0
    position = batches * tracker.fetches_per_batch(wrapper)
    start: dict[str, Any] = {"fetch": max(0, position - 1), "workers": {}, "loader": None}
    inner = saved["inner"] | {"position": position, "start": start, "latest": []}
    return state | {"pass": saved | {"batches": batches, "inner": inner, "extra": {}}}


def _has_length(wrapper: Any) -> bool:
    try:
        len(wrapper)
    except TypeError:  # A sampler need not have one.
        return False
    return True
