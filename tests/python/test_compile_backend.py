"""`torch.compile(backend="headrace")` on small programs."""

import pytest
import torch
from capturing import Branches, assert_like_inductor, batch

import headrace as hr
from headrace.torch._capture import _cuda_graph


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


NOTES = []


@torch.library.custom_op("headrace_tests::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    NOTES.append(x.shape)


@torch.library.custom_op(
    "headrace_tests::add_notes", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def add_notes(x: torch.Tensor) -> torch.Tensor:
    NOTES.append(None)
    return x + len(NOTES)


def replace_data(x):
    x.data = x @ x
    return x @ x


note.register_fake(lambda _: None)
add_notes.register_fake(torch.empty_like)
torch.fx.node.has_side_effect(torch.ops.headrace_tests.note.default)
EFFECTS = {
    "only for its side effect": lambda x: note(x) or x @ x,
    "cudagraph_unsafe": add_notes,
    "the memory of an input": replace_data,
}


@pytest.mark.parametrize("words", EFFECTS)
def test_an_effect_that_a_replay_would_lose_is_left_to_inductor(words, device, caplog):
    def scenario(compiled):
        NOTES.clear()
        run, inputs = compiled(EFFECTS[words]), [batch(i, device, (4, 4)) for i in range(4)]
        return list(map(run, inputs)), inputs, NOTES.copy()

    caplog.set_level("INFO", "headrace.compile")
    assert_like_inductor(scenario, fullgraph=True)
    assert words in caplog.text


def test_slices_of_one_tensor_share_a_graph(device, replays, monkeypatch):
    made, make = [], _cuda_graph.CudaGraph
    monkeypatch.setattr(_cuda_graph, "CudaGraph", lambda *args: made.append(1) or make(*args))
    data = batch(0, device, (6, 4, 4))
    assert_like_inductor(lambda compiled: list(map(compiled(lambda x: x @ x), data)))
    assert len(replays) >= 4
    assert len(made) <= 1
