"""The memory of captured graphs: the size of their pools, and cuBLAS's workspaces."""

import pytest
import torch
from capturing import HostGraph, batch, captured, use_host_graphs
from support import assert_same

import headrace as hr
from headrace.torch import _memory
from headrace.torch._capture import _cuda_graph, _program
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
    ("needs", "streams", "shrunk"),
    [
        ([200, 5, 5, 5], 4, set()),
        ([5, 5, 5, 5], 4, {0, 1, 2, 3}),
        ([15, 5, 5, 5], 4, {1, 2, 3}),
        ([20, 15, 40, 40], 2, set()),
        ([5, 40, 40, 40], 1, set()),
    ],
)
def test_a_pool_that_is_too_large_gets_smaller_segments_and_then_fewer_streams(
    needs, streams, shrunk, monkeypatch
):
    class Graph(HostGraph):
        """Each stream needs so many MiB, in blocks of 5."""

        def __init__(self, tape, values, streams, restore, shrunk):
            super().__init__(tape, values, streams, restore)
            self.shrunk, self.segments = shrunk, []
            for stream, need in enumerate(needs[: self.streams]):
                self.segments.append([10] if stream in shrunk else [])
                while sum(self.segments[-1]) < need:
                    self.segments[-1].append(20)
            self.pool_bytes = sum(map(sum, self.segments)) << 20
            made.append(self)

        def shrinkable(self):
            return {stream for stream, sizes in enumerate(self.segments) if len(sizes) == 1}

    use_host_graphs(monkeypatch)
    made = []
    monkeypatch.setattr(_cuda_graph, "CudaGraph", Graph)
    monkeypatch.setattr(_program, "default_streams", lambda _: 4)
    fn = hr.torch.capture(lambda x: [x * each for each in range(4)], batch(0, "cpu"))
    assert (made[-1].streams, made[-1].shrunk) == (streams, shrunk)
    assert fn.streams in ([streams], [])  # The plain function may be faster on the host.
