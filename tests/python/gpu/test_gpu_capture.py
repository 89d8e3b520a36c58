"""Runs the tests of `capture` and of the compile back end on a GPU, and those that need one."""

import pytest
import torch
from capturing import Branches, assert_like_eager, batch, captured
from support import assert_same
from test_capture import *  # noqa: F403
from test_capture_changes import *  # noqa: F403
from test_capture_refusals import *  # noqa: F403
from test_capture_training import *  # noqa: F403
from test_compile_backend import *  # noqa: F403
from test_compile_models import *  # noqa: F403
from torch import nn

import headrace as hr

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return "cuda"


@pytest.fixture
def real_device(device):
    return device


def test_parallel_products_have_a_workspace_each(device):
    # A long inner axis makes cuBLAS split the sum, in its workspace.
    weights = [batch(seed, device, (65536, 16)) for seed in range(6)]
    inputs = [batch(seed, device, (16, 65536)) for seed in range(4)]
    fn = hr.torch.capture(lambda x: [x @ each for each in weights], inputs[0], streams=6)
    assert fn.streams == [6]
    assert_same([fn(x) for x in inputs], [[x @ each for each in weights] for x in inputs])


def test_replays_on_other_streams_and_inside_a_capture(device):
    model, x = Branches().to(device).eval().requires_grad_(False), batch(0, device)
    fn, results = captured(model, x), []
    for seed in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000 * (4 - seed))
            results.append(fn(x * seed))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results.append(fn(x * 4))
    graph.replay()
    torch.cuda.synchronize()
    assert_same(results, [model(x * seed) for seed in range(5)])


def test_attention_with_dropout_has_its_gradients(device):
    def scenario(wrap):
        layer, found = nn.TransformerEncoderLayer(64, 2, 64).to(device), []
        forward = wrap(layer, batch(0, device, (8, 2, 64)))
        for seed in range(3):
            forward(batch(seed, device, (8, 2, 64))).square().sum().backward()
            found.append(layer.self_attn.in_proj_weight.grad.clone())
        return found

    assert_like_eager(scenario)


@pytest.mark.parametrize(
    ("words", "fn"),
    [
        ("waits for the GPU", lambda _: torch.cuda.synchronize()),
        ("copies to the host", torch.Tensor.cpu),
        ("on the host|tensor of the host", lambda x: x * torch.rand(())),
        ("aten.index_put.*cannot be captured", lambda x: x.index_put([x > 0], x.new_ones(1))),
    ],
)
def test_a_wait_for_the_host_is_refused(words, fn, device):
    with pytest.raises(hr.Error, match=words):
        hr.torch.capture(fn, x := batch(0, device))
    assert_same(captured(torch.sin, x)(x), x.sin())


def test_memory_is_reused_across_streams(device):
    layers = nn.ModuleList(nn.Conv2d(32, 32, 3, padding=1) for _ in range(24)).to(device)
    x = batch(0, device, (16, 32, 64, 64))

    def step(x):
        layers.zero_grad()
        for first in range(0, len(layers), 4):
            x = sum(layer(x).relu() for layer in layers[first : first + 4])
        x.mean().backward()

    def reserved(streams):
        fn = hr.torch.capture(step, x, streams=streams)
        return fn._calls[0][1].replayers[0]._graphs[0]._graph.pool_bytes

    assert reserved(8) <= 1.5 * reserved(1)


def test_a_replay_outlasts_the_workspaces_that_pytorch_frees(device):
    weight, x = batch(0, device, (65536, 16)), batch(1, device, (16, 65536))
    fn, wanted = captured(lambda x: x @ weight, x), x @ weight
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.zeros(32 << 20, dtype=torch.uint8, device=device) for _ in range(4)]
    assert_same(fn(x), wanted)
    assert not any(each.any() for each in others)


def test_a_stream_with_little_memory_reserves_little(device):
    weights = [batch(seed, device, (1 << 19,)) for seed in range(4)]
    fn = hr.torch.capture(lambda x: [(x * each).sin().sum() for each in weights], weights[0] + 1)
    assert fn._calls[0][1].replayers[0]._graphs[0]._graph.pool_bytes <= 48 << 20
