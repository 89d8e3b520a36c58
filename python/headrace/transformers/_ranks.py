"""Shares each rank's result or failure with all ranks, so that none goes on alone."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from headrace import _native
from headrace._base._errors import RankError
from headrace.torch._compat import default_store, timeout_of

T = TypeVar("T")

_CALL = "the Trainer's checkpointing"
_EXPLANATION = (
    "A rank may still be writing the last checkpoint. Every rank has to call train(), and save at "
    "the same steps."
)

_exchanges = itertools.count()


def from_each_rank(ranks: int, work: Callable[[], T]) -> list[T]:
    """Returns every rank's result of `work`. If it raises on one rank, others get `RankError`."""
    if ranks == 1:
        return [work()]
    try:
        value = work()
    except Exception as error:
        _exchange(ranks, (None, f"{type(error).__name__}: {error}"))
        raise
    outcomes = _exchange(ranks, (value, None))
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise RankError(f"rank {rank} failed with {failure}", [rank])
    return [value for value, _ in outcomes]


def _exchange(ranks: int, outcome: Any) -> list[Any]:
    """Gathers every rank's outcome, and says which ranks are late if that takes long."""
    outcomes: list[Any] = [None] * ranks

    def gather() -> None:
        dist.all_gather_object(outcomes, outcome)

    if dist.get_backend() == "headrace":  # which prints its own notices
        _native.call_in_wait_context(_CALL, _EXPLANATION, gather)
        return outcomes

    # The other back ends block this thread, and cannot tell who is late.
    ended = threading.Event()
    watcher = threading.Thread(
        target=_watch, args=(next(_exchanges), ended), name="hr-notice", daemon=True
    )
    watcher.start()
    try:
        gather()
    finally:
        ended.set()
        watcher.join()
    return outcomes


def _watch(number: int, ended: threading.Event) -> None:
    """Tells the store that this rank has come, and names the ranks that have not done so."""
    start, interval = time.monotonic(), min(1.0, _native.wait_notice_delay() / 4)
    if ended.wait(interval):
        return
    rank, size, timeout = dist.get_rank(), dist.get_world_size(), timeout_of(dist.group.WORLD)
    keys = [f"headrace/trainer/{number}/{each}" for each in range(size)]
    store = None
    with contextlib.suppress(RuntimeError):  # the store may have gone with the rank that served it
        # It needs its own connection, since NCCL may be blocked in the shared one.
        store = default_store().clone()
        store.set(keys[rank], "here")

    notice = _native.WaitNotice()
    while not ended.wait(interval):
        if notice.is_due(time.monotonic() - start):
            absent = []
            with contextlib.suppress(RuntimeError):
                absent = [each for each in range(size) if store and not store.check([keys[each]])]
            notice.print(rank, size, absent, _CALL, timeout, _EXPLANATION)
