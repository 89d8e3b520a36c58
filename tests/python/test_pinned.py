"""Pinned tensors follow the current stream, and other host tensors wait for nothing."""

import json

import pytest
import torch
import torch.distributed as dist
from launch import launch
from simulated_gpu import SimulatedGpu, needs_simulator
from support import Job, network
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import headrace as hr

pytestmark = needs_simulator


def saved(tensor, folder):
    with hr.Checkpointer(folder / "run", overwrite=True) as ckpt:
        ckpt.save(0, {"ema": tensor}).wait()
        return torch.as_tensor(ckpt.load()["ema"])


def saved_as_a_metric(tensor, folder):
    with hr.Checkpointer(folder / "run", overwrite=True) as ckpt:
        path = ckpt.save(0, {}, metrics={"loss": tensor[0]}).result()
    return torch.full(
        (8,), json.loads((path / "manifest.json").read_text())["headrace"]["metrics"]["loss"]
    )


def through_a_program(tensor, replay):
    out, program = torch.empty(8), hr.Program("cpu")
    if replay:
        program.copy(out, tensor)
    else:
        program.add(lambda: out.copy_(tensor), reads=[tensor], writes=[out])
    (program.capture().replay() if replay else program.run()).wait()
    return out


def resharded(tensor, _):
    mesh = DeviceMesh("cpu", [0], _init_backend=False)
    sharded = DTensor.from_local(tensor, mesh, [Shard(0)])
    return hr.torch.copy_to(sharded, mesh, [Replicate()]).result().to_local()


def gathered(tensor, _):
    dist.all_gather([out := torch.empty(8)], tensor)
    return out


# Each gives the values that it read from a tensor of eight.
READERS = {
    "save": saved,
    "save of a NumPy view": lambda t, folder: saved(t.numpy()[::-1], folder),
    "save of a metric": saved_as_a_metric,
    "copy": lambda t, _: hr.copy(torch.empty(8), t).result(),
    "copy of a NumPy view": lambda t, _: hr.copy(torch.empty(8), t.numpy()).result(),
    "concat": lambda t, _: hr.concat([torch.ones(1), t[1:]]).result(),
    "split": lambda t, _: hr.split(t, [torch.empty(8)]).result()[0],
    "offload": lambda t, _: hr.offload(t).result(),
    "reload": lambda t, _: hr.reload([t], "cpu").result()[0],
    "Group": lambda t, _: hr.Group().all_gather_into_tensor(torch.empty(8), t).result(),
    "torch.distributed": gathered,
    "copy_to": resharded,
    "Program.run": lambda t, _: through_a_program(t, replay=False),
    "Graph.replay": lambda t, _: through_a_program(t, replay=True),
}


class Loader:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        self.tensor.fill_(1)


def read_what_a_stream_is_filling(_rank, _size, folder):
    gpu, ones = SimulatedGpu(started=(0, 1)), torch.ones(8)
    pinned = gpu.pinned(torch.zeros(8))
    stale = []
    for number, (name, read) in enumerate(READERS.items()):
        read(pinned.zero_(), folder)  # a first call is slow enough to hide a missing wait
        with gpu.copying(pinned, ones, device=number % 2):
            if not torch.equal(read(pinned, folder), ones):
                stale.append(name)
    assert not stale, stale


def write_what_a_stream_is_reading(_rank, _size, folder):
    gpu, ones, group = SimulatedGpu(), torch.ones(8), hr.Group()
    pinned = gpu.pinned(torch.zeros(8))
    ckpt = hr.Checkpointer(folder / "run")
    ckpt.save(0, {"ema": ones, "loader": Loader(pinned)}).wait()
    writers = {
        "restore": lambda: ckpt.restore({"ema": pinned}),
        "restore by an object": lambda: ckpt.restore({"loader": Loader(pinned)}),
        "copy": lambda: hr.copy(pinned, ones).wait(),
        "concat": lambda: hr.concat([ones], out=pinned).wait(),
        "split": lambda: hr.split(ones, [pinned.numpy()]).wait(),
        "offload": lambda: hr.offload(ones, pinned).wait(),
        "Group": lambda: group.all_gather_into_tensor(pinned, ones).wait(),
    }
    for name, write in writers.items():
        uploaded = torch.empty(8)
        with gpu.copying(uploaded, pinned.zero_()):
            write()
        assert (uploaded.sum(), pinned.sum()) == (0, 8), name


def use_pageable_memory_beside_a_busy_device(_rank, _size, folder):
    job = Job(network(8)).train()
    gpu, group = SimulatedGpu(), hr.Group()
    ckpt = hr.Checkpointer(folder / "job")
    assert gpu.calls("cuModuleLoadData") == 1  # now, since later it would wait for the device
    with gpu.stalled():
        ckpt.save(0, job.state).wait()
        group.all_reduce(torch.ones(8), blocking=True)
        for read in READERS.values():
            assert read(torch.ones(8), folder).sum() == 8


def queue_work_on_pinned_memory_without_blocking(_rank, _size):
    gpu, group = SimulatedGpu(), hr.Group()
    pinned = gpu.pinned(torch.zeros(8))
    hr.copy(torch.empty(8), pinned).wait()
    with gpu.stalled():
        tasks = [hr.copy(torch.empty(8), pinned), group.all_reduce(pinned)]
        assert not any(task.done() for task in tasks)
    for task in tasks:
        task.wait()


@pytest.mark.parametrize(
    "body",
    [
        read_what_a_stream_is_filling,
        write_what_a_stream_is_reading,
        use_pageable_memory_beside_a_busy_device,
        queue_work_on_pinned_memory_without_blocking,
    ],
)
def test_a_job_can(tmp_path, body):
    launch(f"{__name__}:{body.__name__}", 1, tmp_path)
