"""Implements the back end of `init_process_group("headrace")` on top of a `Group`."""

# PyTorch's stubs describe its C++ overloads, which differ from release to release.
# mypy: disable-error-code="override, assignment"

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from headrace import _native
from headrace._base import _exit
from headrace._base._checks import seconds
from headrace._base._errors import RankError, UsageError
from headrace._distributed._group import Group, reduction_of, split
from headrace._native import Operation, Pace, Reduction
from headrace._runtime._task import Task
from headrace.torch import _compat
from headrace.torch._distributed import _rendezvous, _sparse
from headrace.torch._distributed._work import FinishedWork, FutureCompleter, MessageWork, Work

Tensors = list[Tensor]

_REDUCTIONS = {
    op: Reduction[name.lower()]
    for name, op in dist.ReduceOp.RedOpType.__members__.items()
    if name.lower() in Reduction.__members__
}
_UNSET = timedelta(milliseconds=-1)
# An enum's members are slow to look up.
_SUM, _BACKGROUND, _IN_ORDER = Reduction.sum, Pace.background, Pace.in_order
_ALL_REDUCE = Operation.all_reduce
_UNBATCHES = torch.__version__ < "2.14"  # See `_compat.unbatched_messages`.

_open: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()
_our_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, Group]" = weakref.WeakKeyDictionary()


def group_of(process_group: dist.ProcessGroup) -> Group:
    """Returns a `Group` with the same ranks. For another back end, the first call forms it."""
    if isinstance(process_group, ProcessGroup):
        return process_group.group
    if process_group not in _our_groups:
        _rendezvous.refuse_forked_child()
        store = _compat.store_of(process_group)
        timeout = _compat.timeout_of(process_group)
        membership = (store, process_group.rank(), process_group.size())
        ranks = dist.get_process_group_ranks(process_group)
        _our_groups[process_group] = Group._of(_rendezvous.join(membership, timeout, ranks))
    return _our_groups[process_group]


@dataclass
class _CoalescedCalls:
    """The calls inside a coalescing manager. Collectives have started, and messages wait."""

    sends: list[tuple[Tensor, int, int]] = field(default_factory=list)
    recvs: list[tuple[Tensor, int, int]] = field(default_factory=list)
    tasks: list[Task[Any]] = field(default_factory=list)
    tensors: Tensors = field(default_factory=list)


class _DeviceBackend:
    """Presents a group as a device's back end, which, unlike the host's, coalesces messages."""

    supports_coalescing = True

    def __init__(self, group: "ProcessGroup") -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


