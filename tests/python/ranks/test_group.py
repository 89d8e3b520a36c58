import functools
import os
import signal
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from launch import ENGINES, gathered, on_ranks, wait_for

import headrace as hr

NARROW_FLOATS = [
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
]
INTEGERS = [getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
COMBINE = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "avg": torch.add,
}


def block(rank, *shape):
    return torch.arange(float(np.prod(shape))).reshape(shape) + 100 * rank


@on_ranks(1, 3, engines=ENGINES)
def test_every_collective_takes_strided_tensors(rank, size):
    group = hr.Group()
    assert (group.rank, group.size) == (rank, size)
    assert group.engine == ("Gloo" if "HEADRACE_SHM" in os.environ else "shared memory")
    total = sum(block(each, 4, size) for each in range(size))

    def check_column(call, expected):
        matrix = block(rank, 4, size)
        assert call(matrix[:, 0]).result().data_ptr() == matrix.data_ptr()
        assert torch.equal(matrix[:, 0], expected[:, 0])
        assert torch.equal(matrix[:, 1:], block(rank, 4, size)[:, 1:])

    check_column(group.all_reduce, total)
    check_column(
        lambda column: group.reduce(column, 0), total if rank == 0 else block(rank, 4, size)
    )
    check_column(lambda column: group.broadcast(column, size - 1), block(size - 1, 4, size))
    columns = list(block(7, 4, size).t()) if rank == 0 else None
    check_column(lambda column: group.scatter(column, columns), block(7, 4, size)[:, rank:])
    check_column(
        lambda column: group.reduce_scatter(column, list(block(rank, 4, size).t())), total[:, rank:]
    )

    everyones = torch.stack([block(each, 4) for each in range(size)], 1)
    out = torch.zeros(4, size)
    group.all_gather(list(out.t()), block(rank, 4)).wait()
    assert torch.equal(out, everyones)
    assert torch.equal(
        group.all_gather_into_tensor(out.zero_().t(), block(rank, 4)).result(), everyones.t()
    )
    out.zero_()
    group.gather(block(rank, 4), list(out.t()) if rank == 0 else None).wait()
    assert torch.equal(out, everyones * (rank == 0))
    assert torch.equal(
        group.reduce_scatter_tensor(torch.zeros(4), block(rank, 4, size).t(), "avg").result(),
        total[:, rank] / size,
    )

    sizes = list(range(size))  # rank r gets r rows from each
    out = group.all_to_all_single(
        torch.zeros(rank * size, 2), block(rank, sum(sizes), 2), [rank] * size, sizes
    ).result()
    assert torch.equal(
        out, torch.cat([block(each, sum(sizes), 2).split(sizes)[rank] for each in range(size)])
    )
    group.barrier()


@on_ranks(3, engines=ENGINES)
def test_reductions_of_every_dtype_equal_those_of_torch_in_a_wider_one(rank, size):
    group = hr.Group()

    def check(terms, wide, op):
        expected = functools.reduce(COMBINE[op], [term.to(wide) for term in terms])
        if op == "avg":
            expected = (
                expected.div(size, rounding_mode="trunc")
                if wide is torch.int64
                else expected / size
            )
        result = group.all_reduce(terms[rank].clone(), op).result().to(wide)
        rounded = expected.to(terms[0].dtype).to(wide)
        if wide.is_floating_point and terms[0].itemsize == 1:  # torch may saturate, where we do not
            result, rounded = (
                each[~(expected.abs() > torch.finfo(terms[0].dtype).max)]
                for each in (result, rounded)
            )
        torch.testing.assert_close(
            result, rounded, rtol=0, atol=0, equal_nan=True, msg=f"{op} of {terms[0].dtype}"
        )

    for op in COMBINE:
        for dtype in NARROW_FLOATS:
            codes = torch.arange(1 << 16).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
            check(
                [codes[torch.randperm(1 << 16)].view(dtype) for _ in range(size)], torch.float32, op
            )
        for dtype in INTEGERS:
            check(
                [
                    torch.randint(-100 * dtype.is_signed, 127, (1000,)).to(dtype)
                    for _ in range(size)
                ],
                torch.int64,
                op,
            )
        check([torch.randint(-9, 9, (1000,)).double() for _ in range(size)], torch.float64, op)
    for op in ("sum", "product"):
        for dtype in (torch.complex64, torch.complex128):
            check(
                [
                    torch.view_as_complex(torch.randint(9, (99, 2)).float()).to(dtype)
                    for _ in range(size)
                ],
                dtype,
                op,
            )
    assert group.all_reduce(
        torch.tensor([rank == 1, False]), dist.ReduceOp.SUM
    ).result().tolist() == [True, False]
    with pytest.raises(hr.UsageError, match="C64 has no max"):
        group.all_reduce(torch.ones(1, dtype=torch.complex64), "max")


