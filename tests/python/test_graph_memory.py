"""The memory of captured graphs: the size of their pools, and cuBLAS's workspaces."""

import pytest
import torch
from capturing import batch, captured, use_host_graphs
from support import assert_same
from torch import nn

from headrace.torch import _memory
from headrace.torch._capture import _cuda_graph, _replay
from headrace.torch._capture._cuda_graph import Streams
from headrace.torch._capture._stream_search import Measurement, best_streams
from headrace.torch._graph import _workspaces


@pytest.fixture
def _workspace_on_stream_7(monkeypatch):
    """Stream 8 has a block too, which is no workspace."""
    blocks = {stream: {"address": stream, "state": "active_allocated"} for stream in (7, 8)}
    segments = [{"stream": stream, "blocks": [block]} for stream, block in blocks.items()]
    monkeypatch.setattr(_memory, "segments", lambda: segments)
    monkeypatch.setattr(
        torch._C,
        "_cuda_clearCublasWorkspaces",
        lambda: blocks[7].update(state="inactive"),
        raising=False,
    )
    _workspaces._watch.cache_clear()
    yield
    _workspaces._watch.cache_clear()


@pytest.mark.usefixtures("_workspace_on_stream_7")
def test_only_the_graphs_that_lose_a_workspace_are_captured_again(monkeypatch):
    use_host_graphs(monkeypatch)
    made, make = [], _cuda_graph.CudaGraph

    def on_next_stream(*args):
        graph = make(*args)
        graph.workspaces = _workspaces.Workspaces([7 + len(made)])
        made.append(graph._tape.kernels[0].name)
        return graph

    monkeypatch.setattr(_cuda_graph, "CudaGraph", on_next_stream)
    x = batch(0, "cpu")
    functions = captured(torch.sin, x), captured(torch.cos, x)
    for _ in range(2):
        torch._C._cuda_clearCublasWorkspaces()
        assert_same([each(x) for each in functions], [x.sin(), x.cos()])
    assert made == ["aten.sin.default", "aten.cos.default", "aten.sin.default"]


@pytest.mark.parametrize(
    ("needs", "useful", "chosen"),
    [
        ([200, 5, 5, 5], 4, Streams(4)),
        ([200, 5, 5, 5], 1, Streams(1)),
        ([5, 5, 5, 5], 4, Streams(4, {0, 1, 2, 3})),
        ([5, 5, 5, 5], 2, Streams(2, {0, 1})),
        ([15, 5, 5, 5], 4, Streams(4, {1, 2, 3})),
        ([20, 15, 40, 40], 4, Streams(2)),
        ([5, 40, 40, 40], 4, Streams(1)),
        ([5, 5, 5, 5000], 4, Streams(1)),
    ],
)
def test_a_pool_that_is_too_large_gets_smaller_segments_and_then_fewer_streams(
    needs, useful, chosen
):
    def measure(streams):
        """Each stream needs so many MiB, in blocks of 5. Only `useful` streams save time."""
        segments = [[10] if stream in streams.shrunk else [] for stream in range(streams.most)]
        for sizes, need in zip(segments, needs, strict=False):
            while sum(sizes) < need:
                sizes.append(20)
        if (pool := sum(map(sum, segments))) > 1000:
            raise torch.OutOfMemoryError
        single = frozenset(stream for stream, sizes in enumerate(segments) if len(sizes) == 1)
        return Measurement(streams, 1 / min(streams.most, useful), pool << 20, single)

    assert best_streams(measure, 4, 0) == chosen


def test_a_compiled_backward_graph_reads_what_is_saved_where_it_lies(monkeypatch):
    use_host_graphs(monkeypatch)
    made, make = [], _replay._FixedGraph
    monkeypatch.setattr(_replay, "_FixedGraph", lambda *a: made.append(make(*a)) or made[-1])
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    compiled = torch.compile(model, backend="headrace")
    for seed in range(4):
        model.zero_grad()
        compiled(batch(seed, "cpu", (4, 8))).sum().backward()
    # Each copies the batch, and the backward graph also the gradient of the result.
    assert [len(each._staged) for each in made] == [1, 2]
