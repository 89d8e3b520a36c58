import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

import headrace as hr


def test_offload_and_reload_keep_the_form_that_they_were_given():
    tensor, array = torch.randn(3, 4).t(), np.arange(5.0)[::-1]
    for given_ in tensor, array, [tensor, tensor[0]], (array, array), []:
        assert_same(hr.reload(hr.offload(given_).result(), "cpu").result(), given_)
    assert hr.offload(tensor).result().data_ptr() != tensor.data_ptr()


def test_slices_give_ranged_copies_across_frameworks():
    matrix = torch.zeros(4, 4, dtype=torch.int64)
    outs = [matrix[:, 1], matrix[1:3, 2:]]
    assert hr.copy(outs, [np.arange(4), torch.full((2, 2), 7)]).result() is outs
    assert matrix.tolist() == [[0, 0, 0, 0], [0, 1, 7, 7], [0, 2, 7, 7], [0, 3, 0, 0]]


@given(st.data())
def test_concat_and_split_agree_with_torch(data):
    shape = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=4))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    dtype = data.draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.int64]))
    pieces = []
    for extent in data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=5)):
        shape[axis] = extent
        backwards = torch.randint(100, shape[::-1]).to(dtype).permute(*range(len(shape))[::-1])
        pieces.append(backwards if data.draw(st.booleans()) else backwards.contiguous())
    whole = hr.concat(pieces, axis).result()
    assert_same(whole, torch.cat(pieces, axis))
    assert_same(hr.split(whole, list(map(torch.empty_like, pieces)), axis).result(), pieces)


@pytest.mark.usefixtures("_slow_streams")
def test_copies_on_different_streams_are_ordered_by_what_they_touch():
    streams = [hr.Stream("cpu"), hr.Stream("cpu", priority=1)]
    buffers = [np.full(1000, 7), *(np.zeros(1000, int) for _ in range(20))]
    for i in range(20):
        task = hr.copy(buffers[i + 1], buffers[i], stream=streams[i % 2])
    task.wait_on(streams[0])
    streams[0].synchronize()
    assert task.done()
    assert (buffers[-1] == 7).all()


@pytest.mark.usefixtures("_slow_streams")
def test_a_source_lives_until_the_copy_ends_and_no_longer():
    source = torch.arange(1 << 24)
    storage = weakref.ref(source.untyped_storage())
    task = hr.offload(source, stream=hr.Stream("cpu"))
    source.data = torch.empty(0)
    gc.collect()
    assert torch.equal(task.result(), torch.arange(1 << 24))
    assert storage() is None


def test_a_wait_can_time_out():
    source, target = np.ones(1 << 24), np.empty(1 << 24)
    tasks = [hr.copy(target, source) for _ in range(30)]
    with pytest.raises(hr.WaitTimeoutError):
        tasks[-1].wait(0)
    tasks[-1].wait(100)
    assert tasks[0].done()


def test_a_short_copy_ends_in_the_call_unless_it_has_to_wait():
    first, second, third, go = torch.zeros(9), torch.zeros(9), torch.zeros(9), threading.Event()
    hr.copy(first, torch.ones(9))
    assert first.all()
    program = hr.Program()
    program.add(lambda: go.wait() and first.fill_(2), writes=first)
    run = program.run()
    tasks = [hr.copy(second, first), hr.concat([second], out=third)]
    assert not any(task.done() for task in tasks)
    go.set()
    run.wait()
    assert tasks[-1].result().tolist() == [2] * 9


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64, np.complex128])
def test_large_permutations_and_narrow_columns_agree_with_numpy(dtype):
    rng = np.random.default_rng(0)
    whole = rng.integers(100, size=(2, 3, 331, 1031)).astype(dtype)
    for view in whole.transpose(), whole.swapaxes(2, 3), whole[..., ::-1], whole[..., 1::3]:
        assert np.array_equal(hr.copy(np.empty(view.shape, dtype), view).result(), view)
    matrix = whole.reshape(-1, 2 * 3 * 331).T.reshape(-1, 331)[:, :40]
    columns = [each.copy() for each in np.split(matrix, [1, 3, 3, 8, 21], axis=1)]
    assert np.array_equal(hr.concat(columns, 1).result(), matrix)
    assert_same(hr.split(matrix, list(map(np.zeros_like, columns)), 1).result(), columns)


def test_long_unaligned_pieces_of_a_result_that_exceeds_the_cache_are_joined():
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=1 << 20, dtype=np.uint8)
    pieces = [noise[start:] for start in rng.integers(800_000, size=64)]
    assert np.array_equal(hr.concat(pieces).result(), np.concatenate(pieces))


def test_narrow_columns_of_a_result_that_exceeds_the_cache_are_joined():
    matrix = np.arange(200_003 * 33, dtype=np.int32).reshape(-1, 33)
    columns = [each.copy() for each in np.split(matrix, [1, 3, 8, 21], axis=1)]
    assert np.array_equal(hr.concat(columns, 1).result(), matrix)


def test_autograd_notices_an_overwritten_input():
    weight, batch = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * batch).sum()
    hr.copy(batch, torch.zeros(3)).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


BAD_CALLS = {
    r"F32\[6\], but its source is F32\[5\]": lambda t: hr.copy(t, torch.ones(5)),
    "its source is F64": lambda t: hr.copy(t, torch.ones(6).double()),
    "2 destinations for 1 sources": lambda t: hr.copy([t, t], [torch.ones(6)]),
    "source 0 overlaps": lambda t: hr.copy(t[1:], t[:-1]),
    "source 1 overlaps": lambda t: hr.concat([torch.ones(3), t[:3]], out=t),
    "overlap each other": lambda t: hr.copy(t[:1].expand(6), torch.ones(6)),
    "no axis 1": lambda t: hr.concat([t], axis=1),
    "at least one piece": lambda _: hr.concat([]),
    "add up to": lambda t: hr.split(torch.ones(7), [t]),
    "not str": lambda t: hr.copy(t, "text"),
    "sparse": lambda t: hr.copy(t, torch.ones(6).to_sparse()),
    "on meta": lambda t: hr.copy(t, torch.ones(6, device="meta")),
    "conjugated": lambda _: hr.offload(torch.ones(2, dtype=torch.complex64).conj()),
    "read-only": lambda t: hr.copy(np.broadcast_to(t.numpy(), 6), torch.ones(6)),
    "expected a stream": lambda t: hr.copy(t, torch.ones(6), stream=1),
    "not a device": lambda t: hr.reload(t, "gpu"),
}


@pytest.mark.parametrize("complaint", BAD_CALLS)
def test_a_bad_call_is_refused_before_any_write(complaint):
    tensor = torch.zeros(6)
    with pytest.raises(hr.UsageError, match=complaint):
        BAD_CALLS[complaint](tensor)
    assert not tensor.any()


def test_a_missing_driver_is_an_error_of_ours(script):
    code = """
        try:
            hr.Stream("cuda")
        except hr.DeviceError as error:
            print(error)
    """
    assert script(code, CUDA_VISIBLE_DEVICES="").startswith("cuda:0: ")


def test_a_dropped_source_is_freed_with_no_further_call():
    source = torch.ones(1 << 20)
    storage = weakref.ref(source.untyped_storage())
    _task = hr.offload(source)
    del source
    for _ in range(10_000):
        if storage() is None:
            break
        time.sleep(0.001)
    assert storage() is None
