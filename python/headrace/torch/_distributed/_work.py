"""Presents tasks as the `Work` objects and futures of `torch.distributed`."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from headrace._base._errors import WaitTimeoutError
from headrace._distributed._group import Group
from headrace._runtime._task import Task


class FutureCompleter:
    """Completes futures in order on a thread, since DDP waits on a future and not on its `Work`."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._others: list[threading.Thread] = []
        self._process = os.getpid()

    def add(self, job: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            # The caller is a future's callback, which may wait for this job.
            job()
            return
        self._jobs.put(job)
        if self._thread is None:
            self._thread = _started(self._serve)

    def add_unordered(self, job: Callable[[], None]) -> None:
        """Runs `job` on its own thread. A message may take any time, and must not delay others."""
        self._others = [*filter(threading.Thread.is_alive, self._others), _started(job)]

    def close(self) -> None:
        """Joins the threads. One that returned from C++ during interpreter exit would abort."""
        if self._process != os.getpid():
            return
        self._jobs.put(None)
        for thread in (self._thread, *self._others):
            if thread and thread is not threading.current_thread():
                thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job


def _started(job: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=job, name="hr-futures", daemon=True)
    thread.start()
    return thread


class Work(dist.Work):
    """Stands for one call, or for all the calls inside a coalescing manager."""

    def __init__(
        self,
        tasks: Sequence[Task[Any]],
        tensors: list[Tensor],
        group: Group,
        completer: FutureCompleter,
        messages: Sequence[Tensor] = (),
    ) -> None:
        super().__init__()
        self._tasks = tasks
        self._tensors = tensors
        self._messages = messages  # These tensors are sent or received on a device.
        self._group = group
        self._completer = completer
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Blocks. On a device with no timeout, it only makes the current stream wait."""
        if timeout is None or timeout <= timedelta(0):
            self._order_current_stream()
            return True
        try:
            for task in self._tasks:
                task.wait(timeout.total_seconds())
        except WaitTimeoutError as error:
            ranks = ", ".join(map(str, self._group._native.awaited()))
            raise _WorkTimeoutError(
                f"{error}, waiting for rank {ranks}" if ranks else str(error)
            ) from None
        return True

    def _order_current_stream(self) -> None:
        """Makes the current stream wait, and then releases the tensors, as ProcessGroupNCCL does.

        Like that back end, it also makes it safe to free a message that another stream has
        allocated.
        """
        for tensor in self._messages:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        for task in self._tasks:
            task.wait_on()
            task._native.release_tensors()

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(task.done() for task in self._tasks)

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        try:
            for task in filter(Task.done, self._tasks):
                task.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        return self._tensors

    def _source_rank(self) -> int:
        return int(self._tasks[0].result())

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            device = self._tensors[0].device if self._tensors else torch.device("cpu")
            self._future = self._on_device(device) if device.type == "cuda" else self._on_host()
        return self._future

    def _on_device(self, device: torch.device) -> Future[list[Tensor]]:
        """Returns a completed future, whose waiters are ordered after the work on the device."""
        future: Future[list[Tensor]] = Future(devices=[device])
        # A separate stream waits, since waiting on the current one would let the memory be reused.
        stream = _future_stream(device)
        for task in self._tasks:
            task.wait_on(stream)
        with torch.cuda.stream(stream):
            future.set_result(self._tensors)
        return future

    def _on_host(self) -> Future[list[Tensor]]:
        # C++ would take an exception that is set directly for the value, so a callback raises it.
        ended: Future[None] = Future()
        tasks, tensors = self._tasks, self._tensors

        def outcome(_: Future[None]) -> list[Tensor]:
            for task in tasks:
                task.wait()
            return tensors

        def complete() -> None:
            for task in tasks:
                task._native.settle()
            ended.set_result(None)

        future = ended.then(outcome)
        if self.is_completed():
            complete()
        else:
            self._complete_later(complete)
        return future

    def _complete_later(self, complete: Callable[[], None]) -> None:
        self._completer.add(complete)


class FinishedWork(Work):
    """Stands for a synchronous call, which has ended or is on the current stream."""

    def wait(self, timeout: timedelta | None = None) -> bool:  # noqa: ARG002 (PyTorch names it)
        return True


class MessageWork(Work):
    """A message on the host. It may be posted early, so its timeout runs only in `wait`."""

    timeout_seconds: float

    def wait(self, timeout: timedelta | None = None) -> bool:
        return super().wait(timeout or timedelta(seconds=self.timeout_seconds))

    def _complete_later(self, complete: Callable[[], None]) -> None:
        self._completer.add_unordered(complete)


class _WorkTimeoutError(WaitTimeoutError, RuntimeError):
    """A timeout that is also a RuntimeError, as PyTorch's own timeouts are."""


@functools.cache
def _future_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
