"""The back end on a plug-in's device, with host tensors that stand in for CUDA's."""

import contextlib
import ctypes
import os
import struct
import subprocess
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launch import ENGINES, on_ranks
from support import tensors_on
from torch.distributed import batch_isend_irecv
from torch.multiprocessing.reductions import StorageWeakRef

import headrace as hr
from headrace import _native
from headrace.torch import _memory
from headrace.torch._distributed import _work
from headrace.torch._distributed._gloo import Gloo

ROOT = Path(__file__).parents[3]


class OnDevice(torch.Tensor):
    is_cuda = True
    device = torch.device("cuda", 0)

    def record_stream(self, stream):
        self.recorded = stream


class Toy:
    """Makes the plug-in's device PyTorch's, for the rest of the process. Streams are numbers."""

    def __init__(self, rank, folder):
        library = folder / f"libtoy{rank}.so"
        source = ROOT / "tests/plugin/toy_collectives.c"
        command = ["cc", "-shared", "-fPIC", f"-I{ROOT}/include", source, "-o", library]
        subprocess.run(command, check=True)
        os.environ["TOY_MAILBOX"] = str(folder)
        _native.load_plugin(bytes(library))
        self.is_busy = ctypes.c_int.in_dll(ctypes.CDLL(library), "toy_is_busy")
        self.device = _native.Device("toy")
        self.current = 1
        self.placement = tensors_on(self.device, OnDevice)
        self.placement.__enter__()
        _memory.borrow = lambda stream: _native.Stream.borrow(self.device, stream)
        _memory.current_stream = lambda _: _memory.borrow(self.current)
        torch.cuda.current_stream = lambda _=None: self.current
        torch.cuda.stream = self.stream
        _work._future_stream = lambda _: 9
        _work.Future = lambda **_: types.SimpleNamespace(set_result=lambda _: None)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextlib.contextmanager
    def busy(self):
        self.is_busy.value = 1
        try:
            yield
        finally:
            self.is_busy.value = 0


def filled(value, count=4):
    return torch.full([count], float(value)).as_subclass(OnDevice)


def is_freed_after(call, size):
    """Whether both tensors of an all-gather are freed once `call` has returned."""
    out, shard = filled(0, 4 * size), filled(1)
    storages = [StorageWeakRef(each.untyped_storage()) for each in (out, shard)]
    call(out, shard)
    assert out.tolist() == [1] * 4 * size
    del out, shard
    freed = {each.expired() for each in storages}
    assert len(freed) == 1
    return freed.pop()


@on_ranks(1)
def test_an_offload_releases_only_the_devices_end_in_stream_order(rank, size, folder):
    toy = Toy(rank, folder)
    for to_host in (True, False):
        on_host = torch.frombuffer(_native.HostBuffer(16, toy.device), dtype=torch.float, count=4)
        ends = [filled(size)], [on_host]
        storages = [StorageWeakRef(each.untyped_storage()) for (each,) in ends]
        with toy.busy():
            task = _native.copy_in_stream_order(*ends, to_host)
            del ends, on_host
            task.wait_on(_memory.borrow(8))
            assert [each.expired() for each in storages] == [False, False]
            task.wait_on(_memory.borrow(toy.current))
            assert [each.expired() for each in storages] == [True, False]


@on_ranks(2)
def test_tensors_are_released_in_stream_order_while_the_device_is_behind(rank, size, folder):
    toy, group = Toy(rank, folder), dist.group.WORLD.group
    gather = dist.all_gather_into_tensor

    def issued(out, shard):
        task = group.all_gather_into_tensor(out, shard)
        task.wait_on(8)
        return task

    def on_another_stream(wait):
        with toy.stream(2):
            wait()

    def coalesced(out, shard):
        with dist._coalescing_manager(device=out.device, async_ops=True) as manager:
            gather(out, shard)
        manager.wait()

    released = {
        "synchronous": gather,
        "wait": lambda *both: gather(*both, async_op=True).wait(),
        "wait elsewhere": lambda *both: on_another_stream(gather(*both, async_op=True).wait),
        "coalesced": coalesced,
        "result": lambda *both: group.all_gather_into_tensor(*both).result(),
        "current stream": lambda *both: group.all_gather_into_tensor(*both, stream=toy.current),
    }
    kept = {
        "dropped": issued,
        "future": lambda *both: gather(*both, async_op=True).get_future(),
        "wait_on elsewhere": lambda *both: on_another_stream(issued(*both).wait_on),
        "another stream": lambda *both: group.all_gather_into_tensor(*both, stream=2),
    }
    gather(filled(0, 8), filled(1))
    with toy.busy():
        for name, call in (released | kept).items():
            assert is_freed_after(call, size) == (name in released), name


