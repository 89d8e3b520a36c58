"""headrace and its peers, behind one interface.

Each does the same job: it makes the checkpoint durable, and only then deletes the one before.
Where a peer leaves a sync or the deletion to its user, we do it on a background thread.
"""

import shutil
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

import headrace as hr
from benchmarks.disk import fsync


class Trainable(Protocol):
    """A training job, in any framework."""

    state: dict[str, Any]

    @property
    def leads(self) -> bool:
        """Whether this is the rank that deletes checkpoints."""

    def barrier(self) -> None: ...

    def backward(self) -> Any:
        """Forward and backward. Gives the loss."""

    def update(self) -> None: ...


J = TypeVar("J", bound=Trainable)


class Saver:
    """Saves nothing, and so is the control: what it seems to cost is the method's error."""

    name = "no saves (control)"

    def __init__(self, job: Trainable, directory: Path) -> None:
        self.job = job
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def restore(self) -> None:
        """Does what a job does at its start, when there is no checkpoint yet."""

    def save(self, step: int) -> None:
        """Starts a save. Called only when the last is durable."""

    def durable(self) -> bool:
        return True

    def fence(self) -> AbstractContextManager[object]:
        """Goes around the optimizer step."""
        return nullcontext()

    def idle(self) -> bool:
        """Whether the last save is durable and the one before is gone."""
        return True

    def finish(self) -> None:
        """Raises any failure, and leaves the file system no work for later."""
        fsync(self.directory)

    def close(self) -> None:
        self.finish()
        self.job.barrier()
        if self.job.leads:
            shutil.rmtree(self.directory)
        fsync(self.directory.parent)


class Headrace(Saver):
    name = "headrace"

    def __init__(
        self,
        job: Trainable,
        directory: Path,
        snapshot: Literal["auto", "fenced"] = "auto",
        url: str = "",
        *,
        incremental: bool = False,
    ) -> None:
        super().__init__(job, directory)
        self._checkpointer = hr.Checkpointer(
            url or directory, keep=1, snapshot=snapshot, incremental=incremental
        )
        self._watcher = ThreadPoolExecutor(max_workers=1)
        self._drained: Future[None] | None = None

    def state(self) -> dict[str, Any]:
        return self.job.state

    def restore(self) -> None:
        self._checkpointer.restore(self.job.state)

    def save(self, step: int) -> None:
        self.latest = self._checkpointer.save(step, self.state())
        self._drained = None

    def durable(self) -> bool:
        return self._checkpointer.ready()

    def idle(self) -> bool:
        if not self.durable():
            return False
        # Only `wait` tells when the old checkpoint is gone, and it blocks.
        self._drained = self._drained or self._watcher.submit(self._checkpointer.wait)
        return bool(futures.wait([self._drained], timeout=0.001).done)

    def finish(self) -> None:
        if self._drained is not None:
            self._drained.result()
        super().finish()

    def close(self) -> None:
        self._watcher.shutdown()
        self._checkpointer.close()
        super().close()


class Peer(Saver, Generic[J]):
    job: J

    def __init__(self, job: J, directory: Path) -> None:
        super().__init__(job, directory)
        self._background = ThreadPoolExecutor(max_workers=1)
        self._newest: Path | None = None
        self._synced: Future[None] | None = None
        self._unchecked: list[Future[None]] = []

    def write(self, folder: Path, state: dict[str, Any]) -> Callable[[], object]:
        """Starts the peer's save, and gives a function that waits for its end."""
        raise NotImplementedError

    def save(self, step: int) -> None:
        self.start(step, {key: part.state_dict() for key, part in self.job.state.items()})

    def start(self, step: int, state: dict[str, Any]) -> None:
        folder = self.directory / f"step-{step}"
        wait = self.write(folder, state)
        self._synced = self._background.submit(self.sync, wait, folder)
        self._unchecked.append(self._synced)
        if self._newest is not None and self.job.leads:
            self._unchecked.append(self._background.submit(self.delete, self._newest))
        self._newest = folder

    def sync(self, wait: Callable[[], object], folder: Path) -> None:
        wait()
        for path in [*folder.rglob("*"), folder, self.directory]:
            fsync(path)

    def delete(self, folder: Path) -> None:
        shutil.rmtree(folder)

    def durable(self) -> bool:
        return self._synced is None or self._synced.done()

    def idle(self) -> bool:
        return all(future.done() for future in self._unchecked)

    def finish(self) -> None:
        while self._unchecked:
            self._unchecked.pop(0).result()
        super().finish()

    def close(self) -> None:
        self._background.shutdown()
        super().close()
