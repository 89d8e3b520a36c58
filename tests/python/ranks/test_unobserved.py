"""A failure that nobody waited for is raised by a later call, or fails the process."""

import threading

import pytest
import torch
import torch.distributed as dist
from launch import launch, on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import headrace as hr


def rows(size):
    return DTensor.from_local(
        torch.ones(1, 2), DeviceMesh("cpu", list(range(size)), _init_backend=False), [Shard(0)]
    )


def assert_in_step(size):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == size


@on_ranks(2, engines=("shared memory", "Gloo"))
def test_a_later_call_raises_it_once_and_the_ranks_stay_in_step(rank, size):
    dist.all_reduce(torch.ones(2 + rank), async_op=True)
    with pytest.raises(hr.RankError, match="disagree"):
        dist.barrier()
    assert_in_step(size)

    work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
    with pytest.raises(hr.RankError, match="disagree"):
        work.wait() if rank == 0 else dist.barrier()
    if rank == 0:
        dist.barrier()
    assert_in_step(size)

    model = hr.torch.DataParallel(nn.Linear(2, 2))
    dist.all_reduce(torch.ones(2 + rank), async_op=True)
    with pytest.raises(hr.RankError, match="disagree"):
        model(torch.ones(2)).sum().backward()

    # An asynchronous call raises only the failure of a task that nobody can wait for any more.
    group = hr.Group()
    held = group.all_reduce([torch.ones(2 + rank), torch.ones(2 + rank, dtype=torch.int32)])
    group.all_reduce(torch.ones(1)).wait()
    group.all_reduce(torch.ones(1)).wait()
    with pytest.raises(hr.RankError, match="disagree"):
        held.wait()
    group.barrier()
    held = group.all_reduce(torch.ones(2 + rank))
    group.all_reduce(torch.ones(1)).wait()
    del held
    with pytest.raises(hr.RankError, match="disagree"):
        group.all_reduce(torch.ones(1))
    group.barrier()


def leave_a_collective(rank, _size):
    dist.all_reduce(torch.ones(2 + rank), async_op=True)


def leave_a_copy_to(rank, size):
    hr.torch.copy_to(rows(size), placements=[Shard(1) if rank else Replicate()])


def leave_messages(rank, _size):
    work = dist.irecv(torch.ones(2), 1 - rank)
    if rank == 0:
        dist.isend(torch.ones(3), 1)
    work._tasks[0]._native.settle()


@pytest.mark.parametrize(
    ("body", "statuses", "words"),
    [
        (leave_a_collective, [1, 1], "a call of a group failed: the ranks disagree"),
        (leave_a_copy_to, [1, 1], "a copy between ranks failed: the ranks disagree"),
        # No message has come to rank 0's receive, so that rank has lost nothing.
        (leave_messages, [0, 1], "a call of a group failed: rank 0 sent 3 elements"),
    ],
)
def test_with_no_later_call_it_fails_the_process(tmp_path, body, statuses, words):
    launch(f"{__name__}:{body.__name__}", 2, tmp_path, statuses=statuses)
    assert words in (tmp_path / "rank 1.stderr").read_text()


@on_ranks(2)
def test_a_copy_to_that_is_skipped_tells_the_other_ranks(rank, size):
    source, go = rows(size), threading.Event()
    program = hr.Program()
    program.add(lambda: go.wait() / rank, writes=[source])
    run = program.run()
    task = hr.torch.copy_to(source, placements=[Replicate()])
    go.set()
    if rank == 0:
        for each in (task, run):
            with pytest.raises(ZeroDivisionError):
                each.wait()
    else:
        with pytest.raises(hr.RankError, match="rank 0 left out a copy_to"):
            task.wait()
    dist.barrier()


def test_a_run_and_a_copy_fail_the_process_unless_their_failure_was_raised(script):
    code = """
        import threading
        go, out = threading.Event(), np.ones(4)
        program = hr.Program()
        program.add(lambda: go.wait() / 0, writes=[out], name="divide")
        run, copy = program.run(), hr.copy(np.ones(4), out)
        go.set()
        if sys.argv[2] == "waits":
            try:
                copy.wait()
            except ZeroDivisionError:
                pass
    """
    said = script(code, "leaves", status=1)
    assert "a run of a program failed" in said
    assert "a copy failed" in said
    assert "division by zero" in said
    assert script(code, "waits") == ""