@on_ranks(2)
def test_a_future_does_not_let_a_resize_free_memory_that_is_in_use(rank, _size, folder):
    toy = Toy(rank, folder)

    def is_intact(address):  # an allocation this large is unmapped when it is freed
        with Path("/proc/self/mem").open("rb", buffering=0) as memory, contextlib.suppress(OSError):
            return os.pread(memory.fileno(), 4, address) == struct.pack("f", 7)
        return False

    dist.all_gather_into_tensor(filled(0, 8), filled(1))
    tensor = filled(7, 1 << 24)[:4]
    address = tensor.data_ptr()
    with toy.busy():
        work = dist.all_gather_into_tensor(filled(0, 8), tensor, async_op=True)
        work.get_future()
        tensor.untyped_storage().resize_(0)
        assert is_intact(address)
        work.wait()
        assert not is_intact(address)


@on_ranks(2, engines=ENGINES)
def test_batch_isend_irecv_is_one_batch(rank, _size, folder):
    toy, peer = Toy(rank, folder), 1 - rank
    outs = [filled(-1), filled(-1)]
    sends = [dist.P2POp(dist.isend, filled(10 * i + rank), peer) for i in range(2)]
    with pytest.raises(ValueError, match="on one device"):
        batch_isend_irecv([*sends, dist.P2POp(dist.irecv, torch.zeros(4), peer)])
    [work] = batch_isend_irecv(sends + [dist.P2POp(dist.irecv, out, peer) for out in outs])
    work.wait()
    assert [out.tolist() for out in outs] == [[peer] * 4, [10 + peer] * 4]
    assert any(folder.glob("*, from 0, number 1"))  # the device carried them
    assert {each.recorded for each in [*outs, *(send.tensor for send in sends)]} == {toy.current}


@on_ranks(3)
def test_a_batch_in_a_subgroup_matches_lone_messages_as_in_a_pipeline(rank, _size, folder):
    Toy(rank, folder)
    stages, out = dist.new_group([1, 2]), filled(-1)
    if rank == 1:
        send = dist.P2POp(dist.isend, filled(5), group=stages, group_peer=1)
        [work] = dist.batch_isend_irecv([dist.P2POp(dist.irecv, out, 2, stages), send, send])
        work.wait()
        assert out.tolist() == [10] * 4
    elif rank == 2:
        other = filled(-1)
        dist.recv(out, 1, stages)
        dist.irecv(other, 1, stages).wait()
        dist.send(out + other, 1, stages)


@on_ranks(2, engines=["Gloo"])
def test_gloo_compares_a_devices_calls_in_batches(rank, size, folder):
    Toy(rank, folder)
    with mock.patch.object(Gloo, "start", autospec=True, side_effect=Gloo.start) as start:
        for _ in range(100):
            dist.all_gather_into_tensor(filled(0, 4 * size), filled(1))
        dist.barrier()
    assert start.call_count < 50

    def disagree():
        dist.all_gather_into_tensor(filled(0, 4 * size), filled(1))
        dist.all_gather_into_tensor(filled(0, 4 * size), filled(1).view(2 + 2 * rank, -1))
        dist.barrier()

    with pytest.raises(hr.RankError, match=r"all_gather of F32\[2, 2\].* of F32\[4, 1\]"):
        disagree()


@on_ranks(2)
def test_a_coalescing_manager_covers_messages_and_collectives_on_the_host(rank, _size):
    out, shared, total = torch.zeros(3), torch.full([2], rank), torch.ones(2)
    with dist._coalescing_manager(device=out.device, async_ops=True) as manager:
        dist.send(torch.full([3], 1.0 + rank), 1 - rank)
        dist.irecv(out, 1 - rank)
        dist.broadcast(shared, 1, async_op=True)
        dist.all_reduce(total)
    assert len(manager.works[0].get_future().wait()) == 4
    assert (out[0], shared[0], total[0]) == (2 - rank, 1, 2)

    group = dist.group.WORLD.group
    assert group.batch_send_recv([(total + 5, 1 - rank)], [(total, 1 - rank)]).result()[0][0] == 7
    with pytest.raises(ValueError, match=r"must be \(tensor, peer\)"):
        group.batch_send_recv([total], [])
