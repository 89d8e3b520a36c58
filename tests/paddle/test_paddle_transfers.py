import json
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from training import job, train

import headrace as hr
from headrace import _native
from headrace._state._flatten import FlatState
from headrace.paddle import _adapter, _devices, _memory


def grid():
    return paddle.arange(24, dtype="float32").reshape([4, 6])


def test_offload_and_reload_copy_any_layout():
    sources = [grid(), grid().t()[1:], grid().astype("bfloat16"), paddle.empty([0, 2])]
    copies = hr.reload(hr.offload(sources).result(), paddle.CPUPlace()).result()
    for copy, source in zip(copies, sources, strict=True):
        assert (copy.dtype, copy.shape) == (source.dtype, source.shape)
        assert copy.numpy().tobytes() == source.numpy().tobytes()
    assert copies[0].data_ptr() != sources[0].data_ptr()


def test_copy_fills_a_slice_and_takes_arrays():
    target = paddle.zeros([4, 6])
    hr.copy(target[:, 2], np.arange(4, dtype="float32")).wait()
    assert target.sum(0).tolist() == [0, 0, 6, 0, 0, 0]


def test_concat_and_split_are_inverses():
    pieces = [paddle.empty([4, 1]), paddle.empty([4, 5])]
    hr.split(grid(), pieces, axis=1).wait()
    assert pieces[0].flatten().tolist() == [0, 6, 12, 18]
    assert hr.concat(pieces, axis=1).result().equal_all(grid())


@pytest.mark.parametrize("release", ["_clear", "_clear_data", "_clear_dataptr"])
def test_a_source_may_let_go_of_its_memory(monkeypatch, release):
    monkeypatch.setenv("HEADRACE_REORDER", "7")
    source = paddle.full([1 << 20], 3.0)
    task = hr.offload(source, stream=hr.Stream("cpu"))
    getattr(source, release)()
    _others = [paddle.zeros([1 << 20]) for _ in range(3)]
    assert (task.result() == 3).all()


def test_autograd_hears_of_a_write():
    x = paddle.ones([3])
    x.stop_gradient = False
    y = x * 2
    loss = (y * y).sum()
    hr.copy(y, paddle.zeros([3])).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_program_orders_operations_by_their_tensors():
    x, y = paddle.ones([4]), paddle.zeros([4])
    program = hr.Program("cpu")
    program.add(lambda: x.add_(x), writes=x)
    program.copy(y, x)
    with paddle.no_grad():
        mode = program.add(paddle.is_grad_enabled)
    program.run().wait()
    program.capture().replay().wait()
    assert y.tolist() == [4] * 4
    assert mode.value is False


def test_a_trace_shows_optimizer_steps(tmp_path):
    with hr.trace(tmp_path / "trace.json"):
        train(job(), range(2))
    assert json.dumps(json.loads((tmp_path / "trace.json").read_text())).count("AdamW.step") == 2


def test_an_unusual_tensor_is_refused_after_an_ordinary_one():
    cleared = grid()
    cleared._clear_data()
    for unusual in cleared, grid().to_sparse_coo(2):
        with pytest.raises(hr.UsageError, match="cannot copy a tensor that is"):
            hr.offload([grid(), unusual])


def test_what_cannot_be_copied_is_named():
    with pytest.raises(hr.UsageError, match="a tensor that is sparse"):
        hr.offload(paddle.eye(2).to_sparse_coo(2))
    with pytest.raises(hr.UsageError, match="3 is not a device"):
        hr.reload(grid(), 3)
    with pytest.raises(hr.UsageError, match="Paddle has no device cuda:1"):
        _devices.place_of("cuda:1")


class Place:
    """Stands in for one that this build of Paddle cannot make, with the real one's methods."""

    def __init__(self, kind):
        self.kind = kind

    def __getattr__(self, name):
        assert hasattr(paddle.base.core.Place, name)
        answers = {"custom_device_type": "npu", f"{self.kind}_device_id": 2}
        return lambda: answers.get(name, name == f"is_{self.kind}_place")


@pytest.mark.parametrize(
    ("kind", "rocm", "name"),
    [
        ("gpu", False, "cuda:2"),
        ("gpu", True, "hip:2"),
        ("xpu", False, "xpu:2"),
        ("custom", False, "npu:2"),
        ("cuda_pinned", False, "cpu"),
        ("xpu_pinned", False, "cpu"),
    ],
)
def test_places_map_to_our_devices(monkeypatch, kind, rocm, name):
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: rocm)
    assert _devices.name_of(Place(kind)) == name


def test_the_fence_comes_once_before_the_step_writes(monkeypatch):
    """The tensors only claim to be on a device, and the checkpointer is a stand-in."""
    state, calls = job(), []
    train(state, [1])
    weight = state["model"].first.weight
    before, other = weight.numpy().tobytes(), paddle.ones([2])

    class Saver(SimpleNamespace):
        __hash__ = object.__hash__

    saver = Saver(fence=lambda streams: calls.append((streams, weight.numpy().tobytes())))
    _adapter.PADDLE.watch()
    monkeypatch.setattr(_memory, "device_of", lambda _: "xpu:0")
    monkeypatch.setattr(_adapter.PADDLE.steps, "current_stream", "stream on {}".format)
    fenced = _adapter.PADDLE.fence(
        FlatState.of(state | {"other": other}), _native.Views(), saver, 0
    )
    assert {id(weight), id(state["optim"]._get_accumulator("moment1", weight))} <= fenced
    assert id(other) not in fenced
    train(state, [2, 3])
    assert calls == [(["stream on xpu:0"], before)]
