import collections
import contextlib
import copy
import struct

import numpy as np
import torch
from torch import nn

import headrace as hr
from headrace import _native
from headrace._checkpoint import _staging
from headrace.torch import _memory
from headrace.torch._state import _write_guard

# Earlier releases have no hook for a guard, so their host tensors are copied at the call.
HAS_GUARDS = torch.__version__ >= "2.13"


def bits(tensor):
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)


def watch_staging(monkeypatch):
    """Gives a list of "reserve" and "save", each with the native checkpointer that was asked."""
    calls, save = [], hr.Checkpointer._save

    def reserve_for(state, saver, *_, **__):
        values = _native.leaves_in(dict(state))
        if any(isinstance(value, torch.optim.Optimizer) for value in values):
            calls.append(("reserve", saver))

    def noting(self, *args, **kwargs):
        calls.append(("save", self._native))
        return save(self, *args, **kwargs)

    monkeypatch.setattr(_staging, "reserve_for", reserve_for)
    monkeypatch.setattr(hr.Checkpointer, "_save", noting)
    return calls


def assert_same(got, wanted, path="state"):
    """Equal in type, order and every bit."""
    assert type(got) is type(wanted), path
    if isinstance(wanted, torch.Tensor):
        if wanted.is_sparse:
            got, wanted = got.to_dense(), wanted.to_dense()
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), path
        assert wanted.numel() == 0 or torch.equal(bits(got), bits(wanted)), path
    elif isinstance(wanted, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), path
        assert got.tobytes() == wanted.tobytes(), path
    elif isinstance(wanted, dict):
        assert_same(list(got), list(wanted), f"{path} (keys)")
        for key, value in zip(wanted, got.values(), strict=True):
            assert_same(value, wanted[key], f"{path}.{key!r}")
    elif isinstance(wanted, list | tuple | collections.deque):
        assert len(got) == len(wanted), path
        for i, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f"{path}.{i}")
    elif isinstance(wanted, float | complex):
        got_bits, wanted_bits = (struct.pack("dd", z.real, z.imag) for z in (got, wanted))
        assert got_bits == wanted_bits, path
    else:
        assert got == wanted, path


def network(width=256):
    """Its weights are large enough to be guarded, and it has buffers and dropout."""
    return nn.Sequential(
        nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)
    )


@contextlib.contextmanager
def tensors_on(device, kind=torch.Tensor):
    """Makes headrace take the host tensors of this class for tensors on a `_native.Device`."""
    describe = _memory.describe

    def describe_on_device(tensor, writable):
        if not isinstance(tensor, kind):
            return describe(tensor, writable)
        dtype = _memory.DTYPE_NAMES[tensor.dtype]
        return tensor, (tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), device), False

    _memory.describe = describe_on_device
    _native.forget_tensor_readers()
    try:
        yield
    finally:
        _memory.describe = describe
        _native.forget_tensor_readers()


class Job:
    def __init__(self, model=None, optimizer=torch.optim.AdamW, **settings):
        self.model = network() if model is None else model
        self.optim = optimizer(self.model.parameters(), **settings)
        self.state = {"model": self.model, "optim": self.optim, "rng": hr.torch.Rng()}

    def backward(self):
        first = next(self.model.parameters())
        self.optim.zero_grad()
        batch = torch.randn(8, first.shape[1], dtype=first.dtype, device=first.device)
        self.loss = self.model(batch).square().mean()
        self.loss.backward()
        return self.loss

    def train(self, steps=1):
        for _ in range(steps):
            if isinstance(self.optim, torch.optim.LBFGS):
                self.optim.step(self.backward)
            else:
                self.backward()
                self.optim.step()
        return self

    def snapshot(self):
        optim = self.optim.state_dict()
        moments = {number: dict(sorted(each.items())) for number, each in optim["state"].items()}
        groups = [dict(sorted(group.items())) for group in optim["param_groups"]]
        return copy.deepcopy((dict(self.model.state_dict()), dict(sorted(moments.items())), groups))


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset % path.stat().st_size)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def watch_guards(monkeypatch):
    """Gives a list of whether each tensor that was worth guarding could be."""
    outcomes = []
    guard = _write_guard.guard

    def watched(*arguments):
        outcomes.append(guard(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(_write_guard, "guard", watched)
    return outcomes
