"""Other tools' checkpoints, restored on another number of ranks than wrote them."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from foreign_jobs import GptJob
from launch import gathered, launch, on_ranks
from safetensors.torch import save_file
from support import assert_same, flip
from torch.distributed.checkpoint import state_dict as stock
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
    named = dict(theirs.model.named_parameters())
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


def flat_state(job, flatten=False):
    options = stock.StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optim = stock.get_state_dict(job.model, job.optim, options=options)
    return {"model": model, "optim": optim, "scheduler": job.scheduler}


def save_with_dcp(_rank, _size, folder):
    job = GptJob(0, sharded=True).train()
    dcp.save(flat_state(job), checkpoint_id=folder / "step-2")
    # As torchtitan does, with the weights at the top, and with no exchange between the ranks.
    state = flat_state(job, flatten=True)
    dcp.save(state.pop("model") | state, checkpoint_id=folder / "flat", use_collectives=False)
    dist.barrier()
    again = GptJob(1, sharded=True)
    hr.open(folder / "step-2").restore(again.state)
    assert_same(again.train().weights(), job.train().weights())


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_dcp_folder_of_two_ranks_resumes_in_one_process(tmp_path):
    launch(f"{__name__}:save_with_dcp", 2, tmp_path, "gloo")
    theirs = GptJob(1)
    state = flat_state(theirs)
    dcp.load(state, checkpoint_id=tmp_path / "step-2", no_dist=True)
    stock.set_state_dict(
        theirs.model, theirs.optim, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    wanted = theirs.train().weights()
    for name, step in [("step-2", 2), ("flat", None)]:
        ours = GptJob(2)
        assert hr.open(tmp_path / name).restore(ours.state) == step
        assert_same(ours.train().weights(), wanted)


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
    for name, most in [("w.safetensors", 0.35), ("w.pt", 0.65)]:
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
