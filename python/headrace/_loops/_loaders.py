"""Tracks the position of a loader that a library has wrapped, and saves and restores it."""

import abc
import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from headrace._base._errors import MismatchError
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

_trackers: weakref.WeakKeyDictionary[Any, "LoaderTracker"] = weakref.WeakKeyDictionary()


class Progress:
    """How far a pass over a wrapped loader has come."""

    def __init__(self, inner: Pass, epoch: int) -> None:
        self.inner = inner
        self.epoch = epoch  # The wrapper's counter as the pass began.
        self.batches = 0  # Those that the loop has received.
        self.is_open = False
        self.is_finished = False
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

    @classmethod
    def watch(cls, kind: Any) -> None:
        """Tracks every pass over an instance of `kind`, and registers the type's handler."""
        stock = kind.__iter__

        @functools.wraps(stock)
        def iterate(wrapper: Any) -> Iterator[Any]:
            batches = stock(wrapper)
            is_known = _compat.iterates_as_stock(getattr(wrapper, cls.INNER, None))
            yield from cls.of(wrapper)._iterate(wrapper, batches) if is_known else batches

        kind.__iter__ = iterate
        register_type(subclass_of(kind), TypeHandler(cls._flatten, cls._fill), first=True)

    @classmethod
    def of(cls, wrapper: Any) -> "LoaderTracker":
        if wrapper not in _trackers:
            inner = getattr(wrapper, cls.INNER)
            source = Source(vars(inner), is_stateful_loader=is_stateful(type(inner)))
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

    def while_creating(self, _progress: Progress) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which a resume makes the iterator of PyTorch's loader."""
        return contextlib.nullcontext()

    def while_starting(
        self, _wrapper: Any, _progress: Progress
    ) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which the wrapper gives the first batch of this process."""
        return contextlib.nullcontext()

    def _iterate(self, wrapper: Any, batches: Any) -> Iterator[Any]:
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
        progress.is_open = True
        try:
            with self._opening(wrapper, progress, restored, saved):
                first = [next(batches, ABSENT)]
            if restored and saved:
                setattr(wrapper, self.EPOCH, restored["epoch"])
            while first[0] is not ABSENT:
                self.progress = progress
                progress.batches += 1
                yield first.pop()
                first.append(next(batches, ABSENT))
            progress.is_finished = True
        finally:
            progress.is_open = False
            batches.close()
            # A pass inside the training loop, such as an evaluation, leaves that loop's position.
            if outer is not None and outer.is_open and outer.batches > 1:
                self.progress = outer
            elif self.progress is outer:
                self.progress = progress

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
        message = (
            f"{self._name} gives another batch {number} than it did before the save: its data or "
            "settings have changed, or it draws from a generator that cannot be saved"
        )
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
        has_workers = source.is_persistent and vars(loader)[_compat.ITERATOR] is not None
        workers = _workers.to_state(source.reports) if has_workers else None
        # A dataset with snapshots may go on from where the last pass left it.
        if is_between and source.has_snapshots and not source.workers:
            own["dataset"] = "object", loader.dataset.state_dict()
        elif is_between and source.has_snapshots and workers:
            datasets = _compat.dataset_states(vars(loader)[_compat.ITERATOR])
            for worker, report in workers.items():
                report["variables"]["dataset"] = "object", datasets[worker]
        return state | {"workers": workers, "pass": record}

    def _pass_state(self, wrapper: Any) -> dict[str, Any] | None:
        progress = self.progress
        if progress is None or progress.is_finished:
            return None
        is_over = progress.batches and self.has_given_last_batch(wrapper)
        position = progress.batches * self.fetches_per_batch(wrapper)
        return {
            "epoch": progress.epoch,
            "batches": progress.batches,
            "length": len(wrapper) if self.source.is_indexed and _has_length(wrapper) else None,
            "inner": None if is_over else progress.inner.state(position),
            "extra": progress.extra,
        }

    def _load(self, wrapper: Any, state: dict[str, Any], name: str, is_strict: bool) -> None:
        _compat.drop_iterator(getattr(wrapper, self.INNER))
        self.source.variables.put(state[_VARIABLES])
        setattr(wrapper, self.EPOCH, state["epoch"])
        self.progress, self._restored = None, state
        self._name, self._is_strict = name, is_strict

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
        return entry.flatten(cls.of(wrapper)._state(wrapper), path)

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
