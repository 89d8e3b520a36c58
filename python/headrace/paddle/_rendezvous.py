"""Forms groups through a Paddle TCP store, under Paddle's launcher or torchrun's variables.

We open our own store. Paddle's global one ends the process if a rank is late, and its single
connection cannot be shared with another thread.
"""

import threading
from collections.abc import Sequence
from typing import Any

from headrace import _native
from headrace._base import _launcher
from headrace._base._errors import UsageError
from headrace._base._launcher import LauncherEnv, connection_to
from headrace.paddle._compat import core


def job() -> LauncherEnv | None:
    """Returns the launcher's settings, or None if no launcher has started this process."""
    found = _launcher.paddle_env() or _launcher.torchrun_env()
    if found and found.server is None:  # torchrun serves a store of PyTorch's kind on that port.
        return found._replace(server=0, port=found.port + 1)
    return found


def required_job() -> LauncherEnv:
    if (found := job()) is None:
        raise UsageError(
            "there are no ranks to join: start the job with python -m paddle.distributed.launch, "
            f"or set {', '.join(_launcher.TORCHRUN_VARIABLES)}"
        )
    if not 0 <= found.rank < found.size:
        raise UsageError(
            f"there is no rank {found.rank} in a job of {found.size}; check the environment"
        )
    return found


def join(_place: None, timeout: float) -> _native.Group:
    return join_among(None, "job", timeout)


def join_to_save(timeout: float) -> _native.Group | None:
    found = job()
    return join_among(None, "checkpointer", timeout) if found and found.size > 1 else None


def join_among(ranks: Sequence[int] | None, prefix: str, timeout: float) -> _native.Group:
    """Forms a group of `ranks`, or of the whole job. Concurrent groups need different prefixes."""
    found = required_job()
    members = list(range(found.size) if ranks is None else ranks)
    store = store_of(found, timeout, all_ranks=ranks is None)
    if ranks is None:
        # If every rank has a child that calls, their groups stay apart from their parents'.
        prefix += f"/depth-{connection_to(found, _Store).depth}"
    rendezvous = _Rendezvous(store, prefix)
    return _native.Group(rendezvous, members.index(found.rank), len(members), timeout, members)


def store_of(job: LauncherEnv, timeout: float, *, all_ranks: bool = False) -> "_Store":
    return connection_to(job, _Store).connect(lambda: _Store(job), timeout, all_ranks=all_ranks)


class _Store:
    def __init__(self, job: LauncherEnv) -> None:
        self._lock = threading.Lock()
        try:
            # With a worker count of zero, the store does not wait for other ranks.
            self._store = core.TCPStore(job.host, job.port, job.rank == job.server, 0)
        except (OSError, ValueError, RuntimeError) as error:
            raise UsageError(f"cannot open a store at {job.host}:{job.port}: {error}") from error

    def call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            try:
                return getattr(self._store, method)(*arguments)
            except (OSError, ValueError) as error:  # The runtime expects a RuntimeError.
                raise RuntimeError("the rank that serves the job's store has gone") from error

    def add(self, key: str, amount: int, /) -> int:
        return int(self.call("add", key, amount))


class _Rendezvous:
    """Implements `Rendezvous` in rendezvous.h."""

    def __init__(self, store: _Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix

    def post(self, key: str, value: str) -> None:
        self._store.call("set", f"{self._prefix}/{key}", value)
        self._store.call("add", f"posts/{self._prefix}/{key}", 1)

    def read(self, key: str) -> str | None:
        # `get` waits for a key, and only a counter can be read without waiting.
        if self._store.call("add", f"posts/{self._prefix}/{key}", 0) == 0:
            return None
        return str(self._store.call("get", f"{self._prefix}/{key}").decode())

    def network(self, _ranks: list[int], _name: str) -> Any:
        """Always raises. Paddle's Gloo cannot abort a call, so a dead rank would hang the job."""
        raise RuntimeError(
            "these ranks cannot share memory, and between machines a group needs PyTorch's Gloo: "
            'install torch, and call torch.distributed.init_process_group("gloo") first'
        )
