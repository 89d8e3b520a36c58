"""Freeing or resizing a tensor that a pending task uses is safe, or raises."""

import contextlib
import threading
import weakref

import numpy as np
import pytest
import torch
from launch import ENGINES, on_ranks

import headrace as hr

COUNT = 1 << 16


@contextlib.contextmanager
def stalled_stream():
    """Gives a stream whose work begins only when the block ends."""
    go = threading.Event()
    program, stream = hr.Program(), hr.Stream("cpu")
    program.add(go.wait)
    run = program.run()
    run.wait_on(stream)
    try:
        yield stream
    finally:
        go.set()
        run.wait()


def values():
    return torch.arange(float(COUNT))


def new_allocations():
    """Returns tensors that take any memory of that size which has just been freed."""
    return [torch.zeros(COUNT) for _ in range(8)]


def free(tensor):
    tensor.untyped_storage().resize_(0)


MOVES = {
    "resize": lambda t: t.resize_(4 * COUNT),
    "out": lambda t: torch.ones(4 * COUNT, out=t.resize_(0)),
    "refill": lambda t: (free(t), t.untyped_storage().resize_(4 * COUNT)),
    "share": torch.Tensor.share_memory_,
}
RELEASES = MOVES | {
    "free": free,
    "set": torch.Tensor.set_,
    "data": lambda t: setattr(t, "data", torch.empty(0)),
}
CALLS = {
    "copy": hr.copy,
    "batch": lambda dst, src, **how: hr.copy([dst[:9], dst[9:]], [src[:9], src[9:]], **how),
    "offload": lambda dst, src, **how: hr.offload(src, dst, **how),
    "concat": lambda dst, src, **how: hr.concat(src.chunk(2), out=dst, **how),
    "split": lambda dst, src, **how: hr.split(src, dst.chunk(2), **how),
}


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_source_may_give_up_its_memory(call, release):
    source, target = values(), torch.empty(COUNT)
    with stalled_stream() as stream:
        task = call(target, source, stream=stream)
        release(source)
        _others = new_allocations()
    task.wait()
    assert torch.equal(target, values())


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_destination_that_gives_up_its_memory_harms_no_other_tensor(call, release):
    target = torch.empty(COUNT)
    with stalled_stream() as stream:
        task = call(target, values(), stream=stream)
        RELEASES[release](target)
        others = new_allocations()
    refusal = pytest.raises(hr.UsageError, match="destination was resized")
    with refusal if release in MOVES else contextlib.nullcontext():
        task.wait()
    assert not any(map(torch.any, others))


@pytest.mark.parametrize("size", [0, 4 * COUNT - 1])
def test_a_tensor_whose_storage_is_already_too_small_is_refused(ckpt, size):
    view = values()[1:]
    view.untyped_storage().resize_(size)
    calls = hr.offload, lambda t: hr.copy([t], [values()[1:]]), lambda t: ckpt.save(0, {"t": t})
    for call in calls:
        with pytest.raises(hr.UsageError, match=f"freed or shrunk to {size} bytes"):
            call(view)


def test_a_storage_is_as_it_was_once_its_task_has_ended():
    tensor, shared = values(), values().share_memory_()
    with stalled_stream() as stream:
        task = hr.copy(tensor, shared, stream=stream)
        assert shared.is_shared()
    task.wait()
    free(tensor)
    tensor.untyped_storage().resize_(4 * COUNT)
    task.wait()
    assert torch.equal(hr.copy(tensor, shared).result(), values())


@pytest.mark.parametrize("early", [False, True])
def test_old_memory_is_freed_as_soon_as_neither_its_storage_nor_a_task_has_it(early):
    source = torch.from_numpy(owner := np.ones(COUNT))
    memory = weakref.ref(owner)
    del owner
    with stalled_stream() as stream:
        last = hr.offload(source, stream=stream)
        hr.offload(source).wait()
        if early:
            source.share_memory_()
        assert memory() is not None
    assert last.result().all()
    assert (memory() is None) == early
    source.share_memory_()
    assert memory() is None


def test_a_program_keeps_the_memory_of_a_run_and_refuses_the_next():
    source, target, go = values(), torch.empty(COUNT), threading.Event()
    program = hr.Program()
    program.add(go.wait, writes=[target])
    program.copy(target, source)
    run = program.run()
    free(source)
    _others = new_allocations()
    go.set()
    run.wait()
    assert torch.equal(target, values())
    with pytest.raises(hr.UsageError, match="resized or moved"):
        program.run()


@pytest.mark.parametrize("refcheck", [False, True])
def test_numpy_refuses_to_resize_an_array_until_its_task_has_ended(refcheck):
    array = np.ones(COUNT)
    with stalled_stream() as stream:
        task = hr.offload(array[1:], stream=stream)
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(1, refcheck=refcheck)
    assert task.result().all()
    array.resize(1, refcheck=False)


@on_ranks(2, engines=ENGINES)
def test_the_input_of_a_collective_may_be_freed(rank, size):
    group, source, gathered = hr.Group(), values() + rank, torch.empty(size, COUNT)
    with stalled_stream() as stream:
        task = group.all_gather(gathered, source, stream=stream)
        free(source)
        _others = new_allocations()
    task.wait()
    assert torch.equal(gathered, torch.stack([values() + each for each in range(size)]))
