"""Models, random programs and a CUDA graph's stand-in, for `capture` and the compile back end.

gpu/test_gpu_capture.py runs the tests that take the fixture `device` or `real_device` on a GPU too.
"""

import contextlib
import os
import random
import types

import torch
from support import assert_same
from torch import nn

import headrace as hr
from headrace.torch._capture import _compat, _cuda_graph, _replay
from headrace.torch._capture._program import TapeProgram

IS_SOAK = bool(os.environ.get("HEADRACE_SOAK"))


def captured(fn, *args, **kwargs):
    return hr.torch.capture(fn, *args, streams=4, **kwargs)


def assert_like_eager(scenario):
    """Runs `scenario(wrap)` with functions that are plain, and that are captured."""

    def outcome(wrap):
        torch.manual_seed(0)
        result = scenario(wrap)
        return result, torch.rand(1), torch.cuda.is_initialized() and torch.rand(1, device="cuda")

    assert_same(outcome(captured), outcome(lambda fn, *_, **__: fn))


def assert_like_inductor(scenario, **settings):
    def outcome(**how):
        torch.compiler.reset()
        torch.manual_seed(0)
        return scenario(lambda fn: torch.compile(fn, **how, **settings))

    got = outcome(backend="headrace", options={"streams": 4})
    # With the back end's options, the second compilation finds its graphs in Inductor's caches.
    assert_same(got, outcome(options={} if IS_SOAK else _compat.INDUCTOR_OPTIONS))


def gradients(model):
    return [None if each.grad is None else each.grad.clone() for each in model.parameters()]


def scores(output):
    return getattr(output, "logits", output)


class Branches(nn.Module):
    """It has parallel branches, buffers, writes in place and dropout."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
            for _ in range(3)
        )
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(12, 3)

    def forward(self, x):
        joined = torch.cat([branch(x) for branch in self.branches], 1)
        return self.head(self.dropout(joined.mean((2, 3))))


def batch(seed, device, shape=(2, 4, 8, 8)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def _torchvision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=5, **options)


def _timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=5, **options)


def _transformer(name, config, **options):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
    return getattr(transformers, name)(getattr(transformers, config)(**sizes, **options))


def _resnet():
    from torchvision.models.resnet import Bottleneck, ResNet

    return ResNet(Bottleneck, [1, 1, 1, 1], num_classes=5, width_per_group=8)


MODELS = {
    "googlenet": lambda: _torchvision("googlenet", aux_logits=False, init_weights=False),
    "resnet": _resnet,
    "shufflenet": lambda: _torchvision("shufflenet_v2_x0_5"),
    "squeezenet": lambda: _torchvision("squeezenet1_1"),
    "vit": lambda: _timm("test_vit", img_size=32, drop_path_rate=0.1),
    "efficientnet": lambda: _timm("test_efficientnet"),
    "convnext": lambda: _timm("test_convnext"),
    "bert": lambda: _transformer("BertForMaskedLM", "BertConfig", intermediate_size=64),
    "gpt2": lambda: _transformer("GPT2LMHeadModel", "GPT2Config", bos_token_id=0, eos_token_id=0),
    "llama": lambda: _transformer("LlamaForCausalLM", "LlamaConfig", intermediate_size=64),
}


def input_for(model, seed, device):
    if not hasattr(model, "config"):
        return batch(seed, device, (2, 3, 32, 32))
    return torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(seed)).to(device)


def random_program(seed, device):
    """Gives a function of two 6 x 6 matrices, and the weight and the state that it uses."""
    choices = random.Random(seed)
    steps = [[choices.randrange(1000) for _ in range(5)] for _ in range(40)]
    weight = batch(seed, device, (6, 6)).requires_grad_()
    state = batch(seed + 1, device, (6, 6))
    views = [
        *(lambda t, i=i: t[i : i + 3, 1:4] for i in range(4)),
        *(lambda t, i=i: t[:3, i : i + 3].t() for i in range(4)),
        lambda t: t[::2, 1::2],
        lambda t: t.view(-1)[5:14].view(3, 3),
        lambda t: t.view(torch.int32).view(torch.float32)[3:, 3:],
    ]

    def program(x, y):
        weight.grad = None
        pool = [x, y.clone(), state, torch.zeros_like(x)]
        for kind, first, second, *parts in steps:
            a, b = pool[first % len(pool)], pool[second % len(pool)]
            p, q = (
                views[part % len(views)](each) for part, each in zip(parts, (a, b), strict=True)
            )
            match kind % 8:
                case 0:
                    pool.append((a @ b).tanh())
                case 1:
                    p.add_(q.sin())
                case 2:
                    p.copy_(q * 0.5)
                case 3:
                    pool.append(torch.cat([p, q]).repeat(1, 2))
                # Dynamo refuses a view as `out`, and Inductor 2.11 fails at `uniform_` on one.
                case 4 | 6 if torch.compiler.is_compiling():
                    p.copy_(q.cos() * torch.rand_like(q))
                case 4:
                    p.uniform_()
                case 5:
                    pool.append(torch.empty_like(a, memory_format=torch.contiguous_format))
                    pool[-1][:, :2], pool[-1][:, 2:] = a[:, 4:], b[:, :4]
                case 6:
                    torch.mul(q.cos(), torch.rand_like(q), out=p)
                case _:
                    pool[3 + first % (len(pool) - 3)] = (a - b).clamp_(-2, 2)
        hidden = pool[-1] @ weight
        hidden[1:4].mul_(pool[1][:3])
        (hidden.t()[::2] * weight[1::2]).sum().backward()
        with torch.no_grad():
            weight.sub_(weight.grad, alpha=0.01)
        return [each.clone() for each in pool[:3]] + pool[3:]

    return program, weight, state


def run_random_program(seed, device, wrap):
    program, weight, state = random_program(seed, device)
    program = wrap(program, batch(0, device, (6, 6)), batch(1, device, (6, 6)))
    inputs = [[batch(2 * i + j, device, (6, 6)) for j in (2, 3)] for i in range(2)]
    return [program(*each) for each in inputs], inputs, weight, weight.grad, state


class HostGraph:
    """Acts as a CUDA graph does: it uses fixed addresses, and keeps no given memory alive."""

    def __init__(self, tape, values, streams, restore):
        self.workspaces = types.SimpleNamespace(are_freed=False)
        self._tape, self._program = tape, TapeProgram(tape, streams.most)
        self.streams, self.pool_bytes = self._program.streams, 0
        self._program.run(values)
        restore()
        self._values = [None if each is None else _unowned(each) for each in values]

    def replay(self):
        values = self._values.copy()
        self._program.run(values)
        for index in self._tape.outputs:
            self._values[index].untyped_storage().copy_(values[index].untyped_storage())

    def seconds(self, _restore):
        return 1 / self.streams

    def shrinkable(self):
        return frozenset()


def _unowned(tensor):
    storage = tensor.untyped_storage()
    make = torch._C._construct_storage_from_data_pointer
    return _replay._tape.Layout.of(tensor).over(
        make(storage.data_ptr(), tensor.device, len(storage))
    )


def use_host_graphs(monkeypatch):
    """Makes host tensors take the path of a GPU's."""
    monkeypatch.setattr(_cuda_graph, "CudaGraph", HostGraph)
    monkeypatch.setattr(_cuda_graph, "in_turn", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(_replay, "replayer_of", _replay.DeviceReplayer)
