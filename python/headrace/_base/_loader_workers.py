"""Keeps data loaders' workers alive through a signal that their training process handles.

Workers may start before there is a checkpointer, so importing headrace wraps the two functions by
which `multiprocessing` starts processes. A worker starts with the signals blocked. Once its loader
has installed its own handlers, the worker puts ours above them, and unblocks the signals.
`src/checkpoint/signals/worker_signals.h` says what that handler does.

Workers also depend on helper processes: a fork server, a resource tracker, and PyTorch's manager of
shared memory. Those keep the signals blocked for good, since each ends with its last client.
"""

import contextlib
import functools
import inspect
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from headrace import _native
from headrace._base import _preemption

# Schedulers send these. All are covered, since a later checkpointer may listen for any of them.
_SCHEDULER_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGXCPU}
_HELPER_COMMANDS = ("from multiprocessing.forkserver ", "from multiprocessing.resource_tracker ")

_start_process = BaseProcess.start
_spawn_interpreter = multiprocessing.util.spawnv_passfds
# The children of the fork server inherit these, and have to unblock them.
_blocked_in_helpers: set[int] = set()


def protect_future_workers() -> None:
    BaseProcess.start = _start  # type: ignore[method-assign, assignment]
    multiprocessing.util.spawnv_passfds = _spawn


def _protected_signals() -> list[int]:
    return sorted(map(int, _SCHEDULER_SIGNALS | _preemption.armed_signals()))


@functools.wraps(_spawn_interpreter)
def _spawn(path: Any, args: Any, passfds: Any) -> int:
    if not any(command in str(word) for word in args for command in _HELPER_COMMANDS):
        return _spawn_interpreter(path, args, passfds)
    with _blocked(_protected_signals()) as blocked:
        _blocked_in_helpers.update(blocked)
        return _spawn_interpreter(path, args, passfds)


@functools.wraps(_start_process)
def _start(process: Any) -> None:
    # None stands for the default method. Other libraries' processes may have no such member.
    method = getattr(process, "_start_method", "")
    if method is None:
        method = multiprocessing.get_start_method()
    arguments = _worker_arguments(process)
    if arguments is None:
        if method == "forkserver":
            process._headrace_unblock = _UnblockWhenUnpickled()
        return _start_process(process)

    if method != "fork":
        from multiprocessing import forkserver, resource_tracker

        # Starting the tracker unblocks SIGTERM on this thread, so the helpers have to come first.
        (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    signals = _protected_signals()
    with _blocked(signals) as blocked:
        inherited = sorted(_blocked_in_helpers) if method == "forkserver" else blocked
        init = arguments.arguments["init_fn"]
        arguments.arguments["init_fn"] = _InitWorker(os.getpid(), signals, inherited, init)
        process._args, process._kwargs = arguments.args, arguments.kwargs
        return _start_process(process)


def _worker_arguments(process: Any) -> inspect.BoundArguments | None:
    """Returns the arguments of a data loader's worker, or None for any other process.

    PyTorch, torchdata and Paddle use the same names for the function and its arguments.
    """
    target = getattr(process, "_target", None)
    if target is None or getattr(target, "__name__", None) != "_worker_loop":
        return None
    if not str(target.__module__).startswith(("torch.", "torchdata.", "paddle.")):
        return None
    arguments = inspect.signature(target).bind(*process._args, **process._kwargs)
    return arguments if "init_fn" in arguments.arguments else None


@contextlib.contextmanager
def _blocked(signals: Iterable[int]) -> Iterator[list[int]]:
    """Blocks signals on this thread, and yields those that were not already blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield [number for number in signals if number not in before]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _UnblockWhenUnpickled:
    """Unblocks the signals in a fork server's child that is not a worker.

    Unpickling calls only the standard library, so the child need not import headrace.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # The first child is pickled before the server starts.
        signals = sorted({*_blocked_in_helpers, *_protected_signals()})
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, signals)


@dataclass
class _InitWorker:
    """Replaces a loader's `worker_init_fn`: installs our handlers, and then calls the original."""

    parent: int
    signals: list[int]
    blocked: list[int]
    init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        try:
            _native.follow_parent_at_signals(self.parent, self.signals)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.blocked)
        if self.init is not None:
            self.init(worker)
        torch = sys.modules.get("torch")
        if torch and torch.multiprocessing.get_sharing_strategy() == "file_system":
            with _blocked(self.signals):  # the first shared tensor starts the manager
                torch.empty(1, device="cpu").share_memory_()
