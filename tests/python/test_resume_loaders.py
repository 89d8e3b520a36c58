"""Modules and other objects that load their state in a way of their own."""

import dataclasses
import random
import sys

import pytest
import torch
from support import Job, assert_same
from torch import nn
from torch.optim import lr_scheduler as schedulers

import headrace as hr
from headrace._state._type_registry import TYPES


class WarmUp(schedulers.LRScheduler):
    """The inherited state dict has the scheduler that follows, as an object."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.after.step()


def scheduled():
    job = Job(nn.Linear(4, 4))
    job.state["sched"] = WarmUp(job.optim, schedulers.CosineAnnealingLR(job.optim, 9))
    return job


@pytest.mark.parametrize("marked", [True, False], ids=["marked", "from an earlier release"])
def test_an_object_in_anothers_state_dict_stays_an_object(ckpt, monkeypatch, marked):
    def advance(job):
        for _ in range(3):
            job.train().state["sched"].step()
        return job

    if not marked:
        for kind in (WarmUp, schedulers.CosineAnnealingLR):
            monkeypatch.setitem(TYPES, kind, dataclasses.replace(TYPES[kind], is_object=False))
    saved, job = advance(scheduled()), scheduled()
    ckpt.save(0, saved.state)
    expected = advance(saved).snapshot()
    ckpt.restore(job.state)
    assert_same(advance(job).snapshot(), expected)


class Box:
    def __init__(self, content):
        self._content = content

    def state_dict(self):
        return {"items": [self._content]}

    def load_state_dict(self, state):
        (self._content,) = state["items"]


def test_a_nested_object_has_to_exist(ckpt):
    saved, fresh = Job().train(), Job()
    ckpt.save(0, {"box": Box(saved.state)})
    with pytest.raises(hr.MismatchError, match=r"box\.items\.0\.model was saved as an object"):
        ckpt.restore({"box": Box(None)})
    box = Box(fresh.state)
    ckpt.restore({"box": box})
    assert box._content["optim"] is fresh.optim
    assert_same(fresh.snapshot(), saved.snapshot())


def test_a_loader_gets_a_generator_that_has_its_state(ckpt):
    class Copying(Box):
        def load_state_dict(self, state):
            self._content.setstate(state["items"][0].getstate())

    ckpt.save(0, {"box": Copying(random.Random(1))})
    generator = random.Random(2)
    ckpt.restore({"box": Copying(generator)})
    assert generator.getstate() == random.Random(1).getstate()


class ResetsInLoad(nn.Linear):
    def load_state_dict(self, state):
        self.reset_parameters()
        return super().load_state_dict(state)


class ResetsInLayer(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        self.reset_parameters()
        super()._load_from_state_dict(*arguments)


def resets_in_hook(*sizes):
    layer = nn.Linear(*sizes)
    layer.register_load_state_dict_pre_hook(lambda module, *_: module.reset_parameters())
    return nn.Sequential(layer)


@pytest.mark.parametrize("make", [ResetsInLoad, ResetsInLayer, resets_in_hook])
def test_a_loader_may_reset_its_module_before_it_reads(ckpt, make):
    saved, fresh = make(3, 3), make(3, 3)
    ckpt.save(0, {"model": saved})
    ckpt.restore({"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())


def test_a_value_that_a_module_saves_but_does_not_load_is_refused(ckpt):
    class Scaled(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

        def _save_to_state_dict(self, destination, prefix, _keep_vars):
            destination[prefix + "scale"] = torch.tensor(self.scale)

    ckpt.save(0, {"model": nn.Sequential(Scaled(2.0))})
    ckpt.restore({"model": nn.Sequential(Scaled(2.0))})
    with pytest.raises(hr.MismatchError, match=r"gives 0\.scale, but its load_state_dict ignores"):
        ckpt.restore({"model": nn.Sequential(Scaled(3.0))})


@pytest.mark.parametrize("kind", ["4 bits", "4 bits, nested", "8 bits"])
def test_layers_of_bitsandbytes_get_their_quantization_state(ckpt, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or the import would ask the Hub for one
    bnb = pytest.importorskip("bitsandbytes")

    def make(seed):
        torch.manual_seed(seed)
        if kind == "8 bits":
            layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
        else:
            layer = bnb.nn.Linear4bit(64, 64, compress_statistics="nested" in kind)
        return nn.Sequential(layer).to("cpu")

    saved, x = make(0), torch.randn(2, 64)
    ckpt.save(0, {"model": saved})
    for seed in range(1, 5):
        fresh = make(seed)
        if seed % 2:
            fresh(x)
        ckpt.restore({"model": fresh})
        assert_same(fresh(x), saved(x))


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_resumes(ckpt):
    quantization = pytest.importorskip("torch.ao.quantization")

    def make():
        model = nn.Sequential(nn.Linear(8, 8), quantization.QuantStub(), nn.Linear(8, 8))
        model.qconfig = quantization.get_default_qat_qconfig()
        return Job(quantization.prepare_qat(model))

    saved, job = make().train(2), make()
    ckpt.save(0, saved.state)
    expected = saved.train(2).snapshot()
    ckpt.restore(job.state)
    assert_same(job.train(2).snapshot(), expected)
