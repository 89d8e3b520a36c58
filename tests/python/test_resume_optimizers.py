"""Optimizers that are regrouped, or that keep unusual state, resume exactly or are refused."""

import copy

import numpy as np
import pytest
import torch
from support import Job, assert_same
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler as schedulers

import headrace as hr


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def grouped(*groups):
    """Each group is a list of layer numbers. Its learning rate follows from the first."""
    model = layers()
    optimizer = optim.AdamW(
        {"params": [p for i in each for p in model[i].parameters()], "lr": 0.1 + each[0]}
        for each in groups
    )
    return {"model": model, "optim": optimizer, "sched": schedulers.StepLR(optimizer, 2)}


def test_a_split_group_is_refused_and_otherwise_keeps_its_settings(ckpt):
    ckpt.save(0, grouped([0, 1]))
    state = grouped([0], [1])
    with pytest.raises(hr.MismatchError, match=r"groups\.1 has only a part of the saved group 0"):
        ckpt.restore(state)
    with pytest.warns(UserWarning, match="sched keeps its settings"):
        ckpt.restore(state, strict=False)
    assert [each["lr"] for each in state["optim"].param_groups] == [0.1, 1.1]
    assert state["sched"].base_lrs == [0.1, 1.1]


def test_reordered_groups_are_refused_with_their_scheduler(ckpt):
    ckpt.save(0, grouped([0], [1]))
    with pytest.raises(
        hr.MismatchError, match=r"sched keeps its settings by the order .* of optim"
    ):
        ckpt.restore(grouped([1], [0]))
    assert ckpt.restore(grouped([0], [1])) == 0


def test_a_flat_history_is_refused_for_reordered_parameters(ckpt):
    ckpt.save(0, Job(layers(), optim.LBFGS, max_iter=2).train().state)
    job = Job(layers(), lambda parameters: optim.LBFGS([*parameters][::-1]))
    with pytest.raises(hr.MismatchError, match="in the saved order"):
        ckpt.restore(job.state)


