"""Takes each checkpoint from the call to its `checkpoint-N` folder, one at a time."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._checkpointer import Checkpointer
from headrace._history import Resume
from headrace._preemption import termination_delayed
from headrace._task import Task
from headrace.transformers._folders import folder_of
from headrace.transformers._index import index_files
from headrace.transformers._output import Output, staging_in
from headrace.transformers._ranks import from_each_rank
from headrace.transformers._signposts import signposts


class Writer:
    """Every rank makes one, and calls all but `close` together with the others."""

    def __init__(
        self,
        run: Path,
        rank: int,
        ranks: int,
        limit: int | None,
        options: Mapping[str, Any],
        resume: Resume | None,
    ) -> None:
        self.run = run
        self.resume = resume  # on rank 0, what the next checkpoint continues
        self._unseen: Path | None = None  # the latest checkpoint, until this rank has seen it
        self._ranks = ranks
        self._limit = limit if limit and limit > 0 else None
        self._output: Output | None = None  # on rank 0
        self._in_flight: Future[None] | None = None

        def hold_output() -> None:
            if rank == 0:
                self._output = stack.enter_context(closing(Output(run, resume)))

        with ExitStack() as stack:
            from_each_rank(ranks, hold_output)
            self._checkpointer = stack.enter_context(
                Checkpointer(staging_in(run), distributed=ranks > 1, overwrite=True, **options)
            )
            if self._output:
                history = resume.history if resume else []
                self._checkpointer._native.continue_from(history, self._output.newest)
            self._background = stack.enter_context(ThreadPoolExecutor(1, "headrace-publisher"))
            self._resources = stack.pop_all()

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        metrics: Mapping[str, float],
        describe: Callable[[Path], dict[str, bytes]],
        best: Path | None,
    ) -> None:
        """`describe` runs on rank 0 with an empty folder, and gives the files beside the state."""
        files: dict[str, bytes] = {}

        def prepare() -> None:
            self._wait_here()
            if self._output:
                with self._output.scratch() as folder:
                    files.update(describe(folder))

        from_each_rank(self._ranks, prepare)
        # A manifest has no names for files in subfolders.
        unlisted = {name: files.pop(name) for name in list(files) if "/" in name}
        if "optimizer" in state:
            unlisted |= signposts()  # which the user may delete
        with termination_delayed(lambda: self._in_flight):
            task = self._checkpointer.save(step, state, metrics, files)
            self._in_flight = self._background.submit(self._finish, task, step, unlisted, best)
        self._unseen = None if self._output else folder_of(self.run, step)

    def ready(self) -> bool:
        """True when a save would not wait for storage, on any rank."""
        return all(
            from_each_rank(self._ranks, lambda: self._in_flight is None or self._in_flight.done())
        )

    def wait(self) -> None:
        """Blocks until the checkpoint is in place and old ones are gone, and raises any failure."""
        from_each_rank(self._ranks, self._wait_here)
        if unseen := self._unseen:
            self._unseen = None
            _native.await_name(unseen)

    def keep_only(self, folder: Path) -> None:
        def delete_others() -> None:
            if self._output and folder.is_dir():
                self._output.rotate(0, {folder})

        self.wait()
        from_each_rank(self._ranks, delete_others)

    def close(self) -> None:
        with self._resources:
            self._wait_here()

    def _wait_here(self) -> None:
        if in_flight := self._in_flight:
            in_flight.exception()  # Ctrl-C here leaves it to be waited for again
            self._in_flight = None
            in_flight.result()

    def _finish(
        self, task: Task[Path], step: int, unlisted: dict[str, bytes], best: Path | None
    ) -> None:
        staged = task.result()
        self._checkpointer.wait()
        if self._output:
            summary = _native.summary_of(staged)
            self._output.publish(staged, step, unlisted | index_files(staged))
            self.resume = Resume(summary.history, summary.sequence)
            if self._limit:
                self._output.rotate(self._limit, {folder_of(self.run, step), *filter(None, [best])})
