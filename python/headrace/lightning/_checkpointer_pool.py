"""Translates Lightning's saves, links and removals into calls of checkpointers."""

import itertools
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._checkpoint import _staging
from headrace._checkpoint._checkpointer import Checkpointer
from headrace._checkpoint._save_arguments import SaveFiles
from headrace.lightning import _links

_log = logging.getLogger("headrace")


@dataclass
class SaveRequest:
    """One checkpoint to save, the names that will link to it, and the names to remove."""

    run: Path
    names: list[Path] = field(default_factory=list)
    obsolete: list[Path] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    on_commit: Callable[[], None] = lambda: None  # This runs on the training thread.


class CheckpointerPool:
    """Keeps a checkpointer for each run folder, with one save in flight at a time."""

    def __init__(self, remove_other: Callable[[Path], None]) -> None:
        # The checkpointer's options, for each run that is worth keeping staging memory for.
        self.options: dict[Path, dict[str, Any]] = {}
        self._remove_other = remove_other  # Removes a name that is not one of our links.
        self._open: dict[Path, Checkpointer] = {}
        self._in_flight: tuple[Future[None], SaveRequest] | None = None
        # By run, the checkpoint that a checkpointer continues if it has to be opened again.
        self._latest: dict[Path, Path] = {}

    def resume(self, folder: Path) -> None:
        """Makes the next save in each of the callbacks' runs continue this checkpoint."""
        self.close()
        self._latest = dict.fromkeys(self.options, folder)
        for run in self.options:
            self._checkpointer(run)  # Open it now, so that it notices other jobs' commits.

    def reserve_staging(self, run: Path, state: dict[str, Any]) -> None:
        _staging.reserve_for(state, self._checkpointer(run)._native, ranks=1)

    def save(self, request: SaveRequest, step: int, state: dict[str, Any]) -> None:
        self.wait()
        for run in self._open.keys() - self.options.keys() - {request.run}:
            self._open.pop(run).close()
        checkpointer = self._checkpointer(request.run)
        # Other names may lead to an earlier save of this step, so that is never replaced.
        free = next(n for n in itertools.count(step) if not os.path.lexists(checkpointer.path(n)))
        files = SaveFiles(
            _links.names_file(request.run, request.names),
            aliases=request.names,
            removed_aliases=request.obsolete,
        )
        checkpointer._save(free, state, request.metrics, lambda: files)
        thread = ThreadPoolExecutor(1, "headrace-links")
        self._in_flight = thread.submit(self._await_commit, checkpointer, free, request), request
        thread.shutdown(wait=False)

    def link(self, name: Path, existing: Path) -> None:
        self.wait()
        target = existing.resolve(strict=True)
        if name.resolve() != target:
            self._checkpointer(self._run_of(name))._native.update_aliases([name], [], target)

    def remove(self, name: Path) -> None:
        self.wait()
        if name.is_symlink() or _native.Aliases(name.parent).is_copy(name):
            self._checkpointer(self._run_of(name))._native.update_aliases([], [name], name)
        else:
            self._remove_other(name)

    def poll(self) -> None:
        if self._in_flight and self._in_flight[0].done():
            self.wait()

    def wait(self) -> None:
        if self._in_flight:
            future, request = self._in_flight
            future.exception()  # after Ctrl-C here, the request is still in flight
            self._in_flight = None
            future.result()
            request.on_commit()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            while self._open and not self._in_flight:
                self._open.popitem()[1].close()

    def end_run(self) -> None:
        """Closes, and forgets the history, since other jobs may write before the next save."""
        try:
            self.close()
        finally:
            self._latest = {}

    def _checkpointer(self, run: Path) -> Checkpointer:
        if run not in self._open:
            options = self.options.get(run, {})
            self._open[run] = Checkpointer(run, distributed=False, overwrite=True, **options)
            if (latest := self._latest.get(run)) and latest.exists():
                self._open[run]._native.continue_from(latest)
        return self._open[run]

    def _run_of(self, name: Path) -> Path:
        """Returns the run that a name belongs to. The name may be in a subfolder of the run."""
        behind = name.resolve()
        is_in_a_run = behind.name.startswith("step-") and behind.parent in name.parents
        return behind.parent if is_in_a_run else name.parent

    def _await_commit(self, checkpointer: Checkpointer, step: int, request: SaveRequest) -> None:
        try:
            checkpointer.wait()
        except Exception as error:
            # If another exception is ending the job, it may never come to `wait`.
            _log.error("saving %s failed: %s", request.names[0], error)
            raise
        if request.run in self._latest:
            self._latest[request.run] = checkpointer.path(step)
