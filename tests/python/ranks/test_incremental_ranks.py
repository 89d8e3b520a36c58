"""Incremental saves of replicated and of sharded state."""

import pytest
import torch
import torch.distributed as dist
from launch import launch
from reuse import Disk, inodes
from support import assert_same
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import headrace as hr


def whole(model):
    values = model.state_dict().items()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in values}


def train(rank, size, folder, layout, steps):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)), nn.Linear(512, 3))
    model[:-1].requires_grad_(False)
    if layout == "sharded":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (size,)))
    optim = torch.optim.AdamW(model[-1].parameters())
    state = {"model": model, "optim": optim}
    written = []
    with hr.Checkpointer(folder / "run", keep=2, incremental=True) as ckpt:
        is_resumed = ckpt.restore(state) is not None
        for step in steps:
            model(torch.ones(2, 512)).square().sum().backward()
            optim.step()
            if step == 4:
                model[2].weight.data.mul_(-1)
            # The ranks' own bytes vary, which would move the shared tensors between their writers.
            state["own"] = torch.full((400_000 if (step + rank) % 2 else 4,), step + rank / 8)
            expected, disk = whole(model), Disk(folder / "run")
            dist.barrier()
            task = ckpt.save(step, state)
            assert_same(dict(hr.open(task.result()).load("model")["model"]), expected)
            assert disk.new_bytes(task.result()) == task.stats().written_bytes
            written.append((task.stats().written_bytes - 1_600_000) >> 20)
            assert step == 0 or not inodes(ckpt.path(step - 1)) & inodes(ckpt.path(step))
            ckpt.wait()
            dist.barrier()
    changed = written[4] if len(written) > 4 else 0
    assert written == ([0, 0] if is_resumed else [6, 6, 0, 0, changed, changed, 0]), written
    assert is_resumed or 1 <= changed <= 2


@pytest.mark.parametrize("layout", ["replicated", "sharded"])
def test_ranks_reuse_their_files_also_after_a_resume(tmp_path, layout):
    for steps in (range(7), range(7, 9)):
        launch(f"{__name__}:train", 2, tmp_path, layout=layout, steps=steps)
