"""NCCL refuses two ranks on one GPU unless each takes the other for another machine."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from launch import launch, on_ranks
from torch import nn

import headrace as hr

gpu = pytest.mark.gpu


def use_a_gpu(rank, size):
    if size > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())


@gpu
@on_ranks(1, 2, timeout=20)
def test_collectives_on_the_device(rank, size):
    use_a_gpu(rank, size)
    group = hr.Group(timeout=20)
    matrix = torch.full((300, size), rank + 1.0, device="cuda")
    assert group.all_reduce(matrix[:, 0], "max").result().eq(size).all()
    assert matrix[:, 1:].eq(rank + 1).all()
    own = torch.full((5,), rank, device="cuda")
    whole = group.all_gather_into_tensor(own.new_empty(size, 5), own).result()
    assert whole[:, 0].tolist() == list(range(size))
    assert group.all_to_all_single(torch.empty_like(whole), whole).result().eq(rank).all()
    assert group.reduce_scatter_tensor(own, whole).result().eq(rank * size).all()
    assert group.all_reduce(torch.tensor([1 << rank], device="cuda"), "bor").result() == 2**size - 1
    if size > 1:
        sent = group.send(own, 1 - rank)
        assert group.recv(whole[0], 1 - rank).result() == 1 - rank
        assert whole[0].eq((1 - rank) * size).all()
        sent.wait()

    group.all_reduce(matrix).wait()  # NCCL connects for each algorithm at its first use
    torch.cuda._sleep(1_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    group.all_reduce(matrix).result()
    assert not busy.query()
    group.barrier()
    assert busy.query()


@gpu
@on_ranks(1, 2, timeout=20)
def test_data_parallel_and_stock_ddp_on_the_device(rank, size):
    use_a_gpu(rank, size)
    for wrap in (hr.torch.DataParallel, nn.parallel.DistributedDataParallel):
        alone = nn.Sequential(nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600)).cuda()
        model = wrap(copy.deepcopy(alone))
        for _ in range(3):
            batch = torch.randn(size, 4, 600).cuda()
            model(batch[rank]).square().mean().backward()
            alone(batch).square().mean().backward()
            for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad)
            model.zero_grad(), alone.zero_grad()


@gpu
@on_ranks(2, timeout=20)
def test_ranks_that_disagree_on_the_device_get_an_error(rank, size):
    use_a_gpu(rank, size)
    group = hr.Group(timeout=20)
    group.all_reduce(torch.ones(1, device="cuda")).wait()
    with pytest.raises(hr.RankError, match=r"F32\[1\] on cuda; rank 1 .*F32\[1000001\]"):
        group.all_reduce(torch.ones(1 + rank * 10**6, device="cuda")).wait()


@gpu
@on_ranks(1, 2, timeout=20)
def test_a_graph_replays_its_collectives(rank, size):
    use_a_gpu(rank, size)
    group, x = hr.Group(timeout=20), torch.ones(8, device="cuda")
    program = hr.Program("cuda")
    program.add(lambda: x.add_(rank), writes=[x])
    program.add(lambda: group.all_reduce(x), writes=[x, group])
    graph = program.capture()
    graph.replay()
    graph.replay().wait()
    assert x.eq(1 if size == 1 else 7).all()


def pass_around_a_ring(rank, size, device):
    if device == "cuda":
        use_a_gpu(rank, size)
    after, before = (rank + 1) % size, (rank - 1) % size

    def one_by_one(sent, received):
        return [dist.isend(sent, after), dist.irecv(received, before)]

    def batched(sent, received):
        ring = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
        return dist.batch_isend_irecv(ring)

    def coalesced(sent, received):
        with dist._coalescing_manager(device=sent.device, async_ops=True) as manager:
            one_by_one(sent, received)
        return [manager]

    # The first exchange also connects. A message is too large for NCCL to buffer it.
    for turn, exchange in enumerate([batched, one_by_one, coalesced, batched]):
        sent = torch.full([1 << 22], 10.0 * turn + rank, device=device)
        received = torch.full_like(sent, -1)
        for work in exchange(sent, received):
            work.wait()
        assert received.eq(10 * turn + before).all(), exchange.__name__
        dist.all_reduce(received, async_op=True).wait()
        assert received.eq(10 * turn * size + sum(range(size))).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_asynchronous_messages_pass_around_a_ring(tmp_path, device):
    launch(f"{__name__}:pass_around_a_ring", 2, tmp_path, timeout=20, device=device)
