"""The optimizers of other libraries resume exactly wherever they do with `torch.save`.

A sample runs by default. With HEADRACE_ALL_OPTIMIZERS=1, every optimizer of each library does.
"""

import functools
import io
import os
import random
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import headrace as hr

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = {
    "pytorch_optimizer": [
        "Conda",
        "Kron",
        "Lookahead",
        "Ranger21",
        "ScalableShampoo",
        "SOAP",
        "SPAM",
        "TRAC",
    ],
    "torchao.optim": ["AdamW8bit", "Adam4bit", "AdamWFp8"],
    "bitsandbytes.optim": ["AdamW8bit", "Lion"],
}
WRAPPERS = {
    "Lookahead",
    "Magma",
    "OrthoGrad",
    "PCGrad",
    "SafeFP16Optimizer",
    "ScheduleFreeWrapper",
    "TRAC",
}
SHARPNESS_AWARE = {"FriendlySAM", "LookSAM", "SAM"}
ARGUMENTS = {
    "Ranger21": {"num_iterations": 20},
    "BSAM": {"num_data": 8},
    "SaRA": {"threshold": 1.0},
}
ARGUMENTS |= {name: {"momentum": 0.9} for name in ("PID", "QHM", "SGDP", "SGDW")}


def library(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # or bitsandbytes would ask the Hub for one
        return pytest.importorskip(name)


def optimizers_of(name):
    if not os.environ.get("HEADRACE_ALL_OPTIMIZERS"):
        return SAMPLE[name]
    kinds = {k: v for k, v in vars(library(name)).items() if isinstance(v, type)}
    kinds = {k: v for k, v in kinds.items() if v.__module__.startswith(name)}
    return [k for k, v in kinds.items() if issubclass(v, torch.optim.Optimizer) or k in WRAPPERS]


def make(kind, dtype, seed):
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(seed)
    # Low-bit optimizers quantize the state of parameters with at least 4,096 elements.
    width = 8 if kind.__module__.startswith("pytorch_optimizer") else 64
    model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4)).to(dtype)
    name, parameters = kind.__name__, list(model.parameters())
    if name in WRAPPERS:
        optimizer = kind(torch.optim.AdamW(parameters), **{"s_prev": 1.0} if name == "TRAC" else {})
    elif name in SHARPNESS_AWARE:
        optimizer = kind(parameters, torch.optim.AdamW)
    elif name in {"AdamMini", "AdaLOMO", "LOMO"}:
        optimizer = kind(model)
    elif name == "SpectralSphere":
        optimizer = kind([each for each in parameters if each.ndim == 2])
    elif name == "GSAM":
        optimizer = kind(
            parameters, torch.optim.AdamW(parameters), model, mock.Mock(step=lambda: 0.1)
        )
    elif name == "WSAM":
        optimizer = kind(model, parameters, torch.optim.AdamW)
    elif "Muon" in name or name == "AdaGO":
        optimizer = kind([{"params": [each], "use_muon": each.ndim == 2} for each in parameters])
    else:
        needs_momentum = ("SGD" in name or "LARS" in name) and width == 64
        extra = {"lr": 0.01, "momentum": 0.9} if needs_momentum else {}
        optimizer = kind(parameters, **ARGUMENTS.get(name, extra))
    getattr(optimizer, "train", list)()
    return {"model": model, "optim": optimizer, "rng": hr.torch.Rng()}


def train(state, steps):
    model, optimizer = state["model"], state["optim"]
    name, weight = type(optimizer).__name__, model[0].weight

    def closure():
        model.zero_grad()
        with torch.enable_grad():
            loss = model(batch).square().mean()
            loss.backward(create_graph=name in {"AdaHessian", "SophiaH"})
        return (None, loss.detach()) if name == "GSAM" else loss.detach()

    for _ in range(steps):
        batch = torch.randn(4, len(weight), dtype=weight.dtype)
        if "LOMO" in name:
            optimizer.fused_backward(model(batch).square().mean(), 0.01)
        else:
            closure()
            optimizer.step(*[closure] if "SAM" in name or name in {"AliG", "LBFGS"} else [])
    assert all(each.isfinite().all() for each in model.parameters())
    return [each.detach().view(torch.uint8).tolist() for each in model.parameters()]


def save_and_follow_refusals(ckpt, state):
    """Some optimizers keep objects in their state. The refusal gives the line to register each."""
    for _ in range(5):
        try:
            return ckpt.save(0, state)
        except hr.UsageError as error:
            line = re.search(r"hr\.register_type\([\w.]+\)", str(error))[0]
            exec(line, {"hr": hr, **sys.modules})
    return ckpt.save(0, state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in SAMPLE for name in optimizers_of(module)]
)
@torch.compiler.set_stance("force_eager")
def test_an_optimizer_resumes_exactly(ckpt, module, name, dtype):
    new = functools.partial(make, getattr(library(module), name), dtype)
    try:
        train(unbroken := new(0), 3)
    except Exception as error:
        pytest.skip(f"does not train here: {error!r}"[:200])
    save_and_follow_refusals(ckpt, unbroken)
    pickled = io.BytesIO()
    torch.save({key: each.state_dict() for key, each in unbroken.items()}, pickled)
    expected = train(unbroken, 8)

    ckpt.restore(resumed := new(1))
    if train(resumed, 8) != expected:
        stock = new(1)
        for key, each in torch.load(io.BytesIO(pickled.getvalue()), weights_only=False).items():
            stock[key].load_state_dict(each)
        assert train(stock, 8) != expected
        pytest.skip("its state dict is incomplete, so torch.save does not resume it either")


def test_the_host_weights_of_torchaos_offloading_optimizer_are_restored(ckpt, monkeypatch):
    """Its next step would otherwise undo the restore. Mocks stand in for its device's streams."""
    offload = library("torchao.optim.cpu_offload")
    unpinned = mock.Mock(wraps=torch, cuda=mock.MagicMock())
    unpinned.optim, unpinned.empty_like = torch.optim, lambda like, **_: torch.empty_like(like)
    monkeypatch.setattr(offload, "torch", unpinned)
    monkeypatch.setattr(offload, "get_available_devices", lambda: ["cuda"])
    train(unbroken := make(offload.CPUOffloadOptimizer, torch.float32, 0), 2)
    ckpt.save(0, unbroken)
    expected = train(unbroken, 2)
    ckpt.restore(resumed := make(offload.CPUOffloadOptimizer, torch.float32, 1))
    assert train(resumed, 2) == expected
