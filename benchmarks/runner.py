"""Runs one row in a process of its own, so that its crash or hang costs no other row."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from benchmarks.figure import Figure
from benchmarks.rows import GPU, WIDE, Row
from benchmarks.settings import Settings


class RowError(Exception):
    pass


class _OtherPython:
    """Like a `multiprocessing` process, whose own children would get this Python's packages."""

    def __init__(self, python: Path, arguments: tuple[Any, ...], figures: Connection) -> None:
        descriptor = figures.fileno()
        self._process = subprocess.Popen(
            [python, "-m", __name__, str(descriptor)],
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            cwd=Path(__file__).parents[1],
        )
        self.pid = self._process.pid
        self.kill = self._process.kill
        assert self._process.stdin is not None
        with self._process.stdin as pipe:
            pickle.dump(arguments, pipe)

    @property
    def exitcode(self) -> int | None:
        return self._process.returncode

    def join(self, timeout: float | None = None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)


def _start(
    row: Row, settings: Settings, kill_at: float, sender: Connection, paddle: Path
) -> BaseProcess | _OtherPython:
    if row.needs_paddle:
        if not paddle.exists():
            raise RowError(f"there is no {paddle}; make bench sets it up, or pass --paddle")
        settings = replace(settings, directory=settings.directory.absolute())
        return _OtherPython(paddle.absolute(), (row, settings, kill_at), sender)
    # Short rows share the imports, as do a GPU's, whose time is scarce. The server never touches
    # the device.
    shares_imports = row in (GPU | WIDE).values()
    context: Any = multiprocessing.get_context("forkserver" if shares_imports else "spawn")
    context.set_forkserver_preload(["torch", "benchmarks.runner"])
    child: BaseProcess = context.Process(target=_measure, args=(row, settings, kill_at, sender))
    child.start()
    return child


def run(row: Row, settings: Settings, kill_at: float, paddle: Path) -> Iterator[Figure]:
    """`paddle` is the Python for the rows that need Paddle."""
    figures, sender = multiprocessing.Pipe(duplex=False)
    child = _start(row, settings, kill_at, sender, paddle)
    sender.close()
    assert child.pid is not None
    try:
        while figures.poll(max(0, kill_at - time.monotonic())):
            if isinstance(message := figures.recv(), Figure):
                yield message
                continue
            child.join(timeout=5)
            if message is None:
                return
            raise RowError(message)
        raise RowError("stopped at its time limit")
    except EOFError:
        child.join()
        raise RowError(f"its process ended with status {child.exitcode}") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()
        child.join()


def _measure(row: Row, settings: Settings, kill_at: float, figures: Connection) -> None:
    os.setpgid(0, 0)  # so that the processes that a row starts end with it
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(1, kill_at - time.monotonic() - 0.5))  # where it is stuck
    try:
        for figure in pkgutil.resolve_name(row.function)(settings):
            figures.send(figure)
    except Exception as error:
        figures.send(f"{type(error).__name__}: {error}")
        raise
    figures.send(None)


if __name__ == "__main__":
    given_row, given_settings, given_limit = pickle.load(sys.stdin.buffer)
    _measure(given_row, given_settings, given_limit, Connection(int(sys.argv[1]), readable=False))
