"""Saves a step, and changes names only once it is committed."""

import contextlib
import errno
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace._checkpointer import Checkpointer
from headrace._errors import StorageError
from headrace._history import Resume
from headrace._native import summary_of, sync
from headrace._preemption import termination_delayed
from headrace._task import Task
from headrace.lightning import _links, _marks

_log = logging.getLogger("headrace")


@dataclass
class Change:
    """One checkpoint, the names that it takes, and those that it makes obsolete."""

    run: Path
    names: list[Path] = field(default_factory=list)
    obsolete: list[Path] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    announce: Callable[[], None] = lambda: None  # on the training thread, after the commit


class Writer:
    """Has one change in flight at a time."""

    def __init__(self, remove_other: Callable[[Path], None]) -> None:
        # The checkpointer's options, for each run that is worth keeping staging memory for.
        self.options: dict[Path, dict[str, Any]] = {}
        self._remove_other = remove_other  # for a name that is not a link of ours
        self._open: dict[Path, Checkpointer] = {}
        self._in_flight: tuple[Future[None], Change] | None = None
        self._resumes: dict[Path, Resume] = {}  # by run

    def resume(self, history: list[tuple[int, int, int]]) -> None:
        """Makes the next save in each of the callbacks' runs continue this history."""
        self.close()
        self._resumes = {
            run: Resume(history, _links.commits_in(run).newest) for run in self.options
        }

    def save(self, change: Change, step: int, state: dict[str, Any]) -> None:
        self.wait()
        for name in change.names:
            _links.refuse_folder(name)
        for run in self._open.keys() - self.options.keys() - {change.run}:
            self._open.pop(run).close()
        checkpointer = self._checkpointer(change.run)
        # Other names may lead to an earlier save of this step, so that is never replaced.
        free = next(n for n in itertools.count(step) if not os.path.lexists(checkpointer.path(n)))
        files = _links.names_file(change.run, change.names)
        with termination_delayed(lambda: self._in_flight[0] if self._in_flight else None):
            task = checkpointer.save(free, state, change.metrics, files)
            thread = ThreadPoolExecutor(1, "headrace-links")
            finished = thread.submit(self._finish, task, checkpointer.path(free), change)
            self._in_flight = finished, change
        thread.shutdown(wait=False)

    def link(self, name: Path, existing: Path) -> None:
        self.wait()
        target = existing.resolve(strict=True)
        if name.resolve() != target:
            _links.refuse_folder(name)
            self._rename(target, [name], [])

    def remove(self, name: Path) -> None:
        self.wait()
        self._remove(name)

    def poll(self) -> None:
        if self._in_flight and self._in_flight[0].done():
            self.wait()

    def wait(self) -> None:
        if self._in_flight:
            future, change = self._in_flight
            future.exception()  # after Ctrl-C here, the change is still in flight
            self._in_flight = None
            future.result()
            change.announce()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            while self._open and not self._in_flight:
                self._open.popitem()[1].close()

    def end_run(self) -> None:
        """Closes. Other jobs may write to the same folders before this Trainer's next save."""
        try:
            self.close()
        finally:
            self._resumes = {}

    def _checkpointer(self, run: Path) -> Checkpointer:
        if run not in self._open:
            options = self.options.get(run, {})
            self._open[run] = Checkpointer(run, distributed=False, overwrite=True, **options)
            if resume := self._resumes.get(run):
                self._open[run]._native.continue_from(*resume)
        return self._open[run]

    def _finish(self, task: Task[Path], step: Path, change: Change) -> None:
        try:
            _marks.mark(step)
            summary = summary_of(task.result())
            if change.run in self._resumes:
                self._resumes[change.run] = Resume(summary.history, summary.sequence)
            self._rename(step, change.names, change.obsolete)
            for each in _marks.marked_in(change.run):  # this step, and any that a kill left
                self._drop_if_unnamed(each)
        except Exception as error:
            # If another exception is ending the job, it may never come to `wait`.
            _log.error("saving %s failed: %s", change.names[0], error)
            raise

    def _rename(self, target: Path, names: list[Path], obsolete: list[Path]) -> None:
        with self._releasing(names):
            for name in names:
                _links.point(name, target)
            for name in obsolete:
                if name not in names:
                    self._remove(name)

    def _remove(self, name: Path) -> None:
        if name.is_symlink():
            with self._releasing([name]):
                name.unlink()
                sync(name.parent)
        elif _links.is_copy(name):
            _links.delete_copy(name)
        else:
            self._remove_other(name)

    @contextlib.contextmanager
    def _releasing(self, names: list[Path]) -> Iterator[None]:
        """Around a change to `names`. The steps behind them go, if that leaves them no link."""
        behind = {name: _links.step_behind(name) for name in names}
        # A link into another run does not own what it leads to.
        steps = {step for name, step in behind.items() if step and step.parent in name.parents}
        for step in steps:
            _marks.mark(step)
        yield
        for step in steps:
            self._drop_if_unnamed(step)

    def _drop_if_unnamed(self, step: Path) -> None:
        number = _links.number_of(step)
        if number is not None and not _links.is_named(step):
            commits = _links.commits_in(step.parent)
            if step == commits.last_good() and any(each.nan for each in commits.summaries.values()):
                return  # the run has diverged; the mark stays, so each later save looks again
            try:
                self._checkpointer(step.parent).remove(number)
            except StorageError as error:
                if error.errno == errno.EBUSY:
                    return  # it is in use, and the next save tries again
                raise
        _marks.unmark(step)
