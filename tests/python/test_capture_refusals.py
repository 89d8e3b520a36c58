"""What `hr.torch.capture` refuses."""

import copy
import itertools
import random
import time

import pytest
import torch
from capturing import Branches, batch, captured, gradients
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr


def _refused(model, optimizer, log):
    scales = itertools.chain([1] * 5, itertools.count())

    def with_rate(_):
        optimizer.param_groups[0]["lr"] = 0.5
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1

    def rebind(_):
        model.head.bias.data = model.head.bias.data + 1

    return {
        "reads a tensor's value with aten._local_scalar": lambda x: x if x.sum() > 0 else -x,
        "tolist|copies to the host": lambda x: x.tolist(),
        "numpy|copies to the host": lambda x: x.detach().cpu().numpy(),
        "aten.nonzero.*shape that depends on data": torch.nonzero,
        "aten.index.*shape that depends on data": lambda x: x[x > 0],
        "changes the length of log in each call": lambda x: log.append(x),
        "changes the memory of .* in each call": rebind,
        "a generator of Python": lambda x: x * random.random(),
        "differs between two calls.*aten.mul": lambda x: x * time.perf_counter_ns(),
        "advance the iterator scales": lambda x: x * next(scales),
        "options both before and after a step": with_rate,
        "closure to SGD.step": lambda x: optimizer.step(lambda: x),
        "sets the state of a generator": lambda x: torch.manual_seed(0) and torch.rand_like(x),
        "checkpointing around dropout": lambda x: (
            checkpoint(nn.Dropout(), x.requires_grad_(), use_reentrant=False).sum().backward()
        ),
        "calls copy of headrace,": lambda x: hr.copy(x.detach(), x.detach().clone()),
        "no operator of PyTorch has filled": lambda x: torch.empty_like(x) + 1,
        "sparse": lambda x: x.to_sparse(),
    }


@pytest.mark.parametrize("words", _refused(Branches(), None, []))
def test_a_refusal_names_its_cause_and_changes_nothing(words, real_device):
    model, log = Branches().to(real_device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    refused = _refused(model, optimizer, log)[words]

    def step(x):
        result = model(x)
        result.sum().backward()
        optimizer.step()
        return refused(result.detach())

    def state():
        drawn = hr.torch.Rng().state_dict()
        return copy.deepcopy((dict(model.state_dict()), optimizer.state_dict(), drawn, log))

    before = state()
    with pytest.raises(hr.UsageError, match=f"step cannot be captured, since it .*(?:{words})"):
        hr.torch.capture(step, batch(0, real_device))
    assert_same(state(), before)
    assert gradients(model) == [None] * 14
    assert "step" not in vars(optimizer)


def test_a_lazy_module_has_to_run_first(real_device):
    model, x = nn.Sequential(nn.LazyLinear(3, device=real_device)), batch(0, real_device)
    with pytest.raises(hr.UsageError, match="a lazy module; call that module once first"):
        captured(model, x)
    assert_same(model(x), captured(model, x)(x))
