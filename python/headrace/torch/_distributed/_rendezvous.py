"""Forms groups through PyTorch's stores, which torchrun provides."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore

from headrace import _native
from headrace._base import _launcher
from headrace._base._errors import UsageError
from headrace._framework import _frameworks
from headrace.torch import _compat
from headrace.torch._distributed._gloo import Gloo

# A membership is a store, this process's rank and the group's size.
Membership = tuple[Store, int, int]

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_PORT")


def join(
    membership: Membership | None, timeout: float, job_ranks: Sequence[int] = ()
) -> _native.Group:
    """Forms a group. Without a `membership`, it has all ranks of the job."""
    store, rank, size = membership or _job_membership(timeout)
    if not isinstance(store, Store):
        raise UsageError(f"store must be a torch.distributed.Store, not {store!r}")
    return _native.Group(_Rendezvous(store, rank, timeout), rank, size, timeout, job_ranks)


def join_to_save(timeout: float) -> _native.Group | None:
    if dist.is_initialized():
        is_alone = dist.get_world_size() == 1
    else:
        is_alone = not (_launcher.declares_ranks(paddle=False) and _launcher.torchrun_env())
    if is_alone:
        return None
    store, rank, size = _job_membership(timeout)
    # The prefix keeps this group apart from others that ranks may be forming at the same time.
    return join((PrefixStore("checkpointer", store), rank, size), timeout)


def refuse_forked_child() -> None:
    """Raises if `torch.distributed` was initialized before a fork, and so is the parent's."""
    if _frameworks.has_inherited_process_group():
        raise _launcher.NotARankError


def refuse_parents_rank(store: Store, rank: int, size: int) -> None:
    """Raises if a rank's child process tries to join the launcher's store as that rank."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    membership = (rank, size, getattr(store, "port", None))
    if [str(each) for each in membership] == [os.environ.get(name) for name in _RANK_VARIABLES]:
        _launcher.refuse_child()


def _job_membership(timeout: float) -> Membership:
    if dist.is_initialized():
        refuse_forked_child()
        return _compat.default_store(), dist.get_rank(), dist.get_world_size()
    job = _job()
    connection = _launcher.connection_to(job, TCPStore)
    store = connection.connect(lambda: _open_store(job, timeout), timeout, all_ranks=True)
    # If every rank has a child that calls, the children's groups stay apart from their parents'.
    return PrefixStore(f"depth-{connection.depth}", store), job.rank, job.size


def _job() -> _launcher.LauncherEnv:
    if (job := _launcher.torchrun_env()) is None:
        missing = next(name for name in _launcher.TORCHRUN_VARIABLES if not os.environ.get(name))
        raise UsageError(
            f"there are no ranks to join, since {missing} is not set: start the job with "
            "torchrun, or call torch.distributed.init_process_group first"
        )
    if not 0 <= job.rank < job.size or job.port < 0:
        raise _launcher.invalid_variables()
    return job


def _open_store(job: _launcher.LauncherEnv, timeout: float) -> TCPStore:
    serves = job.rank == job.server
    try:
        return TCPStore(
            job.host,
            job.port,
            job.size,
            serves,
            timedelta(seconds=min(timeout, 1e6)),
            wait_for_workers=False,
            multi_tenant=True,  # A later `init_process_group` shares the server.
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
        )
    except RuntimeError as error:
        if not serves:
            raise
        raise UsageError(f"cannot open a store at {job.host}:{job.port}: {error}") from error


class _Rendezvous:
    """Implements `Rendezvous` in rendezvous.h."""

    def __init__(self, store: Store, rank: int, timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._timeout = timeout

    def post(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def network(self, ranks: list[int], name: str) -> Any:
        store = PrefixStore(f"headrace/{name}/gloo", self._store)
        return Gloo(store, ranks.index(self._rank), len(ranks), self._timeout)
