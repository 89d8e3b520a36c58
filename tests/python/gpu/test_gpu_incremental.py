"""Incremental saves of tensors on a GPU."""

import copy
import json

import pytest
import torch
from reuse import Disk
from support import Job, assert_same, network

import headrace as hr

pytestmark = pytest.mark.gpu

MIB = 1 << 20


def frozen_job():
    with torch.device("cuda"):
        job = Job(torch.nn.Sequential(network(4096), torch.nn.Linear(4096, 2)), fused=True)
    job.model[0].requires_grad_(False)
    return job


def on_host(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


@pytest.mark.parametrize("budget", [None, 8 * MIB])
@pytest.mark.parametrize("mode", ["auto", "fenced"])
def test_each_step_has_the_state_at_its_call_as_layers_thaw_and_freeze(run, mode, budget):
    job, disk, expected = frozen_job(), Disk(run), []
    with hr.Checkpointer(run, incremental=True, snapshot=mode, memory_budget=budget) as ckpt:
        ckpt.restore(job.state)
        for step in range(13):
            job.model[0][0].requires_grad_(4 <= step < 8)
            torch.cuda._sleep(20_000_000)
            expected.append(job.train().snapshot())
            ckpt.save(step, job.state)
        job.train()
    written = [disk.new_bytes(ckpt.path(step)) // MIB for step in range(13)]
    assert written[2:5] == [0, 0, 192]
    assert written[-1] == 0
    for step, snapshot in enumerate(expected):
        resumed = frozen_job()
        hr.open(run, step).restore(resumed.state)
        assert_same(resumed.snapshot(), snapshot)


def test_unchanged_tensors_take_no_snapshot_memory_and_stay_on_the_device(run, tmp_path):
    job = frozen_job()
    with hr.Checkpointer(run, incremental=True) as ckpt:
        ckpt.restore(job.state)
        for step in range(3):
            ckpt.save(step, job.train().state).wait()
        job.train()
        torch.cuda.reset_peak_memory_stats()
        with hr.trace(tmp_path / "trace.json"):
            ckpt.save(3, job.state).wait()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 8 * MIB
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    moved = [each["args"]["bytes"] for each in events if each["name"] == "snapshot"]
    assert 0 < sum(moved) < MIB


def test_a_replayed_graph_changes_the_next_step_and_not_this_one(run):
    state = {"frozen": torch.randn(16 * MIB, device="cuda")}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        state["frozen"][-2:].neg_()
    expected = []
    with hr.Checkpointer(run, incremental=True) as ckpt:
        for step in range(6):
            expected.append(copy.deepcopy(state))
            ckpt.save(step, state)
            if step in {2, 3}:
                graph.replay()
        for step, each in enumerate(expected):
            assert_same(ckpt.load(step), on_host(each))


def test_the_device_and_the_host_agree_on_tensors_of_any_address_size_and_order(run):
    noise = torch.randint(255, (3 * MIB,), dtype=torch.uint8, device="cuda")
    state = {f"{at}": noise.clone()[at : MIB + 4097 * at] for at in (0, 1, 4, 16, 100)}
    state["images"] = torch.randn(8, 5, 99, 99, device="cuda").to(memory_format=torch.channels_last)
    with hr.Checkpointer(run, incremental=True) as ckpt:
        for step in range(3):
            ckpt.save(step, {"model": state}).wait()
        assert ckpt.save(3, {"model": on_host(state)}).stats().written_bytes < 64 << 10
        for step, tensor in enumerate(state.values(), 4):
            tensor[-1] += 1
            assert_same(
                hr.open(ckpt.save(step, {"model": state}).result()).load()["model"], on_host(state)
            )


def test_the_host_never_waits_for_a_state_that_keeps_changing(run):
    with torch.device("cuda"):
        job = Job(network(1024), fused=True)
    with hr.Checkpointer(run, incremental=True) as ckpt:
        for step in range(4):
            ckpt.save(step, job.train().state).wait()
        job.train()
        torch.cuda._sleep(3_000_000_000)
        busy = torch.cuda.current_stream().record_event()
        ckpt.save(4, job.state)
        assert not busy.query()
