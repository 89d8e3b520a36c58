"""Containers and memory that were shared come back shared, and tensors keep their attributes."""

import numpy as np
import pytest
import torch
from support import assert_same
from torch import nn

import headrace as hr


def size_of(folder):
    return sum(each.stat().st_size for each in folder.iterdir())


def test_a_shared_container_comes_back_as_one_within_and_across_entries(ckpt):
    items = [1, torch.ones(2)]
    state = {"a": {"x": items, "y": items, "equal": list(items)}, "b": items}
    ckpt.save(0, state)
    blank = {"a": {"x": [], "y": [], "equal": []}, "b": None}
    first, second = blank["a"]["x"], blank["a"]["y"]
    ckpt.restore(blank)
    for got in ckpt.load(), blank:
        assert_same(got, state)
        assert got["a"]["x"] is got["a"]["y"] is got["b"] is not got["a"]["equal"]
    assert blank["b"] is first
    assert_same(second, items)
    assert_same(ckpt.load(only="b"), {"b": items})


def test_separate_live_tensors_are_both_filled_from_a_shared_container(ckpt):
    ckpt.save(0, dict.fromkeys("ab", [torch.ones(2)]))  # noqa: RUF024
    a, b = torch.zeros(2), torch.zeros(2)
    state = {"a": [a], "b": [b]}
    ckpt.restore(state)
    assert state["b"][0] is b
    assert a.tolist() == b.tolist() == [1, 1]


@pytest.mark.parametrize("order", [("log", "items"), ("items", "log")])
def test_a_loader_is_not_given_the_live_list_that_it_clears(ckpt, order):
    class Log:
        def __init__(self, items):
            self.items = items

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, state):
            self.items.clear()
            self.items.extend(state["items"])

    def state_of(log):
        return {key: log if key == "log" else log.items for key in order}

    ckpt.save(0, state_of(Log([1, 2])))
    state = state_of(log := Log([]))
    ckpt.restore(state)
    assert log.items == [1, 2]
    assert state["items"] is log.items


@pytest.mark.parametrize("kind", [list, tuple])
def test_sharing_at_each_level_does_not_multiply_the_size(ckpt, kind):
    value = [0]
    for _ in range(50):
        value = kind([value, value])
    assert size_of(ckpt.save(0, {"v": value}).result()) < 10_000
    state = {"v": value}
    ckpt.restore(state, rename=str.lower)
    for got in state["v"], ckpt.load()["v"]:
        assert got[0] is got[1]


def test_a_cycle_is_refused_where_it_closes(ckpt):
    parent = {"children": []}
    parent["children"].append({"parent": parent})
    with pytest.raises(hr.UsageError, match=r"save t\.children\.0\.parent: it contains itself"):
        ckpt.save(0, {"t": parent})


def test_a_state_dict_keeps_the_versions_of_its_modules(ckpt):
    model = nn.Sequential(nn.BatchNorm1d(2))
    ckpt.save(0, {"dict": model.state_dict(), "module": model})
    for got in ckpt.load().values():
        assert got._metadata == model.state_dict()._metadata


def test_a_tensor_keeps_requires_grad(ckpt):
    leaf = torch.ones(2, requires_grad=True)
    ckpt.save(0, {"leaf": leaf, "detached": leaf.detach()})
    got = ckpt.load()
    assert got["leaf"].requires_grad
    assert got["leaf"].is_leaf
    assert not got["detached"].requires_grad
    assert_same(got["leaf"].detach(), leaf.detach())


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray])
def test_overlapping_windows_are_stored_once_and_share_memory_again(ckpt, wrap):
    def windows(array):
        return [wrap(array[i : i + 900, ::-1][:, ::-1]).T for i in range(50, 100)]

    frames = np.arange(20_000, dtype=np.float32).reshape(1000, 20)
    assert size_of(ckpt.save(0, {"w": windows(frames)}).result()) < 1.5 * frames.nbytes
    got = ckpt.load()["w"]
    assert_same(got, windows(frames))
    got[0][3, 1] = -1
    assert got[1][3, 0] == -1

    apart = [wrap(np.zeros((20, 900), np.float32)) for _ in got]
    for live in apart, windows(np.zeros_like(frames)):
        ckpt.restore({"w": list(live)})
        assert_same(live, windows(frames))
    with pytest.raises(hr.MismatchError, match=r"w\.0 is float32\[3\]"):
        ckpt.restore({"w": [wrap(np.zeros(3, np.float32))]})


def test_a_view_of_a_weight_shares_its_memory_and_the_model_keeps_its_names(ckpt):
    weight = torch.randn(4, 3)
    state = {"model": {"w": weight, "head": weight[:2]}, "row": weight[1]}
    folder = ckpt.save(0, state).result()
    assert_same(hr.open(folder).tensor("model", "head"), weight[:2])
    got = ckpt.load()
    assert_same(got, state)
    got["row"].zero_()
    assert not got["model"]["w"][1].any()
    assert_same(ckpt.load(only="row"), {"row": weight[1]})


@pytest.mark.parametrize("shape", [(), (3, 5), (9, 1 << 20)])
def test_untied_weights_restore_into_a_tied_model_only_if_they_are_equal(ckpt, shape):
    def model_of(first, second):
        return {"model": nn.ParameterList([first, second])}

    weight, tied = torch.randn(shape), nn.Parameter(torch.zeros(shape))
    almost = weight.clone()
    almost.view(-1)[-1] += 1
    ckpt.save(0, model_of(weight, weight.clone()))
    ckpt.save(1, model_of(weight, almost))
    with pytest.raises(hr.MismatchError, match=r"model\.1 is tied to model\.0"):
        ckpt.restore(model_of(tied, tied))
    assert not tied.any()
    ckpt.restore(model_of(tied, tied), step=0)
    assert torch.equal(tied, weight)
