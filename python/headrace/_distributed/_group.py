"""`Group`, which runs collectives and point-to-point messages between ranks."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypedDict, Unpack

from headrace import _native
from headrace._base import _exit
from headrace._base._checks import int32, seconds, whole_number
from headrace._base._errors import UsageError
from headrace._framework import _frameworks
from headrace._native import Operation, Pace, Reduction
from headrace._runtime._task import Task

_REDUCTIONS = {each.name: each for each in Reduction} | {"average": Reduction.avg}
_ANY_RANK = -1
_BACKGROUND, _BLOCKING = Pace.background, Pace.blocking

Message = tuple[Any, int] | tuple[Any, int, int]  # a tensor, the peer, and perhaps a tag

_open: "weakref.WeakSet[Group]" = weakref.WeakSet()


class CallOptions(TypedDict, total=False):
    """The keyword arguments that every call of a group takes."""

    blocking: bool  # Whether to return only when done. A host call then runs on this thread.
    stream: Any  # An `hr.Stream` or a framework's stream; by default, the group's own.
    timeout: float | None  # seconds to wait for another rank; by default the group's


class Group:
    """Ranks that call collectives together, all in the same order.

    With no arguments it joins the ranks of this job: those of `torch.distributed` if that has been
    initialized, and otherwise those that torchrun or `paddle.distributed.launch` started. It
    blocks until all have come.

    The calls have the names and arguments of `torch.distributed`, take tensors and arrays with any
    strides, and return a `Task`. `op` is "sum", "product", "min", "max", "avg", "band", "bor" or
    "bxor". Ranks are always numbered within the group.

    Args:
        timeout: Seconds that a call waits for another rank.
        store: A `torch.distributed.Store` to meet through, with `rank` and `size`.
    """

    def __init__(
        self,
        timeout: float = 600,
        *,
        store: Any = None,
        rank: int | None = None,
        size: int | None = None,
    ) -> None:
        given = {"store": store, "rank": rank, "size": size}
        missing = [name for name, value in given.items() if value is None]
        if 0 < len(missing) < len(given):
            raise UsageError(
                f"Group needs all of store, rank and size, or none, but lacks {missing}"
            )
        timeout = seconds("timeout", timeout)
        place = None if store is None else (store, _rank("rank", rank), _rank("size", size))
        self._adopt(_frameworks.launcher(None if store is None else "torch").join(place, timeout))

    @classmethod
    def _of(cls, native: _native.Group) -> Self:
        group = cls.__new__(cls)
        group._adopt(native)
        return group

    def _adopt(self, native: _native.Group) -> None:
        self._native = native
        self._close = weakref.finalize(self, _close, native)
        self._close.atexit = False  # `_close_all` closes it earlier, before tasks are drained.
        _open.add(self)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    @property
    def engine(self) -> str:
        """The engine that carries host tensors: "shared memory" or "Gloo"."""
        return self._native.engine

    def new_group(self, ranks: Iterable[int]) -> Self | None:
        """Returns a group of these ranks, in this order, or None on any other rank.

        Only the listed ranks need to call this.
        """
        native = self._native.subgroup([_rank("a rank", each) for each in ranks])
        return None if native is None else self._of(native)

    def all_reduce(self, tensor: Any, op: Any = "sum", **how: Unpack[CallOptions]) -> Task[Any]:
        """Reduces in place. Here and in `reduce` and `broadcast`, a list goes as one batch."""
        return self._start(Operation.all_reduce, tensor, None, op, **how)

    def reduce(
        self, tensor: Any, dst: int, op: Any = "sum", **how: Unpack[CallOptions]
    ) -> Task[Any]:
        return self._start(Operation.reduce, tensor, None, op, _rank("dst", dst), **how)

    def broadcast(self, tensor: Any, src: int, **how: Unpack[CallOptions]) -> Task[Any]:
        return self._start(Operation.broadcast, tensor, None, peer=_rank("src", src), **how)

    def all_gather(
        self, tensor_list: Sequence[Any], tensor: Any, **how: Unpack[CallOptions]
    ) -> Task[Any]:
        """Gathers every rank's tensor into `tensor_list`. The tensors may differ in size."""
        return self._start(Operation.all_gather, tensor_list, tensor, **how)

    def all_gather_into_tensor(
        self, output: Any, tensor: Any, **how: Unpack[CallOptions]
    ) -> Task[Any]:
        """Gathers every rank's tensor, end to end, into `output`.

        Here and in `reduce_scatter_tensor`, two lists go as one batch.
        """
        return self._start(Operation.all_gather, output, tensor, **how)

    def reduce_scatter(
        self, output: Any, input_list: Sequence[Any], op: Any = "sum", **how: Unpack[CallOptions]
    ) -> Task[Any]:
        return self._start(Operation.reduce_scatter, output, input_list, op, **how)

    def reduce_scatter_tensor(
        self, output: Any, tensor: Any, op: Any = "sum", **how: Unpack[CallOptions]
    ) -> Task[Any]:
        return self._start(Operation.reduce_scatter, output, tensor, op, **how)

    def gather(
        self,
        tensor: Any,
        gather_list: Sequence[Any] | None = None,
        dst: int = 0,
        **how: Unpack[CallOptions],
    ) -> Task[Any]:
        return self._start(Operation.gather, gather_list, tensor, peer=_rank("dst", dst), **how)

    def scatter(
        self,
        tensor: Any,
        scatter_list: Sequence[Any] | None = None,
        src: int = 0,
        **how: Unpack[CallOptions],
    ) -> Task[Any]:
        return self._start(Operation.scatter, tensor, scatter_list, peer=_rank("src", src), **how)

    def all_to_all(
        self, output_list: Sequence[Any], input_list: Sequence[Any], **how: Unpack[CallOptions]
    ) -> Task[Any]:
        return self._start(Operation.all_to_all, output_list, input_list, **how)

    def all_to_all_single(
        self,
        output: Any,
        tensor: Any,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        **how: Unpack[CallOptions],
    ) -> Task[Any]:
        """Exchanges parts along the first axis, which are equal unless their sizes are given."""
        outs = split(output, output_split_sizes, self.size)
        ins = split(tensor, input_split_sizes, self.size)
        return self._start(Operation.all_to_all, outs, ins, **how)._giving(lambda: output)

    def send(self, tensor: Any, dst: int, tag: int = 0, **how: Unpack[CallOptions]) -> Task[None]:
        """Sends a message. The task may end before the message is received."""
        return self._start(
            Operation.send, None, tensor, peer=_rank("dst", dst), tag=_rank("tag", tag), **how
        )

    def recv(
        self, tensor: Any, src: int | None = None, tag: int = 0, **how: Unpack[CallOptions]
    ) -> Task[int]:
        """Receives a message. The task's result is the sender's rank.

        On the host, `src=None` accepts a message from any rank.
        """
        peer, sender = _ANY_RANK if src is None else _rank("src", src), _native.Sender()
        task = self._start(
            Operation.receive, tensor, None, peer=peer, tag=_rank("tag", tag), sender=sender, **how
        )
        return task._giving(lambda: sender.rank)

    def batch_send_recv(
        self, sends: Sequence[Message], recvs: Sequence[Message], **how: Unpack[CallOptions]
    ) -> Task[list[Any]]:
        """Sends and receives messages concurrently. The task's result is the received tensors.

        Each message is `(tensor, peer)` or `(tensor, peer, tag)`.
        """
        (ins, destinations), (outs, sources) = _unzipped(sends), _unzipped(recvs)
        native, device = self._native.start_batch(
            outs, sources, ins, destinations, *_options(**how)
        )
        return Task(native, None, device, device is not None, self, outs)

    def barrier(self, *, stream: Any = None, timeout: float | None = None) -> Task[None]:
        """Blocks until every rank's collectives, and its current stream, have drained."""
        for adapter in _frameworks.training():
            stream = adapter.streams.stream_in_use() if stream is None else stream
        return self._start(Operation.barrier, None, None, stream=stream, timeout=timeout)

    def close(self) -> None:
        """Finishes the calls in flight, giving a late rank five seconds, and leaves the group."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<headrace.Group: rank {self.rank} of {self.size}, {self.engine}>"

    def _start(
        self,
        operation: Operation,
        outs: Any,
        ins: Any,
        op: Any = "sum",
        peer: int = 0,
        tag: int = 0,
        sender: _native.Sender | None = None,
        **how: Unpack[CallOptions],
    ) -> Task[Any]:
        pace, stream, timeout = _options(**how)
        native, device = self._native.start(
            operation, outs, ins, reduction_of(op), peer, tag, pace, stream, timeout, sender
        )
        return Task(native, None, device, device is not None, self, outs)


def split(whole: Any, sizes: Sequence[int] | None, ranks: int) -> list[Any]:
    """Cuts a tensor's first axis into a part for each rank. With no sizes, it stays whole."""
    if sizes is None or len(sizes) == 0:
        return [whole]
    sizes = [whole_number("a split size", size) for size in sizes]
    if len(sizes) != ranks or tuple(whole.shape[:1]) != (sum(sizes),):
        raise UsageError(
            f"the split sizes must be one for each of {ranks} ranks, and add up to the "
            f"first axis of {list(whole.shape)}, but they are {sizes}"
        )
    parts, begin = [], 0
    for size in sizes:
        parts.append(whole[begin : begin + size])
        begin += size
    return parts


