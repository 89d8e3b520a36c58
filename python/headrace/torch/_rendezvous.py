"""Forms groups through PyTorch's stores, which torchrun provides."""

import functools
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from headrace import _native
from headrace._errors import UsageError
from headrace.torch._gloo import Gloo

Place = tuple[Store, int, int]  # a store, and this rank among how many

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def join(place: Place | None, timeout: float, job_ranks: Sequence[int] = ()) -> _native.Group:
    """By default, with all ranks of the job."""
    store, rank, size = place or _place_in_job(timeout)
    if not isinstance(store, Store):
        raise UsageError(f"store must be a torch.distributed.Store, not {store!r}")
    return _native.Group(_Rendezvous(store, rank, timeout), rank, size, timeout, job_ranks)


def join_to_save(timeout: float) -> _native.Group | None:
    ranks = (
        dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE") or 1)
    )
    if ranks == 1 or not (dist.is_initialized() or all(map(os.environ.get, _LAUNCHER_VARIABLES))):
        return None
    store, rank, size = _place_in_job(timeout)
    # Apart, or it could be taken for another group that the other ranks are forming.
    return join((PrefixStore("checkpointer", store), rank, size), timeout)


def timeout_of(process_group: Any) -> float:
    """In seconds. One of ours is its own back end."""
    backend = process_group._get_backend(process_group._device_types[0])
    if backend is process_group:
        return float(process_group._timeout)
    options = getattr(backend, "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout).total_seconds()


def _place_in_job(timeout: float) -> Place:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    if missing := [name for name in _LAUNCHER_VARIABLES if name not in os.environ]:
        raise UsageError(
            f"there are no ranks to join, since {missing[0]} is not set: start the job with "
            "torchrun, or call torch.distributed.init_process_group first"
        )
    return _from_launcher(os.getpid(), timeout)


@functools.cache  # rank 0 may be the store's server, which has to outlive any one group
def _from_launcher(_pid: int, timeout: float) -> Place:
    place: Place = next(rendezvous("env://", timeout=timedelta(seconds=min(timeout, 1e6))))
    return place


class _Rendezvous:
    """See `Rendezvous` in rendezvous.h."""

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
