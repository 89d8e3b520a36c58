"""Tensor subclasses that consist of inner tensors, on one rank and on several."""

import sys
from argparse import Namespace
from datetime import timedelta

import pytest
import torch
from launch import launch
from support import Job, assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import headrace as hr

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Scaled(torch.Tensor):
    """Stands for `inner * scale`."""

    def __new__(cls, inner, scale):  # noqa: ARG004
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, inner, scale, _size, _strides):
        return cls(inner["inner"].clone() if cls is Copying else inner["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, _types, args, kwargs=None):
        if function is torch.ops.aten.copy_.default:
            args[0].inner.copy_(args[1] / args[0].scale)
            return args[0]
        return cls(function(args[0].inner, *args[1:], **kwargs or {}), args[0].scale)


class Copying(Scaled):
    pass


def test_a_live_subclass_is_filled_unless_its_settings_differ(ckpt):
    ckpt.save(0, {"nested": Scaled(Scaled(torch.arange(3.0), 2.0), 3.0), "plain": torch.ones(3)})
    nested, plain = Scaled(Scaled(torch.zeros(3), 2.0), 3.0), Scaled(torch.zeros(3), 2.0)
    ckpt.restore({"nested": nested, "plain": plain})
    assert (nested.inner.inner.tolist(), plain.inner.tolist()) == ([0, 1, 2], [0.5] * 3)
    for wrong, words in [
        (Scaled(Scaled(torch.zeros(3), 5.0), 3.0), r"nested\.inner has the settings 5\.0"),
        (torch.zeros(3), "nested is a Tensor, but was saved as a .*Scaled"),
    ]:
        with pytest.raises(hr.MismatchError, match=words):
            ckpt.restore({"nested": wrong})


def test_a_new_subclass_needs_a_registered_class(ckpt):
    ckpt.save(0, {"value": Copying(torch.arange(3.0), 2.0)})
    with pytest.warns(UserWarning, match="Copying is not known here"):
        assert_same(ckpt.load()["value"], {"inner": torch.arange(3.0), "context": 2.0})
    with pytest.raises(hr.MismatchError, match="register_type"):
        ckpt.restore({"value": None})
    hr.register_type(Copying)
    got = ckpt.load()["value"]
    assert (type(got), got.inner.tolist(), got.scale) == (Copying, [0, 1, 2], 2.0)


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationIntxWeightConfig"]
)
def test_the_quantized_weights_of_torchao_round_trip(ckpt, run, cli, config):
    quantization = pytest.importorskip("torchao.quantization")

    def make():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        quantization.quantize_(model, getattr(quantization, config)())
        return model

    saved, restored, loaded, batch = make(), make(), make(), torch.randn(2, 64)
    ckpt.save(0, {"model": saved})
    ckpt.restore({"model": restored})
    loaded.load_state_dict(ckpt.load()["model"])
    assert_same([restored(batch), loaded(batch)], [saved(batch)] * 2)
    assert f"{type(saved[0].weight).__name__} of " in cli("show", run)
    assert "part of a tensor subclass" in cli("export", run, run.parent / "out", status=2)


@torch.compiler.set_stance("force_eager")
def test_training_with_quantized_weights_resumes(ckpt):
    training = pytest.importorskip("torchao.prototype.quantized_training")
    from torchao.optim import _AdamW
    from torchao.quantization import quantize_

    def make():
        quantize_(model := nn.Linear(64, 64), training.int8_weight_only_quantized_training())
        return Job(model, _AdamW)

    ckpt.save(0, (saved := make().train()).state)
    expected = saved.train(2).loss
    ckpt.restore((job := make()).state)
    assert_same(job.train(2).loss, expected)


def test_a_quantized_weight_of_bitsandbytes_needs_its_layer(ckpt, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or the import would ask the Hub for one
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64).to("cpu")
    with pytest.raises(hr.UsageError, match=r"weights\.weight: .* put the layer"):
        ckpt.save(0, {"weights": dict(layer.named_parameters())})


def elementwise(piece, size):
    mesh = init_device_mesh("cpu", (size,))
    return DTensor.from_local(Scaled(piece, 2.0), mesh, [Shard(0)])


def low_bit_job(seed):
    from torchao.optim import AdamW4bit

    torch.manual_seed(seed)
    # Of the second weight, one rank's piece is quantized and the other's is not.
    model = fully_shard(nn.Sequential(nn.Linear(64, 192), nn.Linear(192, 65)))
    return {"model": model, "optim": AdamW4bit(model.parameters())}


@torch.compiler.set_stance("force_eager")
def train(state):
    state["model"](torch.ones(2, 64)).square().mean().backward()
    state["optim"].step()
    state["optim"].zero_grad()
    return [each.to_local().detach().clone() for each in state["model"].parameters()]


def save_on_two_ranks(rank, size, folder):
    with hr.Checkpointer(folder / "run") as ckpt:
        train(saved := low_bit_job(0))
        scaled = elementwise(torch.full((2,), float(rank)), size)
        ckpt.save(0, saved | {"config": Namespace(scaled=scaled, wait=timedelta(1))})
        expected, fresh = train(saved), low_bit_job(1)
        for _ in range(2):  # The second time, the optimizer has state to fill.
            ckpt.restore(fresh)
            assert_same(train(fresh), expected)


def restore_on_one_rank(rank, size, folder):  # noqa: ARG001
    ckpt = hr.Checkpointer(folder / "run")
    config = Namespace(scaled=elementwise(torch.zeros(4), size), wait=None)
    ckpt.restore({"config": config})
    assert (config.scaled.to_local().inner.tolist(), config.wait.days) == ([0, 0, 1, 1], 1)
    hr.register_type(Scaled)
    assert ckpt.load(only="config")["config"].scaled.inner.tolist() == [0, 0, 1, 1]
    for per_rank in (None, "first"):
        with pytest.raises(hr.MismatchError, match=r"optim .*ranks"):
            ckpt.restore(low_bit_job(1), per_rank=per_rank)
    with pytest.warns(UserWarning, match="one rank's pieces"):
        moment = ckpt.load(only="optim", rank=1)["optim"]["state"]["model.0.weight"]["exp_avg"]
    assert (type(moment).__name__, moment.shape) == ("OptimState4bit", (96, 64))


def test_subclasses_in_dtensors_resume_and_reshard_if_they_are_elementwise(tmp_path):
    pytest.importorskip("torchao")
    launch(f"{__name__}:save_on_two_ranks", 2, tmp_path)
    launch(f"{__name__}:restore_on_one_rank", 1, tmp_path)
