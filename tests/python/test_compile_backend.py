"""`torch.compile(backend="headrace")`. gpu/test_gpu_capture.py runs the same tests on a GPU."""

import pytest
import torch
from capturing import Branches, batch, use_host_graphs
from support import assert_same

import headrace as hr
from headrace.torch._capture import _compat, _inductor


@pytest.fixture(params=["host", "fixed addresses"])
def device(request, monkeypatch):
    if request.param != "host":
        use_host_graphs(monkeypatch)
    return "cpu"


@pytest.fixture
def replays(monkeypatch):
    """Gives a list with the tape of each replay that has run in place of Inductor's code."""
    tapes, call = [], _inductor._Replay.__call__

    def noting(self, inputs):
        if (outputs := call(self, inputs)) is not None:
            tapes.append(self.replayer.tape)
        return outputs

    monkeypatch.setattr(_inductor._Replay, "__call__", noting)
    return tapes


def assert_like_inductor(scenario, **settings):
    def outcome(**how):
        torch.compiler.reset()
        torch.manual_seed(0)
        return scenario(lambda fn: torch.compile(fn, **how, **settings))

    # The second compilation takes the graphs of the first from Inductor's caches.
    got = outcome(backend="headrace", options={"streams": 4})
    assert_same(got, outcome(options=_compat.INDUCTOR_OPTIONS))


@pytest.mark.usefixtures("_slow_streams")
def test_forward_and_backward_give_the_bits_of_inductor(device, replays):
    def scenario(compiled):
        model = Branches().to(device)
        optimizer, forward = torch.optim.SGD(model.parameters(), 0.1), compiled(model)
        outputs = []
        for step in range(8):
            if step != 5:
                optimizer.zero_grad()
            # Later steps have two forward passes before their backward pass.
            outputs.append([forward(batch(step + i, device)) for i in range(1 + step // 6)])
            sum(each.square().mean() for each in outputs[-1]).backward()
            optimizer.step()
        return outputs, dict(model.state_dict()), [each.grad for each in model.parameters()]

    assert_like_inductor(scenario)
    assert len(set(replays)) == 2
    assert len(replays) >= 12
    names = {kernel.name.partition("_")[0] for tape in replays for kernel in tape.kernels}
    assert {"aten.convolution.default", "cpp" if device == "cpu" else "triton"} <= names


@pytest.mark.parametrize("around", [False, True])
def test_offloaded_activations_outlast_a_second_forward_pass(around, device, replays, monkeypatch):
    monkeypatch.setenv("HEADRACE_REORDER", "7")
    offload = hr.torch.offload_activations(min_bytes=16, fraction=1)

    def scenario(compiled):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
        forward = compiled(model.to(device))

        def loss(x):
            hidden = None if around else forward(x)
            with offload:
                return (forward(x) if around else hidden).sin().cos().sum()

        for step in range(5):
            (loss(batch(step, device)) + loss(batch(step + 9, device))).backward()
        return [each.grad for each in model.parameters()]

    assert_like_inductor(scenario)
    assert bool(replays) != around


def test_graph_breaks_dynamic_shapes_and_what_cannot_be_captured(device, replays, caplog):
    def fn(x, total):
        total += x.sum()
        y = x @ x.t()
        torch._dynamo.graph_break()
        return y, y.nonzero()

    def scenario(compiled):
        total, run = torch.zeros((), device=device), compiled(fn)
        sizes = [3, 5, 3, 5, 7, 3, 5]
        return [run(batch(i, device, (rows, 4)), total) for i, rows in enumerate(sizes)], total

    caplog.set_level("INFO", "headrace.compile")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_like_inductor(scenario, dynamic=True)
    assert len(set(replays)) == 2
    assert len(replays) >= 3  # Some releases watch a graph's first call with a dispatch mode.
    assert "aten.nonzero" in caplog.text