def _options(
    *, blocking: bool = False, stream: Any = None, timeout: float | None = None
) -> tuple[Pace, Any, float | None]:
    if timeout is not None:
        timeout = seconds("timeout", timeout, may_be_zero=True)
    return _BLOCKING if blocking else _BACKGROUND, stream, timeout


def _unzipped(messages: Sequence[Message]) -> tuple[list[Any], list[tuple[int, int]]]:
    """Splits messages into their tensors and their `(peer, tag)` pairs."""
    if not all(isinstance(each, tuple | list) and len(each) in {2, 3} for each in messages):
        raise UsageError("each message of a batch must be (tensor, peer) or (tensor, peer, tag)")
    routes = [(_rank("a peer", each[1]), _rank("tag", (*each, 0)[2])) for each in messages]
    return [each[0] for each in messages], routes


def _rank(name: str, value: Any) -> int:
    return int32(name, value, least=0)


def reduction_of(op: Any) -> Reduction:
    """Converts a reduction's name, or one of PyTorch's `ReduceOp`s."""
    name = op if isinstance(op, str) else getattr(getattr(op, "op", op), "name", "")
    try:
        return _REDUCTIONS[str(name).lower()]
    except KeyError:
        raise UsageError(
            f"op must be one of {', '.join(Reduction.__members__)}, not {op!r}"
        ) from None


def _close(native: _native.Group) -> None:
    native.close()
    _native.drop_released()


@_exit.before_draining
def _close_all() -> None:
    """Closes the open groups, so that the exit does not wait for an unanswered call's timeout."""
    for group in list(_open):
        group.close()
