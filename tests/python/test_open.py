"""`hr.open` on our own checkpoints, and the `rename` and `cast` of both kinds of restore."""

import collections
import itertools
import shutil

import numpy as np
import pytest
import torch
from support import Job, assert_same, flip, network
from torch import nn

import headrace as hr


def save(folder, step, state, **options):
    with hr.Checkpointer(folder) as saver:
        saver.restore({})
        return saver.save(step, state, **options).result()


@pytest.fixture(params=["open", "Checkpointer"])
def restore(request, tmp_path):
    opener = hr.open if request.param == "open" else hr.Checkpointer
    return lambda state, **options: opener(tmp_path).restore(state, **options)


def test_a_run_and_a_step_under_any_name_open_without_a_write(tmp_path):
    job, run = Job(network(8)), tmp_path / "run"
    save(run, 1, job.train().state, metrics={"loss": 2.5})
    first = job.snapshot()
    shutil.copytree(save(run, 2, job.train().state), tmp_path / "best")
    before = sorted(tmp_path.rglob("*"))

    assert (hr.open(run).step, hr.open(tmp_path / "best").step) == (2, 2)
    opened, fresh = hr.open(run, step=1), Job(network(8))
    assert (opened.restore(fresh.state), opened.metrics) == (1, {"loss": 2.5})
    assert_same(fresh.snapshot(), first)
    assert_same(dict(opened.load(only=["model"])["model"]), first[0])
    assert_same(opened.tensor("model", "3.bias"), first[0]["3.bias"])
    assert_same(opened.tensor("optim", "state.model.0.weight.exp_avg"), first[1][0]["exp_avg"])
    assert sorted(tmp_path.rglob("*")) == before


def test_what_is_absent_is_named(tmp_path):
    step = save(tmp_path / "run", 1, {"model": network(8)})
    for call, words in [
        (lambda: hr.open(tmp_path / "typo"), "typo does not exist"),
        (lambda: hr.open(tmp_path / "run", step=7), "no checkpoint of step 7"),
        (lambda: hr.open(step, step=7), "of step 1, not of step 7"),
        (lambda: hr.open(step).tensor("net", "0.bias"), "no entry 'net'; it has model"),
        (lambda: hr.open(step).tensor("model", "0"), "no tensor '0'"),
    ]:
        with pytest.raises(hr.UsageError, match=words):
            call()


def test_damage_is_skipped_at_opening_and_raised_at_reading(tmp_path):
    model = network(8)
    older, newer = (save(tmp_path, step, {"model": model}) for step in (1, 2))
    flip(newer / "manifest.json", -10)
    flip(older / "model.safetensors", -1)
    with pytest.warns(UserWarning, match="step-2"):
        opened = hr.open(tmp_path)
    with pytest.raises(hr.DamageError, match="partly overwritten"):
        opened.restore({"model": model})
    with pytest.raises(hr.DamageError, match="step-2"):
        hr.open(tmp_path, step=2)


def named(**layers):
    return nn.Sequential(collections.OrderedDict(layers))


def test_the_optimizer_follows_renamed_and_skipped_parameters(tmp_path, restore):
    old = Job(named(body=nn.Linear(4, 4), gone=nn.Linear(4, 4), head=nn.Linear(4, 2))).train()
    save(tmp_path, 1, old.state)
    new = Job(named(trunk=nn.Linear(4, 4), head=nn.Linear(4, 3)))
    head = new.model.head.weight.detach().clone()
    restore(new.state, rename=lambda n: n.replace("body", "trunk") if "body" in n else None)
    assert_same(new.model.trunk.state_dict(), old.model.body.state_dict())
    assert_same(new.optim.state[new.model.trunk.bias], old.optim.state[old.model.body.bias])
    assert torch.equal(new.model.head.weight, head)
    assert len(new.optim.state) == 2


def test_a_rename_moves_tensors_between_containers(tmp_path, restore):
    layer = nn.Linear(2, 2)
    save(tmp_path, 1, {"nets": {"a": layer, "count": 3}})
    state = {"nets": {"b": nn.Linear(2, 2)}}
    restore(state, rename=lambda name: "b" + name[1:])
    assert_same(state["nets"]["b"].state_dict(), layer.state_dict())
    assert list(state["nets"]) == ["b", "count"]
    with pytest.raises(hr.UsageError, match=r"both 'a\.weight' and 'a\.bias'"):
        restore(state, rename=lambda _: "b.bias")


def test_casts_give_the_bits_that_pytorch_gives(tmp_path):
    kinds = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
    values = torch.randn(70, 50, dtype=torch.float64) * torch.logspace(-8, 1.5, 50)
    save(tmp_path, 1, {str(kind): values.to(kind) for kind in kinds})
    opened = hr.open(tmp_path)
    for saved, live in itertools.product(kinds, kinds):
        for target in torch.empty(70, 50, dtype=live), torch.empty(50, 70, dtype=live).T:
            opened.restore({str(saved): target}, cast=True)
            assert_same(target, values.to(saved).to(live))


def test_a_cast_covers_large_tensors_and_only_floats(tmp_path, restore):
    large = torch.randn(3, 3_000_001)
    save(tmp_path, 1, {"large": large, "counts": torch.arange(3)})
    array = np.empty(large.shape, np.float16)
    with pytest.raises(hr.MismatchError, match="pass cast=True"):
        restore({"large": array})
    restore({"large": array}, cast=True)
    assert_same(array, large.half().numpy())
    with pytest.raises(hr.MismatchError, match="saved as I64"):
        restore({"counts": torch.empty(3)}, cast=True)


def test_optimizer_state_is_cast_with_its_parameter(tmp_path, restore):
    job = Job(nn.Linear(4, 4)).train()
    save(tmp_path, 1, job.state)
    narrow = Job(nn.Linear(4, 4).bfloat16())
    restore(narrow.state, cast=True)
    saved, restored = job.optim.state[job.model.bias], narrow.optim.state[narrow.model.bias]
    assert_same(restored["exp_avg"], saved["exp_avg"].bfloat16())
    assert_same(restored["step"], saved["step"])
    narrow.train()
