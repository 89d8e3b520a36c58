"""Translates Lightning's saves, links and removals into calls of checkpointers."""

import itertools
import logging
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
    # The stock sharded checkpoints that it replaces. They are folders, and go after the commit.
    stock: list[Path] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    on_commit: Callable[[], None] = lambda: None  # This runs on the training thread.


class CheckpointerPool:
    """Keeps a checkpointer for each run folder, with one save in flight at a time.

    `sharded` is the strategy of a job whose ranks save together. Each of them makes every call.
    """

    def __init__(self, remove_other: Callable[[Path], None], sharded: Any = None) -> None:
        self._sharded = sharded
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
        ranks = self._sharded.world_size if self._sharded else 1
        _staging.reserve_for(state, self._checkpointer(run)._native, ranks)

    def save(self, request: SaveRequest, step: int, state: dict[str, Any]) -> None:
        self.wait()
        for run in sorted(self._open.keys() - self.options.keys() - {request.run}):
            self._open.pop(run).close()
        checkpointer = self._checkpointer(request.run)
        free = self._decide(lambda: _make_room(checkpointer, step, request))
        files = SaveFiles(
            _links.names_file(request.run, request.names),
            aliases=request.names,
            removed_aliases=[each for each in request.obsolete if each not in request.stock],
        )
        checkpointer._save(free, state, request.metrics, lambda: files)
        thread = ThreadPoolExecutor(1, "headrace-links")
        self._in_flight = thread.submit(self._await_commit, checkpointer, free, request), request
        thread.shutdown(wait=False)

    def link(self, name: Path, existing: Path) -> None:
        self.wait()
        target = existing.resolve(strict=True)
        if run := self._decide(lambda: name.resolve() != target and self._run_of(name)):
            self._checkpointer(run)._native.update_aliases([name], [], target)

    def remove(self, name: Path) -> None:
        self.wait()
        if run := self._decide(lambda: _is_ours(name) and self._run_of(name)):
            self._checkpointer(run)._native.update_aliases([], [name], name)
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
            for folder in request.stock:
                self._remove_other(folder)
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

    def _decide(self, decision: Callable[[], Any]) -> Any:
        """Returns rank 0's decision, since the ranks may see the folder at different moments."""
        if self._sharded is None:
            return decision()
        return self._sharded.broadcast(decision() if self._sharded.is_global_zero else None)

    def _checkpointer(self, run: Path) -> Checkpointer:
        if run not in self._open:
            options = self.options.get(run, {})
            distributed = None if self._sharded else False
            self._open[run] = Checkpointer(run, distributed=distributed, overwrite=True, **options)
            if self._sharded:
                self._open[run].ready()  # This joins the ranks, after which only rank 0 links.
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


def _is_ours(name: Path) -> bool:
    return name.is_symlink() or _native.Aliases(name.parent).is_copy(name)


def _make_room(checkpointer: Checkpointer, step: int, request: SaveRequest) -> int:
    """Moves stock folders out of the way of the new links, and returns the step to save as."""
    for name in {*request.names, *request.obsolete}:
        if _links.is_stock_folder(name) and not name.is_symlink():
            # A link cannot replace a folder atomically, but this name counts as "last" too.
            aside = name.with_suffix(f".replaced{name.suffix}")
            request.stock.append(name.rename(aside) if name in request.names else name)
    # Other names may lead to an earlier save of this step, so that is never replaced.
    folders = ((number, checkpointer.path(number)) for number in itertools.count(step))
    with _native.CachedLookups():
        return next(number for number, each in folders if not (each.is_symlink() or each.exists()))
