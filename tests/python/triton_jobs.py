"""Has Inductor generate code for an imagined H100, and runs that code through the back end.

Its tensors are then the host's, and Triton's interpreter runs its kernels. This patches PyTorch for
good, so it needs a process of its own, with TRITON_INTERPRET=1.
"""

import functools
import math
import os
import re
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from capturing import use_host_graphs
from support import assert_same
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention

from headrace.torch._capture import _compat, _inductor

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=227 << 10,
    gcnArchName="",
)
# These passes would run kernels on the GPU.
OPTIONS = {"joint_graph_constant_folding": False, "shape_padding": False, "fx_graph_cache": False}
FOR_THE_HOST = {
    r"guards\._empty_strided_cuda": "guards._empty_strided_cpu",
    r"torch\.cuda\._DeviceGuard\(0\)": "torch.no_grad()",
    r"torch\.cuda\.set_device\(0\)|get_raw_stream\(0\)": "None",
    r"triton_helpers\.set_driver_to_gpu\(\)": "",
}
_interpreting = threading.Lock()


class Generated(BaseException):
    """Ends a compilation, with the code as its argument."""


def imagine_a_gpu():
    from torch._dynamo import device_interface
    from torch.utils import _triton

    _triton.has_triton = _triton.has_triton_for_device = lambda *_, **__: True
    _triton.triton_hash_with_backend = lambda: "none"
    torch.cuda.get_device_capability = lambda *_: (H100.major, H100.minor)
    for holder in (torch.cuda, device_interface.CudaInterface):
        holder.get_device_properties, holder.current_device = lambda *_: H100, lambda: 0
    device_interface.caching_worker_device_properties["cuda"] = [H100]


def generated_for(fn, inputs, options):
    """Returns the code, and the position among `inputs` of each of its arguments."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering

    def stop(graph):
        raise Generated(graph.codegen()[0].value)

    def backend(module, used):
        order.extend(list(map(id, fakes)).index(id(each)) for each in used)
        compile_fx(module, used, config_patches=_compat.INDUCTOR_OPTIONS | OPTIONS | options)

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [
            torch.empty(x.shape, dtype=x.dtype, device="cuda:0" if x.dim() else "cpu")
            for x in inputs
        ]
    order = []
    with mock.patch.object(GraphLowering, "compile_to_module", stop), pytest.raises(Generated) as e:
        torch.compile(fn, backend=backend, fullgraph=True, dynamic=False)(*fakes)
    return e.value.args[0], order


def loaded(source):
    from torch._inductor.codecache import PyCodeCache

    for pattern, replacement in FOR_THE_HOST.items():
        source = re.sub(pattern, replacement, source)
    module = PyCodeCache.load(source)
    graph = _inductor.CompiledGraph(module.call, vars(module), source, True, 4, threading.Event())
    return module.call, graph


def checking_reads(run):
    """Makes a launch fail if it changes memory that it is recorded only to read."""

    @functools.wraps(run)
    def checked(kernel, *args, **kwargs):
        reads = _compat.triton_reads(kernel) + len(args) * [False]
        storages = [
            (x.untyped_storage(), is_read)
            for x, is_read in zip(args, reads, strict=False)
            if isinstance(x, torch.Tensor)
        ]
        read = {each for each, _ in storages} - {each for each, is_read in storages if not is_read}
        with _interpreting:
            before = [each.tolist() for each in read]
            run(kernel, *args, **kwargs)
            assert [each.tolist() for each in read] == before, kernel.fn.__name__

    return checked


def branches(x, weight, total):
    parts = [torch.conv2d(x * i, weight).relu() for i in (2, 3)]
    total += parts[0].sum((0, 2, 3))
    return torch.dropout(torch.cat(parts, 1).flatten(1), 0.5, True)


def scattered(x, index, table):
    table.index_add_(0, index, x)
    x.mul_(2)
    return torch.cat([x + 1, x @ table.t()], 1), table.index_put((index,), x)


def for_each(a, b):
    torch._foreach_add_([a, b], 1)
    return torch._foreach_mul([a, b], 2)


def attention(q, k, v):
    output, log_sum = flex_attention(q, k, v, return_lse=True)
    return output, log_sum + 1


def branch_on_data(x):
    return torch.cond(x.sum() > 0, torch.neg, torch.abs, [x])


# Each has a function, the shapes of its inputs, words of its code, and Inductor's options.
CAPTURED = [
    (branches, [(1, 2, 4, 4), (2, 2, 3, 3), (2,)], "aten.randint", {}),
    (scattered, [(4, 8), "index", (9, 8)], "tl.atomic_add", {}),
    (for_each, [(8,), (9,)], "triton_for_fused", {}),
    (attention, 3 * [(1, 1, 128, 16)], "arg_LSE", {}),
    (lambda x: x.cumsum(0), [(16384,)], "workspace_", {}),
    (lambda x, y: (x + 1, y * 2), [(8, 9), (7, 5)], "combo_grid_meta", {"combo_kernels": True}),
]
REFUSED = [
    (lambda x, scale: x * scale, [(8,), ()], ".item()", {}),
    (branch_on_data, [(8,)], ".item()", {}),
]


def input_of(shape, offset=0):
    if shape == "index":
        return torch.randperm(5)[offset : offset + 4]
    return torch.randn(math.prod(shape) + offset)[offset:].view(shape)


def outcome(call, shapes):
    """The inputs of the third call are misaligned."""
    torch.manual_seed(0)
    inputs = [[input_of(each, offset) for each in shapes] for offset in (0, 0, 1, 0)]
    return [list(call(each.copy())) for each in inputs], inputs


def main():
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    imagine_a_gpu()
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    CachingAutotuner.run = checking_reads(CachingAutotuner.run)
    use_host_graphs(pytest.MonkeyPatch())
    for case in CAPTURED + REFUSED:
        fn, shapes, words, options = case
        if fn is attention and torch.__version__ < "2.12":
            continue  # Its Triton cannot interpret a loop with a current NumPy.
        source, order = generated_for(fn, list(map(input_of, shapes)), options)
        shapes = [shapes[position] for position in order]
        assert words in source
        plain, graph = loaded(source)
        assert_same(outcome(graph, shapes), outcome(plain, shapes), words)
        assert any(each.replayer._graphs for each in graph.replays.values()) == (case in CAPTURED)
