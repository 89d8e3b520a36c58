"""Uses PyTorch's Gloo as the engine of a host group that spans machines.

The class implements `Engine` in engine.h. C++ calls it, with memory that lives until the operation
ends.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.torch import _compat
from headrace.torch._memory import DTYPES

# A poll waits briefly. It returns the call's peer if the call is done, and otherwise None.
Poll = Callable[[], int | None]

_POLL_INTERVAL = timedelta(milliseconds=40)
_UNUSED_TAG = 2**31 - 1


class Gloo:
    name = "Gloo"

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._rank, self._size = rank, size
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, _gloo_timeout(timeout))
        self._waiters: set[threading.Thread] = set()

    def reduces(self, dtype: str, reduction: str) -> bool:
        """Whether Gloo does this reduction correctly.

        It rounds narrow floats at every hop, and its comparisons lose NaNs.
        """
        if dtype in {"F32", "F64"}:
            return reduction in {"sum", "product"}
        return dtype in {"U8", "I8", "I32", "I64"} and reduction != "avg"

    def start(
        self,
        operation: str,
        source: memoryview | None,
        target: memoryview | None,
        *,
        dtype: str,
        reduction: str,
        peer: int,
        tag: int,
        shares: tuple[list[int], list[int]],
        timeout: float,
    ) -> Poll:
        group, limit = self._group, _gloo_timeout(timeout)
        given, wanted = _tensor_of(source), _tensor_of(target)
        if operation == "send":
            return self._await_message(group.send([given], peer, tag), peer, limit)
        if operation == "receive":
            work = (
                group.recv_anysource([wanted], tag) if peer < 0 else group.recv([wanted], peer, tag)
            )
            return self._await_message(work, peer, limit)

        if operation == "broadcast":
            options = _options(dist.BroadcastOptions, limit, rootRank=peer)
            return _poll(group.broadcast([given if peer == self._rank else wanted], options))
        if operation == "all_gather":
            options = _options(_compat.AllgatherOptions, limit)
            return _poll(group.allgather([list(wanted.chunk(self._size))], [given], options))
        if shares[0]:
            options = _options(dist.AllToAllOptions, limit)
            return _poll(group.alltoall_base(wanted, given, shares[1], shares[0], options))

        # Gloo reduces in place on every rank.
        total = (
            wanted
            if given.data_ptr() == wanted.data_ptr() and operation != "reduce_scatter"
            else given.clone()
        ).view(DTYPES[dtype])
        op = getattr(dist.ReduceOp, reduction.upper())
        if operation == "reduce":
            return _poll(
                group.reduce(
                    [total], _options(dist.ReduceOptions, limit, reduceOp=op, rootRank=peer)
                )
            )
        work = group.allreduce([total], _options(dist.AllreduceOptions, limit, reduceOp=op))
        if operation == "all_reduce":
            return _poll(work)
        return _poll(
            work, lambda: wanted.copy_(total.view(torch.uint8).chunk(self._size)[self._rank])
        )

    def abort(self) -> None:
        """Ends all work on both sides, through a receive whose timeout closes every connection."""
        for peer in set(range(self._size)) - {self._rank}:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                    timedelta(milliseconds=1)
                )
        for waiter in list(self._waiters):
            waiter.join(timeout=1)

    def _await_message(self, work: Any, peer: int, limit: timedelta) -> Poll:
        """Waits on a thread, since a wait for a message that times out closes the connections."""
        failures: list[RuntimeError] = []
        ended = threading.Event()

        def wait() -> None:
            try:
                work.wait(limit)
            except RuntimeError as error:
                failures.append(error)
            ended.set()

        def poll() -> int | None:
            if not ended.wait(_POLL_INTERVAL.total_seconds()):
                return None
            self._waiters.discard(waiter)
            if failures:
                raise failures[0]
            return int(_compat.source_rank_getter(work)()) if peer < 0 else peer

        waiter = threading.Thread(target=wait, name="hr-gloo", daemon=True)
        waiter.start()
        self._waiters.add(waiter)
        return poll


def _gloo_timeout(timeout: float) -> timedelta:
    """Returns a longer timeout for Gloo. Ours must expire first, since it names the late rank."""
    return timedelta(seconds=min(timeout, 1e6) + 10)


def _tensor_of(memory: memoryview | None) -> Tensor:
    if memory is None:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(memory, dtype=torch.uint8)


def _options(kind: type, timeout: timedelta, **fields: Any) -> Any:
    options = kind()
    for name, value in {"timeout": timeout, **fields}.items():
        setattr(options, name, value)
    return options


def _poll(work: Any, finish: Callable[[], object] | None = None) -> Poll:
    def poll() -> int | None:
        # Either the work is not done, or the next wait raises again.
        with contextlib.suppress(RuntimeError):
            work.wait(_POLL_INTERVAL)
        if not work.is_completed():
            return None
        work.wait()
        if finish:
            finish()
        return 0

    return poll
