import contextlib
import copy
import functools
import os

import torch
from launch import on_ranks
from offloading import layers
from support import assert_same
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import headrace as hr
from headrace.torch._offload import _host_state

everything = functools.partial(hr.torch.offload_activations, fraction=1, min_bytes=256)


class ShardedRun:
    def __init__(self, mesh, offloads):
        self.device = mesh.device_type
        self.model = layers(self.device, width=65)
        self.model.append(torch.nn.Linear(65, 1, device=self.device))  # One rank has none of it.
        for each in (*self.model, self.model):
            fully_shard(each, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.context = everything() if offloads else contextlib.nullcontext()
        if offloads:
            hr.torch.offload_optimizer(self.optimizer, min_bytes=64)
        self.state = {"model": self.model, "optim": self.optimizer}

    def train(self, seed):
        torch.manual_seed(seed)
        for _ in range(2):
            with self.context:
                loss = self.model(torch.randn(32, 65, device=self.device)).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return [each.to_local().detach().clone() for each in self.model.parameters()]

    def is_on_host(self):
        moment = self.optimizer.state[self.model[0][0].weight]["exp_avg"]
        return _host_state.is_offloaded(moment._local_tensor)


def check_sharded(rank, mesh, folder):
    plain, ours = ShardedRun(mesh, False), ShardedRun(mesh, True)
    assert_same(ours.train(rank), plain.train(rank))
    assert ours.is_on_host()
    assert ours.context.offloaded_bytes == 6 * 32 * 65 * 4
    with hr.Checkpointer(folder / "run", timeout=20) as ckpt:
        ckpt.save(2, ours.state)
        loaded = ShardedRun(mesh, True)
        with torch.no_grad():
            for mine, theirs in zip(
                loaded.model.parameters(), ours.model.parameters(), strict=True
            ):
                mine.copy_(theirs)
        loaded.optimizer.load_state_dict(copy.deepcopy(ours.optimizer.state_dict()))
        wanted = plain.train(rank + 2)
        assert_same(ours.train(rank + 2), wanted)
        assert_same(loaded.train(rank + 2), wanted)
        for offloads in (False, True):
            resumed = ShardedRun(mesh, offloads)
            assert ckpt.restore(resumed.state) == 2
            assert resumed.is_on_host() == offloads
            assert_same(resumed.train(rank + 2), wanted)

    def slope(context):
        torch.manual_seed(0)
        start = x = distribute_tensor(torch.randn(64, 64), mesh, [Shard(0)]).requires_grad_()
        with context:
            for _ in range(5):
                x = x.sin()
        x.sum().backward()
        return start.grad.to_local()

    assert_same(slope(context := everything()), slope(contextlib.nullcontext()))
    assert context.offloaded_bytes > 0


@on_ranks(2)
def test_fsdp2_and_dtensors_keep_their_bits(rank, size, folder):
    os.environ["HEADRACE_REORDER"] = "7"
    check_sharded(rank, DeviceMesh("cpu", range(size)), folder)