@on_ranks(3, engines=ENGINES)
def test_arrays_messages_and_subgroups(rank, size):
    with hr.Group() as group:
        assert group.all_reduce([np.full(3, rank), np.ones((2, 0))]).result()[0].tolist() == [3] * 3
        message = np.array([rank])
        if rank == 0:
            senders = [(group.recv(message, tag=4).result(), message[0]) for _ in range(2)]
            assert sorted(senders) == [(1, 1), (2, 2)]
        else:
            group.send(message, 0, tag=4, blocking=True)
        pair = group.new_group([2, 0])
        assert (pair is None) == (rank == 1)
        if pair:
            assert pair.broadcast(np.array(rank), 0, stream=hr.Stream("cpu")).result() == 2
        group.barrier()
    with pytest.raises(hr.UsageError, match="closed"):
        group.barrier()
    assert size == 3


@on_ranks(2)
def test_bad_arguments_are_named(rank, size):
    group, ones = hr.Group(), torch.ones(4)
    refused = {
        "op must be one of": lambda: group.all_reduce(ones, "mean"),
        "avg, band, bor, bxor, not tensor": lambda: group.all_reduce(ones, torch.ones(1)),
        "there is no rank 2": lambda: group.broadcast(ones, size),
        "expected a tensor": lambda: group.all_reduce(3),
        "F32.4. does not hold F16.4.": lambda: group.all_gather([ones, ones.clone()], ones.half()),
        "split sizes must be": lambda: group.all_to_all_single(ones, ones, [1, 1], [2, 2]),
        "read-only": lambda: group.all_reduce(np.broadcast_to(1.0, (1,))),
        "timeout must be": lambda: group.barrier(timeout=-1),
        "needs all of store, rank and size": lambda: hr.Group(rank=rank),
    }
    for words, call in refused.items():
        with pytest.raises(hr.UsageError, match=words):
            call()
    group.barrier()


def test_a_process_with_no_launcher_is_told_so():
    with pytest.raises(hr.UsageError, match="torchrun"):
        hr.Group()


@on_ranks(3, engines=ENGINES)
def test_ranks_that_disagree_all_see_both_sides(rank, size):
    outs = [torch.zeros(2 + (rank == 1)) for _ in range(size)]
    with pytest.raises(
        hr.RankError, match=r"ranks 0 and 2 called all_gather of F32\[2\]; rank 1 .*\[3\]"
    ):
        dist.all_gather(outs, outs[0].clone())
    dist.barrier()


@on_ranks(2, 5, engines=ENGINES, killed=[1])
def test_a_killed_rank_is_named(rank, size):
    gathered(size)
    if rank == 1:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
        threading.Event().wait()
    with pytest.raises(hr.RankError, match=r"rank 1 (died|dropped out)") as error:
        dist.all_reduce(torch.ones(1))
    assert error.value.ranks == [1]


@on_ranks(3, engines=ENGINES)
def test_a_calls_own_timeout_holds_and_names_the_late_rank(rank, size, folder):
    group = hr.Group()
    if rank == 1:
        for other in (0, size - 1):
            wait_for(folder / str(other))
        return
    try:
        with pytest.raises(hr.RankError, match=r"rank 1 (did not come|dropped out)"):
            group.all_reduce(torch.ones(1), timeout=2).wait()
    finally:
        (folder / str(rank)).touch()


@on_ranks(2, engines=ENGINES)
def test_ctrl_c_interrupts_any_wait(rank, size, folder):
    groups = [hr.Group() for _ in range(3)]
    if rank == 1:
        wait_for(folder / "done")
        return
    task = groups[2].all_reduce(torch.ones(1))
    waits = [
        groups[0].barrier,
        lambda: groups[1].recv(torch.ones(1), 1, blocking=True),
        task.wait,
        lambda: groups[2].all_reduce(torch.ones(1), blocking=True),
        lambda: hr.Group(store=dist.HashStore(), rank=0, size=size),
    ]
    try:
        for wait in waits:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012 (it may come at either)
                wait()
                threading.Event().wait(60)
        with pytest.raises(hr.RankError, match="rank 0 was interrupted in barrier"):
            groups[0].barrier()
    finally:
        (folder / "done").touch()
    with pytest.raises(hr.RankError, match="rank 1"):  # the call went on, until that rank left
        task.wait()


@on_ranks(2)
def test_loader_workers_do_not_disturb_a_call_in_flight(rank, size):
    total = torch.ones(1 << 20)
    work = dist.all_reduce(total, async_op=True) if rank == 0 else None
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert len(list(loader)) == 4
    (work or dist.all_reduce(total, async_op=True)).wait()
    assert total.eq(size).all()


@on_ranks(2)
def test_a_program_orders_the_collectives_that_it_declares(rank, size):
    small, large = torch.ones(2), torch.full((2,), 10.0)
    program = hr.Program()
    program.add(lambda: small.add_(rank), writes=[small])
    for tensor in (small, large):
        program.add(functools.partial(dist.all_reduce, tensor), writes=[tensor, dist.group.WORLD])
    graph = program.capture()
    graph.replay()
    graph.replay()
    assert gathered(rank) == list(range(size))
    assert (small.tolist(), large.tolist()) == ([7, 7], [40, 40])
