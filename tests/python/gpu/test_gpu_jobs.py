"""What users' jobs do on a GPU. A test that takes `device` is also rehearsed on the host."""

import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launch import launch
from support import Job, assert_same
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import headrace as hr

gpu = pytest.mark.gpu
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])


class Mlp(Job):
    """It is small on the host, and on a GPU large enough for an offload to outlast a step."""

    def __init__(self, device, width=2048, depth=4, wrap=lambda model: model, **settings):
        self.width = width if device == "cuda" else 16
        with torch.device(device):
            layers = [nn.Linear(self.width, self.width) for _ in range(depth)]
        model = nn.Sequential(*[nn.Sequential(each, nn.GELU(), nn.Dropout(0.1)) for each in layers])
        self.device, self.forward = device, wrap(model)
        super().__init__(model, **settings)

    def backward(self):
        self.optim.zero_grad()
        self.forward(torch.randn(64, self.width, device=self.device)).square().mean().backward()

    def weights(self):
        local = (getattr(each, "_local_tensor", each) for each in self.model.parameters())
        return [each.detach().to("cpu", copy=True) for each in local]


def resume(run, device, wrap=lambda model: model, **options):
    """Saves at each of four steps, and repeats the last of them in another job."""
    unbroken = Mlp(device, wrap=wrap).train(3)
    with hr.Checkpointer(run, keep=2, **options) as ckpt:
        for step in range(4):
            ckpt.save(step, unbroken.state)
            unbroken.train()
    resumed = Mlp(device, wrap=wrap).train(3)
    with hr.Checkpointer(run, **options) as ckpt:
        assert ckpt.restore(resumed.state) == 3
    assert_same(resumed.train().weights(), unbroken.weights())


def stall():
    torch.cuda._sleep(1_000_000_000)


@on_each_device
@pytest.mark.parametrize("snapshot", ["auto", "fenced"])
def test_a_job_that_saves_at_every_step_resumes(run, device, snapshot):
    resume(run, device, snapshot=snapshot)


@pytest.mark.parametrize(
    ("device", "setting"),
    [
        ("cpu", "CUDA_VISIBLE_DEVICES="),
        pytest.param("cuda", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", marks=gpu),
        pytest.param("cuda", "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync", marks=gpu),
        pytest.param("cuda", "CUDA_DEVICE_MAX_CONNECTIONS=1", marks=gpu),
        pytest.param("cuda", "CUDA_LAUNCH_BLOCKING=1", marks=gpu),
    ],
)
def test_it_resumes_under_a_setting_of_the_process(script, device, setting):
    code = """
        sys.path.append(sys.argv[2])
        from test_gpu_jobs import resume
        resume(RUN, sys.argv[3])
    """
    variable, value = setting.split("=")
    script(code, Path(__file__).parent, device, **{variable: value})


@on_each_device
def test_a_compiled_model_resumes(run, device):
    how = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "eager"}
    resume(run, device, partial(torch.compile, **how))


def shard(model):
    mesh = DeviceMesh(next(model.parameters()).device.type, [0])
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "FSDP2": shard,
    "DDP": nn.parallel.DistributedDataParallel,
    "DataParallel": hr.torch.DataParallel,
}


def resume_wrapped(_rank, _size, folder, device, wrapper):
    if device == "cuda":
        torch.cuda.set_device(0)
    resume(folder / "run", device, WRAPPERS[wrapper])


@on_each_device
@pytest.mark.parametrize(
    ("wrapper", "backend", "size"),
    [
        ("FSDP2", "nccl", 1),
        ("FSDP2", "headrace", 1),
        ("DDP", "headrace", 1),
        ("DataParallel", "headrace", 1),
        ("DDP", "gloo", 2),  # the ranks share one GPU
    ],
)
def test_a_parallel_job_resumes(tmp_path, device, wrapper, backend, size):
    backend = "gloo" if (backend, device) == ("nccl", "cpu") else backend
    name, variables = f"{__name__}:resume_wrapped", {"NCCL_SOCKET_IFNAME": "lo"}
    launch(name, size, tmp_path, backend, variables, device=device, wrapper=wrapper)


def gather_ahead_of_the_device(_rank, _size):
    torch.cuda.set_device(0)
    piece = torch.ones(1 << 25, device="cuda")
    dist.all_gather_into_tensor(torch.empty_like(piece), piece)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    stall()
    for _ in range(32):
        dist.all_gather_into_tensor(torch.empty_like(piece), piece)
    assert torch.cuda.max_memory_allocated() <= 4 * piece.nbytes


