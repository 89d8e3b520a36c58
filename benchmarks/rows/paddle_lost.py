"""Training time lost for each checkpoint of GPT-2 124M with AdamW, in Paddle."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

import paddle

from benchmarks.contest import Contest
from benchmarks.disk import CORES, fsync
from benchmarks.figure import Figure, Target
from benchmarks.paddle_job import PaddleJob
from benchmarks.saver import Headrace, Peer, Saver
from benchmarks.settings import Settings


class PaddleSave(Peer[PaddleJob]):
    name = "paddle.save"

    def write(self, folder: Path, state: dict[str, Any]) -> Callable[[], object]:
        partial = folder / "state.partial"
        paddle.save(state, str(partial))
        fsync(partial)
        partial.rename(folder / "state.pdparams")
        return lambda: None

    def durable(self) -> bool:
        return True


class AsyncSave(Peer[PaddleJob]):
    """On the CPU it takes no snapshot, so what it writes may be a mixture of steps."""

    name = "paddle.async_save"

    def write(self, folder: Path, state: dict[str, Any]) -> Callable[[], object]:
        path = folder / "state.pdparams"
        paddle.async_save(state, str(path))

        def wait() -> None:
            paddle.clear_async_save_task_queue()
            path.stat()  # its thread reports no failure

        return wait


class AwaitedAsyncSave(AsyncSave):
    """The next update waits for the write, which makes the checkpoint that of one step."""

    name = "paddle.async_save, awaited"

    def __init__(self, job: PaddleJob, directory: Path) -> None:
        super().__init__(job, directory)
        self._waiter = ThreadPoolExecutor(max_workers=1)
        self._written: Future[object] | None = None

    def write(self, folder: Path, state: dict[str, Any]) -> Callable[[], object]:
        self._written = self._waiter.submit(super().write(folder, state))
        return self._written.result

    def fence(self) -> AbstractContextManager[object]:
        if self._written is not None:
            self._written.result()
        return nullcontext()

    def close(self) -> None:
        super().close()
        self._waiter.shutdown()


TARGETS: dict[type[Peer[PaddleJob]], Target | None] = {
    PaddleSave: ("<=", 0.25),
    AsyncSave: ("<", 1),
    AwaitedAsyncSave: None,
}


def measure(settings: Settings) -> Iterator[Figure]:
    job = PaddleJob(tiny=settings.tiny)
    label = f"Paddle, 1 of {CORES} cores computing"

    kinds: list[type[Saver]] = [Headrace, Saver, *TARGETS]
    with ExitStack() as stack:
        ours, control, *peers = (
            stack.enter_context(closing(kind(job, settings.directory / kind.__name__)))
            for kind in kinds
        )
        contest = Contest(label, job, ours, [control, *peers])
        yield from contest.first_saves([ours, *peers])
        for index in settings.each_round():
            contest.play([ours, peers[0], control, ours, *peers[1:]], index)

    yield from contest.results()
    yield from map(contest.ratio, peers, TARGETS.values())