LAYOUTS = {
    "column-major": lambda: torch.randn(8, 8).T,
    "row-major": lambda: torch.randn(8, 8),
    "gaps": lambda: torch.randn(8, 8)[:, :3],
    "diagonal": lambda: torch.randn(8, 8).diagonal(),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("transposed", [False, True])
def test_state_keeps_its_strides_whatever_its_parameter_has(ckpt, transposed):
    def make():
        weight = nn.Parameter(torch.randn(8, 8).T if transposed else torch.randn(8, 8))
        return {"weight": weight, "optim": optim.SGD([weight])}

    saved, fresh = make(), make()
    wanted = {name: each() for name, each in LAYOUTS.items()}
    saved["optim"].state[saved["weight"]] = wanted | {"nested": [wanted["gaps"].T]}
    ckpt.save(0, saved)
    for _ in range(2):  # the second time, there is state of the wrong layout to fill
        ckpt.restore(fresh)
        got = fresh["optim"].state[fresh["weight"]]
        assert got.pop("nested")[0].stride() == (1, 8)
        assert_same(got, wanted)
        assert [each.stride() for each in got.values()] == [t.stride() for t in wanted.values()]
        got["row-major"], got["column-major"] = got["column-major"], got["row-major"]


def test_new_tensors_keep_their_layout_unless_it_overlaps_or_wastes_memory(ckpt):
    tensors = [torch.ones(2, 3).T, torch.ones(3).expand(2, 3), torch.ones(512, 512)[:, :2].T]
    ckpt.save(0, {"tensors": tensors, "array": np.ones((2, 3)).T})
    loaded = ckpt.load()
    assert_same(loaded["tensors"], tensors)
    assert [each.stride() for each in loaded["tensors"]] == [(1, 3), (3, 1), (1, 2)]
    assert loaded["array"].flags.f_contiguous


class Counting(optim.Optimizer):
    """Its parameters share one counter, and its float32 sums are saved negated."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        count = self.state[parameters[0]].get("count", torch.zeros(())).add_(1)
        for p in parameters:
            state = self.state[p]
            state.setdefault("count", count)
            state["sum"] = state.get("sum", 0) + p.grad.float() / 3
            state["shape"] = np.array(p.shape)
            p.sub_(state["sum"] / state["count"])

    def state_dict(self):
        packed = super().state_dict()
        return packed | {"state": {k: v | {"sum": -v["sum"]} for k, v in packed["state"].items()}}

    def load_state_dict(self, packed):
        super().load_state_dict(packed)
        for values in self.state.values():
            values["sum"] = -values["sum"]


class Holder:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {"inner": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["inner"])


class Proxy(optim.Optimizer):
    """Shares the attributes of the optimizer inside it, and so its hooks."""

    def __init__(self, inner):
        vars(self).update(vars(inner), inner=inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("wrap", [lambda each: each, Holder, Proxy], ids=["bare", "held", "proxy"])
def test_what_an_optimizers_loader_makes_of_exact_state_stays(ckpt, wrap):
    saved, job = (Job(layers().bfloat16(), Counting) for _ in range(2))
    ckpt.save(0, saved.train(2).state | {"optim": wrap(saved.optim)})
    expected = saved.train(2).snapshot()
    ckpt.restore(job.state | {"optim": wrap(job.optim)})
    assert_same(job.train(2).snapshot(), expected)
    assert "__setstate__" not in vars(job.optim)


class Opaque(optim.AdamW):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        (inner,) = state.values()
        super().load_state_dict(inner)


def mixed_precision(kind=optim.AdamW):
    model = layers().bfloat16()
    return {"model": model, "optim": kind([p.detach().float() for p in model.parameters()])}


def train_masters(state):
    state["model"](torch.ones(2, 8).bfloat16()).square().sum().backward()
    masters = state["optim"].param_groups[0]["params"]
    for live, master in zip(state["model"].parameters(), masters, strict=True):
        master.grad, live.grad = live.grad.float(), None
    state["optim"].step()
    for live, master in zip(state["model"].parameters(), masters, strict=True):
        live.data.copy_(master)
    return masters


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, Opaque])
def test_master_weights_are_saved_with_their_optimizer(ckpt, kind):
    saved, fresh = mixed_precision(kind), mixed_precision(kind)
    train_masters(saved)
    ckpt.save(0, saved)
    ckpt.restore(fresh)
    assert_same(train_masters(fresh), train_masters(saved))


def test_a_checkpoint_without_master_weights_opens_with_a_warning(ckpt):
    saved = mixed_precision()
    train_masters(saved)
    ckpt.save(0, saved | {"optim": saved["optim"].state_dict()})
    with pytest.warns(UserWarning, match="optim updates 4 tensors that this restore does not fill"):
        assert ckpt.restore(mixed_precision()) == 0


def test_weights_that_are_frozen_or_elsewhere_in_the_state_are_not_saved_again(ckpt):
    job = Job(layers())
    job.model[0].requires_grad_(False)
    ckpt.save(0, {"head": job.train().model[1].state_dict(), "optim": job.optim})
    assert ckpt.load()["optim"]["param_values"] == {}


@pytest.mark.filterwarnings("ignore:.*does not reach the optimizer")
def test_a_step_raises_until_a_restored_state_dict_is_loaded(ckpt):
    saved, job = Job(layers()).train(), Job(layers())
    ckpt.save(0, saved.state)
    expected = saved.train().snapshot()
    state = job.state | {"optim": job.optim.state_dict()}
    ckpt.restore(state)
    with pytest.raises(hr.UsageError, match="AdamW never loaded it"):
        job.optim.step()
    job.optim.load_state_dict(state["optim"])
    assert_same(job.train().snapshot(), expected)

    # A dict beside the optimizer itself is only a record.
    ckpt.save(1, job.state | {"best": job.optim.state_dict()})
    ckpt.restore(job.state | {"best": copy.deepcopy(job.optim.state_dict())})
    job.train()


@pytest.mark.filterwarnings("ignore:.*does not reach the optimizer")
def test_each_of_two_alike_state_dicts_has_to_be_loaded(ckpt):
    ckpt.save(0, {name: Job(layers()).train().optim.state_dict() for name in "ab"})
    first, second, unrelated = (Job(layers()) for _ in range(3))
    state = {"a": first.optim.state_dict(), "b": second.optim.state_dict()}
    ckpt.restore(state)
    first.optim.load_state_dict(state["a"])
    first.train()
    with pytest.raises(hr.UsageError, match="a or b, but this AdamW never loaded it"):
        second.optim.step()
    second.optim.load_state_dict(state["b"])
    second.train()
    unrelated.train()


@pytest.mark.filterwarnings("ignore:.*does not reach the optimizer")
def test_the_state_dicts_of_distributed_checkpoint_resume(ckpt):
    saved, job = (Job(layers(), optim.SGD, lr=rate) for rate in (0.1, 0.2))
    ckpt.save(0, {"optim": get_optimizer_state_dict(saved.model, saved.optim)})
    state = {"optim": get_optimizer_state_dict(job.model, job.optim)}
    ckpt.restore(state)
    set_optimizer_state_dict(job.model, job.optim, state["optim"])
    assert job.train().optim.param_groups[0]["lr"] == 0.1


def test_a_restored_state_dict_reaches_its_scheduler(ckpt):
    saved, fresh = grouped([0, 1]), grouped([0, 1])
    saved["optim"].step()
    saved["sched"].step()
    ckpt.save(0, saved)
    ckpt.restore(fresh | {"sched": fresh["sched"].state_dict()})
    assert fresh["sched"].last_epoch == 1
