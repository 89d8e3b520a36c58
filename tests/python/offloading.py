"""What the tests of offloading share. They take `device`, and run on the host and on a GPU."""

import contextlib
import gc
import os

import pytest
import torch
from torch import nn

import headrace as hr
from headrace import _native
from headrace.torch._offload import _history


@contextlib.contextmanager
def offloading_on(name, monkeypatch):
    """On the host, streams that lag stand in for the link."""
    if name == "cpu":
        monkeypatch.setenv("HEADRACE_REORDER", "7")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    _history.forget()
    yield torch.device(name)
    _history.forget()


@pytest.fixture(name="device")
def host(monkeypatch):
    with offloading_on("cpu", monkeypatch) as device:
        yield device


@pytest.fixture(name="copies")
def noted_copies(monkeypatch):
    """Lists the direction and the bytes of each copy that an offload launches."""
    noted, launch = [], _native.copy_in_stream_order

    def noting(on_device, on_host, to_host):
        noted.append(("out" if to_host else "in", sum(each.nbytes for each in on_host)))
        return launch(on_device, on_host, to_host)

    monkeypatch.setattr(_native, "copy_in_stream_order", noting)
    return noted


@contextlib.contextmanager
def pinned_room(size):
    """Leaves `size` bytes of the pinned budget, whatever other tests still hold."""
    gc.collect()
    budget = os.sysconf("SC_PHYS_PAGES") // 2 * os.sysconf("SC_PAGE_SIZE")
    hr.set_pinned_budget(budget)
    taken = []
    for bit in reversed(range(48)):
        with contextlib.suppress(hr.OutOfMemoryError):
            taken.append(_native.Reservation(1 << bit))
    hr.set_pinned_budget(budget + size)
    try:
        yield
    finally:
        taken.clear()
        hr.set_pinned_budget(budget)


def moved(copies, direction):
    return sum(size for way, size in copies if way == direction)


def layers(device, depth=6, width=64):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*blocks).to(device)


def _resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10).to(memory_format=torch.channels_last)


def _torchvision(name, **options):
    return lambda: pytest.importorskip("torchvision").models.get_model(name, **options)


def _timm(name):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=10)


def _transformers(kind, **sizes):
    def make():
        from transformers import AutoConfig, AutoModel

        common = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2}
        config = AutoConfig.for_model(kind, num_attention_heads=2, **common, **sizes)
        return AutoModel.from_config(config, attn_implementation="eager")

    return make


IMAGE_MODELS = {
    "resnet": (_resnet, 32),
    "shufflenet": (_torchvision("shufflenet_v2_x0_5", num_classes=10), 32),
    "efficientnet": (_timm("test_efficientnet"), 32),
    "convnext": (_timm("test_convnext"), 32),
    "vit": (_timm("test_vit"), 160),
}
TEXT_MODELS = {
    "llama": _transformers("llama", intermediate_size=64, use_cache=False),
    "gpt2": _transformers("gpt2", use_cache=False, bos_token_id=0, eos_token_id=0),
    "bert": _transformers("bert", intermediate_size=64),
}
MODELS = [*IMAGE_MODELS, *TEXT_MODELS]


def real_model(name, device):
    """Gives a small model, and a function that returns its loss on a random batch."""
    torch.manual_seed(0)
    if name in TEXT_MODELS:
        model = TEXT_MODELS[name]().to(device).train()
        return model, lambda: model(torch.randint(96, (2, 24), device=device))[0].sin().mean()
    make, side = IMAGE_MODELS[name]
    model = make().to(device)
    return model, lambda: model(torch.randn(2, 3, side, side, device=device)).sin().mean()
