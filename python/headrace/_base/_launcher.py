"""Connects a process to its job's store, given only the variables that a launcher has set.

A rank's child processes inherit those variables, and so does the real worker behind a wrapper. A
process is a child if one of its ancestors is the same rank (see rank_owner.h). An ancestor that has
not called yet may be either a rank or a wrapper. So each process counts such ancestors, which gives
its depth, and goes on only when every rank has a process at that depth in the store. Wrappers are
the same on all ranks, so their workers meet at once. The child of one rank meets nobody, and leaves
when its parent calls, or when it has seen for a while that other ranks are less deep.
"""

import dataclasses
import functools
import math
import os
import socket
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from headrace import _native
from headrace._base._errors import RankError, UsageError

TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PADDLE_VARIABLES = ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ENDPOINTS")

_ANCESTOR_CHECK_SECONDS = 0.1
_LONGEST_SLEEP_SECONDS = 0.05
# A rank has this long to take its port back from a child, which leaves once it sees the claim.
_PORT_RELEASE_SECONDS = 3.0
# A process whose ancestor is another rank, as under Lightning, is deeper than the rest until that
# ancestor calls. It has this long to do so after the first of the others.
_ANCESTOR_CALL_SECONDS = 10.0


class LauncherEnv(NamedTuple):
    """This process's place in its job, and the address of the job's store."""

    rank: int
    size: int
    server: int | None  # the rank that serves the store, unless the launcher does
    host: str
    port: int


def torchrun_env() -> LauncherEnv | None:
    """Reads torchrun's variables. Returns None unless all are set."""
    rank, size, host, port = (os.environ.get(name, "") for name in TORCHRUN_VARIABLES)
    server = None if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else 0
    try:
        is_set = rank and size and host and port
        return LauncherEnv(int(rank), int(size), server, host, int(port)) if is_set else None
    except ValueError as error:
        raise invalid_variables() from error


def paddle_env() -> LauncherEnv | None:
    """Reads the variables of Paddle's launcher. Returns None unless all are set."""
    rank, size, listed = (os.environ.get(name, "") for name in _PADDLE_VARIABLES)
    # Each rank is given a free port. Paddle's own store takes the first, unless it has another.
    endpoints = listed.split(",")
    server = int(len(endpoints) > 1 and os.environ.get("PADDLE_MASTER", "") in {"", endpoints[0]})
    host, _, port = endpoints[server].rpartition(":")
    try:
        is_set = rank and size and listed
        return LauncherEnv(int(rank), int(size), server, host, int(port)) if is_set else None
    except ValueError as error:
        raise invalid_variables() from error


def invalid_variables() -> UsageError:
    names = (*_PADDLE_VARIABLES, *TORCHRUN_VARIABLES)
    values = ", ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
    return UsageError(f"the launcher's variables do not give a valid rank, size and port: {values}")


def declares_ranks(*, paddle: bool) -> bool:
    """Whether the variables of Paddle's launcher, or else torchrun's, give more than one rank."""
    return os.environ.get("PADDLE_TRAINERS_NUM" if paddle else "WORLD_SIZE", "") not in {"", "1"}


class Store(Protocol):
    """The part of a framework's key-value store that the rendezvous needs."""

    def add(self, key: str, amount: int, /) -> int:
        """Adds to a counter, and returns it. Raises `RuntimeError` if the server has gone."""


S = TypeVar("S", bound=Store)


class NotARankError(UsageError):
    """This process only inherited the launcher's variables from a rank, which is its ancestor."""

    def __init__(self, parent: int | None = None) -> None:
        super().__init__(
            f"this process is not one of the job's ranks: it has inherited its rank from "
            f"{f'process {parent}' if parent else 'a parent process'}, which keeps it"
        )


def refuse_child() -> int:
    """Raises if an ancestor is this rank, and otherwise returns the depth of this process."""
    owner, depth = _native.find_rank_ancestors()
    if owner is not None:
        raise NotARankError(owner)
    return depth