class ProcessGroup(dist.ProcessGroup):
    """Translates PyTorch's calls for a `Group`.

    Tensors come in lists, outputs first. Without `opts`, a call is asynchronous.
    """

    supports_coalescing = supports_splitting = False

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        _rendezvous.refuse_parents_rank(options.store, rank, size)
        super().__init__(rank, size)
        self._store = options.store
        self._timeout: float = options.timeout.total_seconds()
        self.group = Group._of(
            _rendezvous.join(
                (self._store, rank, size), self._timeout, options.global_ranks_in_group
            )
        )
        self._completer = FutureCompleter()
        # A synchronous call has nothing left to wait for. NCCL's back end gives None for it, which
        # PyTorch's C++ cannot take from Python.
        self._nothing_left = FinishedWork((), [], self.group, self._completer)
        self._coalesced: _CoalescedCalls | None = None
        self._name = self._description = ""
        _open.add(self)

    # Collectives

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Work:
        tensors = _listed(tensors)
        reduction = _prescale(tensors, opts if op is None else op)
        if len(tensors) == 1 and tensors[0].layout is not torch.strided:
            return self._all_reduce_sparse(tensors[0], reduction)
        return self._start(_ALL_REDUCE, tensors, None, opts, reduction)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensors, root = _listed(tensors), opts.rootRank
        given = tensors if root == self.rank() else _copied_if_scaled(tensors, opts)
        reduction = _prescale(given, opts)
        return self._start(Operation.reduce, given, None, opts, reduction, root, results=tensors)

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> Work:
        root = opts if isinstance(opts, int) else getattr(opts, "rootRank", root)
        return self._start(Operation.broadcast, _listed(tensors), None, opts, root=root)

    def allgather(self, outs: Any, tensors: Any, opts: Any = None) -> Work:
        if isinstance(tensors, Tensor):
            outs, tensors = [outs], [tensors]
        return self.allgather_coalesced(list(zip(*outs, strict=True)), tensors, opts)

    def allgather_coalesced(self, outs: Any, tensors: Tensors, opts: Any = None) -> Work:
        by_rank = [tensor for of_rank in outs for tensor in of_rank]
        return self._start(Operation.all_gather, by_rank, tensors, opts)

    def all_gather_single(self, outs: Any, tensors: Any, opts: Any = None) -> Work:
        return self._start(Operation.all_gather, _listed(outs), tensors, opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced = all_gather_single

    def reduce_scatter(self, outs: Tensors, tensors: list[Tensors], opts: Any = None) -> Work:
        by_rank = [tensor for of_rank in zip(*tensors, strict=True) for tensor in of_rank]
        return self.reduce_scatter_single(outs, by_rank, opts)

    def reduce_scatter_single(self, outs: Any, tensors: Any, opts: Any = None) -> Work:
        tensors = _copied_if_scaled(_listed(tensors), opts)
        reduction = _prescale(tensors, opts)
        return self._start(Operation.reduce_scatter, _listed(outs), tensors, opts, reduction)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = reduce_scatter_single

    def gather(self, outs: list[Tensors], tensors: Tensors, opts: Any) -> Work:
        gathered = outs[0] if outs else []
        return self._start(Operation.gather, gathered, tensors, opts, root=opts.rootRank)

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self.gather([[out]] if opts.rootRank == self.rank() else [], [tensor], opts)

    gather_into_tensor = gather_single

    def scatter(self, outs: Tensors, tensors: list[Tensors], opts: Any) -> Work:
        scattered = tensors[0] if tensors else []
        return self._start(Operation.scatter, outs, scattered, opts, root=opts.rootRank)

    def alltoall(self, outs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        return self._start(Operation.all_to_all, outs, tensors, opts)

    def all_to_all_single(
        self, out: Tensor, tensor: Tensor, out_sizes: list[int], sizes: list[int], opts: Any = None
    ) -> Work:
        outs, ins = split(out, out_sizes, self.size()), split(tensor, sizes, self.size())
        return self._start(Operation.all_to_all, outs, ins, opts, results=[out])

    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        if self._coalesced is None:
            return self._uncoalesced(self.group.send, tensors, peer, tag)
        self._coalesced.sends += [(tensor, peer, tag) for tensor in tensors]
        return None

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        if self._coalesced is None:
            return self._uncoalesced(self.group.recv, tensors, peer, tag)
        self._coalesced.recvs += [(tensor, peer, tag) for tensor in tensors]
        return None

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._message(self.group.recv, tensors, None, tag)

    def _start_coalescing(self, _device: Any) -> None:
        self._coalesced = _CoalescedCalls()

    def _end_coalescing(self, _device: Any) -> Work:
        calls, self._coalesced = self._coalesced or _CoalescedCalls(), None
        messages = [tensor for tensor, _, _ in calls.sends + calls.recvs]
        if messages:
            task = self.group.batch_send_recv(calls.sends, calls.recvs, timeout=self._timeout)
            calls.tasks.append(task)
        on_device = [tensor for tensor in messages if tensor.is_cuda]
        return Work(calls.tasks, calls.tensors + messages, self.group, self._completer, on_device)

    def barrier(self, opts: Any = None) -> Work:
        return self._work(self.group.barrier(timeout=self._timeout_in(opts)), [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Runs a barrier, which always names absent ranks, and words its errors as Gloo does."""
        rank = self.rank()
        if timeout is not None and timeout <= timedelta(0):
            raise RankError(f"Rank {rank} timed out in monitoredBarrier, which was given no time")
        try:
            # Rank 0 times out first, as under Gloo.
            limit = self._timeout if timeout is None else timeout.total_seconds()
            self.group.barrier(timeout=limit if rank == 0 else 2 * limit)
        except RankError as error:
            absent = ", ".join(map(str, error.ranks if wait_all_ranks else error.ranks[:1]))
            text = f"Rank{'s' if wait_all_ranks else ''} {absent} failed to pass monitoredBarrier"
            if rank != 0:
                text = (
                    f"Rank {rank} successfully reached monitoredBarrier, but received errors while "
                    "waiting for send/recv from rank 0"
                )
            raise RankError(f"{text}: {error}", error.ranks) from None

    # Lifetime and properties

    def shutdown(self) -> None:
        self.group.close()
        self._completer.close()

    abort = shutdown

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """Lists the devices on which object collectives and DCP put their own tensors.

        The list is empty while PyTorch sets the group up, or PyTorch would attach hooks that need a
        back end in C++.
        """
        return [torch.device("cpu")] if _compat.is_registered(self) else []

    def _get_backend(self, device: Any) -> Any:
        return _DeviceBackend(self) if getattr(device, "type", device) == "cuda" else self

    def getBackendName(self) -> str:
        return "headrace"

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def _timeout_in(self, opts: Any) -> float:
        timeout = getattr(opts, "timeout", _UNSET)
        return self._timeout if timeout == _UNSET else seconds("timeout", timeout, may_be_zero=True)

    def _start(
        self,
        operation: Operation,
        outs: Tensors,
        ins: Any,
        opts: Any,
        reduction: Reduction = _SUM,
        root: int = 0,
        *,
        results: Tensors | None = None,
    ) -> Work:
        """Starts a collective. Its `Work` gives `results`, which are by default the outputs."""
        is_async = getattr(opts, "asyncOp", True)
        pace, timeout = _BACKGROUND if is_async else _IN_ORDER, self._timeout_in(opts)
        started = self.group._native.start(
            operation, outs, ins, reduction, root, 0, pace, None, timeout, None
        )
        if started is None:
            return self._nothing_left
        native, device = started
        task: Task[None] = Task(native, None, device, device is not None, self.group)
        return self._work(task, outs if results is None else results)

    def _work(self, task: Task[Any], tensors: Tensors) -> Work:
        if self._coalesced is not None:
            self._coalesced.tasks.append(task)
            self._coalesced.tensors += tensors
        return Work((task,), tensors, self.group, self._completer)

    def _uncoalesced(
        self, call: Callable[..., Task[Any]], tensors: Tensors, peer: int, tag: int
    ) -> Work | None:
        """Starts a message. If PyTorch has taken a device's batch apart, the first starts all."""
        batch = _compat.unbatched_messages(self) if _UNBATCHES and tensors[0].is_cuda else None
        if batch is None or not batch[0][0].tensor.is_cuda:
            return self._message(call, tensors, peer, tag)
        messages, has_started = batch
        if has_started:
            return None
        self._coalesced = _CoalescedCalls()
        try:
            for each in messages:
                each.op(each.tensor, each.peer, self, each.tag)
            return self._end_coalescing(None)
        finally:
            self._coalesced = None

    def _message(
        self, call: Callable[..., Task[Any]], tensors: Tensors, peer: int | None, tag: int
    ) -> Work:
        if tensors[0].is_cuda:
            task = call(tensors, peer, tag, timeout=self._timeout)
            return Work((task,), tensors, self.group, self._completer, messages=tensors)
        work = MessageWork(
            (call(tensors, peer, tag, timeout=math.inf),), tensors, self.group, self._completer
        )
        work.timeout_seconds = self._timeout
        return work

    def _all_reduce_sparse(self, tensor: Tensor, op: Reduction) -> Work:
        if op not in {Reduction.sum, Reduction.avg}:
            raise UsageError(
                f"sparse tensors have no {op.name.upper()} reduction; "
                "use SUM or AVG, or make the tensor dense"
            )
        total = _sparse.all_reduce(self.group, tensor, tensor)
        with torch.no_grad():
            tensor.copy_(total / self.size() if op is Reduction.avg else total)
        return self._work(Task(_native.Task(), lambda: tensor), [tensor])


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _op_in(opts: Any) -> Any:
    op = getattr(opts, "reduceOp", opts)
    return dist.ReduceOp.SUM if op is None else getattr(op, "op", op)


def _copied_if_scaled(tensors: Tensors, opts: Any) -> Tensors:
    """Returns copies of the inputs if `_prescale` will write to them, and otherwise the inputs."""
    return tensors if _op_in(opts) in _REDUCTIONS else [each.clone() for each in tensors]


def _prescale(tensors: Tensors, opts: Any) -> Reduction:
    """Multiplies the tensors by the factor of a PREMUL_SUM, and returns the remaining reduction."""
    op = _op_in(opts)
    if (reduction := _REDUCTIONS.get(op)) is not None:
        return reduction
    if op != dist.ReduceOp.PREMUL_SUM:
        return reduction_of(op)
    for tensor in tensors:
        tensor.detach().mul_(opts.reduceOp.__getstate__()[1])
    return _SUM


@_exit.before_draining
def _shut_all_down() -> None:
    for each in list(_open):
        each.shutdown()
