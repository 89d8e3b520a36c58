"""Runs the host's tests of offloading on a GPU, and those that need its allocator and streams."""

import contextlib

import pytest
import torch
from launch import launch
from offloading import layers, noted_copies, offloading_on  # noqa: F401
from ranks.test_offload_ranks import check_sharded
from support import assert_same
from test_gpu_group import use_a_gpu
from test_offload_activations import *  # noqa: F403
from test_offload_activations import gradients
from test_offload_optimizer import *  # noqa: F403
from torch.distributed.device_mesh import DeviceMesh

import headrace as hr

pytestmark = pytest.mark.gpu

MIB = 1 << 20


@pytest.fixture(name="device")
def host(monkeypatch):
    with offloading_on("cuda:0", monkeypatch) as device:
        yield device


def peak_reserved(work):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    return work(), torch.cuda.max_memory_reserved() - before


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_activations_leave_while_the_host_runs_ahead(device, on_side_stream):
    model = layers(device, depth=32, width=256)

    def loss_of():
        torch.cuda._sleep(100_000_000)
        return model(torch.randn(1 << 15, 256, device=device)).square().mean()

    def run(context):
        with torch.cuda.stream(stream):
            return peak_reserved(lambda: gradients(model, loss_of, context, steps=3))

    stream = torch.cuda.Stream() if on_side_stream else None
    torch.cuda.synchronize()
    wanted, plain_peak = run(contextlib.nullcontext)
    got, peak = run(lambda: hr.torch.offload_activations(fraction=1, min_bytes=MIB))
    torch.cuda.synchronize()
    assert_same(got, wanted)
    assert peak < plain_peak / 2


def test_optimizer_state_leaves_while_the_host_runs_ahead(device):
    def run(wrap):
        model = layers(device, depth=32, width=2048)
        optimizer = wrap(torch.optim.AdamW(model.parameters(), fused=True))
        for _ in range(4):
            torch.cuda._sleep(100_000_000)
            model(torch.randn(8, 2048, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.detach().cpu() for each in model.parameters()]

    wanted, plain_peak = peak_reserved(lambda: run(lambda optimizer: optimizer))
    got, peak = peak_reserved(lambda: run(hr.torch.offload_optimizer))
    assert_same(got, wanted)
    assert plain_peak - peak > 0.7 * 32 * 32 * MIB


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_cannot_capture_an_offloaded_step(device):
    model = layers(device)
    optimizer = hr.torch.offload_optimizer(torch.optim.AdamW(model.parameters(), capturable=True))
    model(torch.randn(8, 64, device=device)).sum().backward()
    with (
        pytest.raises(hr.UsageError, match="cannot capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


def sharded(rank, size, folder):
    use_a_gpu(rank, size)
    check_sharded(rank, DeviceMesh("cuda", range(size)), folder)


def test_fsdp2_keeps_its_bits(tmp_path):
    launch(f"{__name__}:sharded", 2, tmp_path, timeout=20)