@dataclasses.dataclass
class Connection(Generic[S]):
    """The connection of this process to a job's store."""

    job: LauncherEnv
    store: S | None = None
    depth: int | None = None  # set once every rank has come

    def connect(self, open_store: Callable[[], S], timeout: float, *, all_ranks: bool) -> S:
        """Blocks until the store answers, and with `all_ranks` until every rank has come too.

        `open_store` may raise `UsageError` if the port is taken.
        """
        if self.store is None or (all_ranks and self.depth is None):
            try:
                self._await(open_store, timeout, all_ranks)
            except NotARankError:
                self.store = None  # it may be serving on the port that its parent needs
                raise
        assert self.store is not None
        return self.store

    def _await(self, open_store: Callable[[], S], timeout: float, all_ranks: bool) -> None:
        job, notice, start = self.job, _native.WaitNotice(), time.monotonic()
        depth, checked = refuse_child(), 0.0
        _native.claim_rank()
        counted: list[int] = []  # the depths at which this process has been counted
        outranked = math.inf  # when another rank was first seen at a smaller depth
        while True:
            waited, absent = time.monotonic() - start, []
            if depth > 0 and waited - checked >= _ANCESTOR_CHECK_SECONDS:
                depth, checked = refuse_child(), waited
            is_due = notice.is_due(waited)
            try:
                if self.store is None and (job.server == job.rank or _is_listening(job)):
                    self.store, counted = open_store(), []
                if self.store is not None:
                    if not all_ranks or self._have_all_come(self.store, depth, counted):
                        return
                    if not any(self.store.add(_count_key(each), 0) for each in range(depth)):
                        outranked = math.inf
                    elif waited - (outranked := min(outranked, waited)) >= _ANCESTOR_CALL_SECONDS:
                        raise NotARankError
                    if is_due or waited >= timeout:
                        absent = _absent(self.store, job, depth)
            except NotARankError:
                raise
            except UsageError:
                if waited >= min(timeout, _PORT_RELEASE_SECONDS):
                    raise
            except RuntimeError:
                self.store = None  # a child was serving it, and has left

            reason = ""
            if self.store is None:
                absent = [] if job.server in {None, job.rank} else [job.server or 0]
                reason = f"Nothing answers at {job.host}:{job.port}."
            if waited >= timeout:
                raise RankError(
                    f"{_native.name_ranks(absent, job.size)} did not join the group before the "
                    f"timeout of {timeout:g} s"
                    + (f": nothing answers at {job.host}:{job.port}" if reason else ""),
                    absent,
                )
            if is_due:
                notice.print(job.rank, job.size, absent, "the job's rendezvous", timeout, reason)
            time.sleep(min(waited / 8 + 0.001, _LONGEST_SLEEP_SECONDS))

    def _have_all_come(self, store: S, depth: int, counted: list[int]) -> bool:
        """Counts this process at `depth`, and says whether every rank has been counted too."""
        if depth not in counted:
            counted.append(depth)
            if store.add(f"{_count_key(depth)}/{self.job.rank}", 1) == 1:
                store.add(_count_key(depth), 1)
        # The others may have gone ahead at a depth that this process had earlier.
        complete = (each for each in counted if store.add(_count_key(each), 0) >= self.job.size)
        self.depth = next(complete, None)
        return self.depth is not None


def connection_to(job: LauncherEnv, kind: type[S]) -> Connection[S]:
    """Returns this process's one connection to the store, whose server outlives any group."""
    return _connection(os.getpid(), job, kind.__module__)


@functools.cache
def _connection(_pid: int, job: LauncherEnv, _framework: str) -> Connection[Any]:
    return Connection(job)


def _count_key(depth: int) -> str:
    return f"headrace/launcher/{depth}"


def _absent(store: Store, job: LauncherEnv, depth: int) -> list[int]:
    return [rank for rank in range(job.size) if not store.add(f"{_count_key(depth)}/{rank}", 0)]


def _is_listening(job: LauncherEnv) -> bool:
    """Probes the store's port. A framework's client would block in silence, and ignore Ctrl-C."""
    try:
        socket.create_connection((job.host, job.port), timeout=5).close()
    except OSError:
        return False
    return True
