"""Other tools' checkpoints, restored on another number of ranks than wrote them."""

import contextlib
from pathlib import Path

import torch
import torch.distributed as dist
from foreign_jobs import GptJob
from launch import gathered, on_ranks
from safetensors.torch import save_file
from support import assert_same, flip
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh, zeros

import headrace as hr


@on_ranks(3)
def test_a_torch_save_of_gpt2_resumes_under_fsdp2(rank, _size, folder):
    if rank == 0:
        torch.save(GptJob(0).train().state_dicts(), folder / "job.pt")
    dist.barrier()
    ours, theirs = GptJob(1, sharded=True), GptJob(2, sharded=True)
    hr.open(folder / "job.pt").restore(ours.state)

    plain = GptJob(3)
    for name, saved in torch.load(folder / "job.pt").items():
        plain.state[name].load_state_dict(saved)
    named = {k: v for k, v in theirs.model.named_parameters()}  # noqa: C416
    with torch.no_grad():
        for name, whole in plain.model.named_parameters():
            mesh, placements = named[name].device_mesh, named[name].placements
            named[name].copy_(distribute_tensor(whole.detach(), mesh, placements))
            theirs.optim.state[named[name]] = {
                key: value if key == "step" else distribute_tensor(value, mesh, placements)
                for key, value in plain.optim.state[whole].items()
            }
    for group, saved in zip(theirs.optim.param_groups, plain.optim.param_groups, strict=True):
        group.update(saved | {"params": group["params"]})
    theirs.scheduler.load_state_dict(plain.scheduler.state_dict())
    assert_same(ours.train().weights(), theirs.train().weights())


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@on_ranks(4)
def test_a_rank_reads_its_part_and_the_job_finds_damage(rank, size, folder):
    weights = {f"w{i}": torch.randn(2048, 512) for i in range(8)}
    if rank == 0:
        save_file(weights, folder / "w.safetensors")
        torch.save(weights, folder / "w.pt")
    dist.barrier()
    mesh = init_device_mesh("cpu", (size,))
    shards = {name: zeros(2048, 512, device_mesh=mesh, placements=[Shard(0)]) for name in weights}
    for name, most in [("w.safetensors", 0.32), ("w.pt", 0.65)]:
        opened, before = hr.open(folder / name), bytes_read()
        opened.restore({"model": shards})
        assert bytes_read() - before < most * (folder / name).stat().st_size
        for key, shard in shards.items():
            assert_same(shard.to_local(), weights[key].chunk(size)[rank])
            shard.zero_()
    dist.barrier()
    if rank == 0:
        flip(folder / "w.pt", 9 << 20)
    dist.barrier()
    is_whole = False
    with contextlib.suppress(hr.DamageError):
        hr.open(folder / "w.pt").restore({"model": shards})
        is_whole = True
    assert not all(gathered(is_whole))