@gpu
def test_collectives_do_not_hold_their_buffers_while_the_host_runs_ahead(tmp_path):
    name = f"{__name__}:gather_ahead_of_the_device"
    launch(name, 1, tmp_path, variables={"NCCL_SOCKET_IFNAME": "lo"})


@gpu
def test_a_save_makes_pytorch_synchronize_nothing(ckpt):
    job = Mlp("cuda", fused=True).train(3)
    ckpt.save(0, job.state).wait()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ckpt.save(1, job.state)
        job.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@gpu
def test_a_later_write_on_a_stream_that_waits_does_not_reach_the_checkpoint(ckpt):
    ema, side = torch.zeros(1 << 28, device="cuda"), torch.cuda.Stream()
    for step in range(3):
        ckpt.save(step, {"ema": ema}).wait()
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    ckpt.save(3, {"ema": ema})
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ema.add_(1)
    ckpt.wait()
    assert not ckpt.load()["ema"].any()


@gpu
def test_a_pinned_tensor_that_the_stream_is_filling_is_saved_with_its_new_values(ckpt):
    weight, ema = torch.ones(1 << 26, device="cuda"), torch.zeros(1 << 26).pin_memory()
    ckpt.save(0, {"weight": weight, "ema": ema}).wait()
    stall()
    ema.copy_(weight, non_blocking=True)
    ckpt.save(1, {"weight": weight, "ema": ema}).wait()
    assert ckpt.load()["ema"].all()


@on_each_device
def test_the_model_may_leave_its_memory_straight_after_a_fenced_save(run, device):
    job = Mlp(device, 4096).train(3)
    expected = job.weights()
    with hr.Checkpointer(run, snapshot="fenced") as ckpt:
        ckpt.save(0, job.state)
        job.model.to("cpu" if device == "cuda" else torch.float64)
        reusing = [torch.ones(job.width, job.width, device=device) for _ in range(8)]
        ckpt.wait()
        del reusing
        assert_same(list(ckpt.load()["model"].values()), expected)


@on_each_device
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_data_loader_may_fork_during_a_save(ckpt, device):
    job = Mlp(device, 4096).train(3)
    batches = torch.utils.data.DataLoader(
        torch.randn(64, 8),
        8,
        num_workers=4,
        pin_memory=device == "cuda",
        multiprocessing_context="fork",
    )
    for step in range(3):
        expected = job.weights()
        ckpt.save(step, job.state)
        for _ in batches:
            job.train()
    ckpt.wait()
    assert_same(list(ckpt.load()["model"].values()), expected)


@gpu
def test_a_device_assert_during_a_save_leaves_a_whole_checkpoint(script, ckpt):
    code = """
        import torch
        weight = torch.ones(1 << 29, device="cuda")
        with hr.Checkpointer(RUN, keep=1) as ckpt:
            ckpt.save(0, {"weight": weight}).wait()
            ckpt.save(1, {"weight": weight.add_(1)})
            torch.zeros(4, device="cuda")[torch.tensor([9], device="cuda")].sum().item()
    """
    script(code, status=1)
    assert (ckpt.load()["weight"] == ckpt.steps()[-1] + 1).all()


def restore_on_the_host(_rank, _size, folder, width, expected):
    assert not torch.cuda.is_available()
    layers = [nn.Sequential(nn.Linear(width, width)) for _ in range(4)]
    job = Job(nn.Sequential(*layers))
    assert hr.Checkpointer(folder / "run").restore(job.state) == 0
    assert job.model[0][0].bias.tolist() == expected


@on_each_device
def test_a_checkpoint_restores_where_there_is_no_gpu(ckpt, tmp_path, device):
    job = Mlp(device, 256).train()
    ckpt.save(0, job.state).wait()
    name, hidden = f"{__name__}:restore_on_the_host", {"CUDA_VISIBLE_DEVICES": ""}
    launch(name, 1, tmp_path, None, hidden, width=job.width, expected=job.weights()[1].tolist())


@gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("pause", [0, 0.3], ids=["during the offload", "during the writes"])
def test_the_job_can_have_the_snapshots_memory_without_waiting_for_the_disk(run, pause):
    job = Mlp("cuda", 8192, 8, fused=True).train(4)  # 6.4 GB, so more than is left free below
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(0, job.state).wait()
        job.train(2)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # so that a cached snapshot counts as free
        free, _ = torch.cuda.mem_get_info()
        task = ckpt.save(1, job.state)
        time.sleep(pause)
        torch.empty(free - (4 << 30), dtype=torch.uint8, device="cuda")
        assert not task.done()
    torch.cuda.empty_cache()
