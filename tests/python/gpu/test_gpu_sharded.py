import pytest
import torch
import torch.distributed as dist
from launch import launch
from support import Job, assert_same, network
from test_gpu_group import use_a_gpu
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import headrace as hr

pytestmark = pytest.mark.gpu


def resume_sharded(rank, size, folder, snapshot):
    use_a_gpu(rank, size)

    def new_job():
        return Job(fully_shard(network(1025).cuda(), mesh=DeviceMesh("cuda", range(size))))

    def shards(job):
        return [parameter.to_local() for parameter in job.model.parameters()]

    with hr.Checkpointer(folder / "run", snapshot=snapshot, timeout=20) as ckpt:
        unbroken = new_job()
        torch.manual_seed(rank)
        ckpt.save(2, unbroken.train(2).state)
        unbroken.train(3)
        resumed = new_job()
        assert ckpt.restore(resumed.state) == 2
        assert_same(shards(resumed.train(3)), shards(unbroken))
    dist.barrier()


@pytest.mark.parametrize("snapshot", ["auto", "fenced"])
@pytest.mark.parametrize("backend", ["headrace", "nccl"])
def test_an_fsdp2_job_resumes_exactly(tmp_path, backend, snapshot):
    name = f"{__name__}:resume_sharded"
    launch(name, 2, tmp_path, backend, timeout=20, snapshot=snapshot)
