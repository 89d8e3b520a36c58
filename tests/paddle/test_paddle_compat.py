"""Checks that Paddle's private names still behave as `headrace.paddle._compat` assumes."""

import ctypes
import inspect
import re
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest
from private_names import private_names_outside, untested_names

from headrace.paddle import _compat, _memory

SOURCES = [p.read_text() for p in Path(_compat.__file__).parent.glob("*.py") if p.stem != "_compat"]
# Only a build for that kind of device has these, so Paddle's own use of them is checked.
DEVICE_COUNTS = {"get_cuda_device_count", "get_xpu_device_count", "get_custom_device_count"}


def test_no_other_file_uses_a_private_name():
    assert private_names_outside(_compat) == {"_rendezvous.py": {"_Store", "_replace"}}  # ours
    assert not any("paddle.base" in source for source in SOURCES)


def test_every_name_has_a_test():
    assert untested_names(_compat, __file__) == set()


@pytest.mark.parametrize("name", sorted(set(re.findall(r"\bcore\.(\w+)", "".join(SOURCES)))))
def test_members_of_core_exist(name):
    if name in DEVICE_COUNTS and not hasattr(_compat.core, name):
        files = Path(paddle.device.__file__).parent.rglob("*.py")
        assert any(f"core.{name}(" in path.read_text() for path in files)
    else:
        assert hasattr(_compat.core, name)


def test_tensors_that_share_memory():
    flat = _compat.empty([8], paddle.float32, paddle.CPUPlace())
    dense = _compat.flat_slice(flat.get_tensor(), 2, 8)
    _compat.set_shape(dense, [2, 3])
    view = _memory.tensor_over(dense)
    assert (view.shape, view.data_ptr()) == ([2, 3], flat.data_ptr() + 8)

    alias = paddle.Tensor()
    assert _compat.is_initialized(flat)
    assert not _compat.is_initialized(_compat.Parameter([2], paddle.float32))
    _compat.share_memory(alias.get_tensor(), flat.get_tensor())
    parameter = _compat.Parameter([8], paddle.float32)
    _compat.set_contents(parameter, flat)
    assert alias.data_ptr() == parameter.data_ptr() == flat.data_ptr()


def test_versions():
    tensor = paddle.ones([1])
    before = tensor.inplace_version
    _compat.bump_version(tensor)
    assert tensor.inplace_version == before + 1


def test_local_values():
    tensor = dist.shard_tensor(paddle.ones([2]), dist.ProcessMesh([0]), [dist.Shard(0)])
    local = _compat.local_value(tensor)
    assert (local.is_dist(), local.tolist()) == (False, [1, 1])


def test_stream_handles():
    assert "c_void_p" in inspect.getsource(paddle.device.Stream._as_parameter_.fget)
    stand_in = type("Stream", (), {"_as_parameter_": ctypes.c_void_p(7)})
    assert _compat.stream_handle(stand_in) == 7


def test_gradients():
    weight, seen = paddle.nn.Linear(1, 1).weight, []
    assert isinstance(weight, _compat.Parameter)
    assert _compat.gradient_of(weight) is None
    _compat.add_post_accumulation_hook(weight, lambda: seen.append(weight.grad.item()))
    (2 * weight).sum().backward()
    weight.clear_gradient()
    _compat.set_gradient(weight, paddle.full([1, 1], 5.0))
    _compat.mark_gradient_filled(weight)
    (2 * weight).sum().backward()
    assert seen == [2, 7]
    assert _compat.gradient_of(weight).item() == 7


def test_sparse_gradients():
    embedding = paddle.nn.Embedding(4, 2, sparse=True)
    embedding(paddle.to_tensor([3])).sum().backward()
    assert _compat.selected_rows_values(_compat.gradient_of(embedding.weight)).tolist() == [[1, 1]]


def test_amp_state():
    assert _compat.amp_state().use_master_grad is False


def test_optimizer_state():
    weight = paddle.nn.Linear(1, 1).weight
    optimizer = paddle.optimizer.Adam(0.5, parameters=[weight], multi_precision=True)
    weight.sum().backward()
    optimizer.step()
    assert _compat.parameter_groups(optimizer)[0] is weight
    assert _compat.learning_rate(optimizer) == 0.5
    assert list(_compat.accumulators(optimizer)["moment1"]) == [weight.name]
    assert getattr(optimizer, _compat.HAVE_ACCUMULATORS) == {weight.name}
    assert getattr(optimizer, _compat.MULTI_PRECISION) is True
    assert _compat.master_weight_namer(optimizer)(weight).startswith(weight.name)
    _compat.master_weights(optimizer)[weight.name] = weight
    state = optimizer.state_dict()
    assert list(state.pop("master_weights")) == [weight.name]

    fresh = paddle.optimizer.Adam(parameters=[weight])
    fresh.set_state_dict(state)
    assert getattr(fresh, _compat.PENDING_STATE).keys() == state.keys()


def test_wrappers():
    layer = paddle.nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="single-card"):
        assert getattr(paddle.DataParallel(layer), _compat.WRAPPED_LAYER) is layer
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
    assert _compat.LOOKAHEAD_STEP in vars(paddle.incubate.LookAhead(optimizer))
    stage = dist.ShardingStage1("dp", dist.ProcessMesh([0], dim_names=["dp"]))
    sharded = dist.shard_optimizer(optimizer, stage)
    assert vars(sharded)[_compat.WRAPPED_OPTIMIZER] is optimizer
    assert getattr(optimizer, _compat.SHARDING_STAGE) is stage
