"""Accelerate, Fabric and Lightning's Trainer on a GPU, where they use scalers, NCCL and FSDP2."""

import pytest

pytest.importorskip("torchdata")

import loop_jobs
import test_lightning_sharded
from loop_jobs import Setting, check_resumes
from trainers import launch_forks

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

SETTINGS = [
    Setting(device="cuda", precision="fp16", accumulation=3),
    Setting("fabric", device="cuda", precision="16-mixed", accumulation=3),
]


def resume_loops(rank, size, folder):
    loop_jobs.as_launched(rank, size, "cuda")
    for number, setting in enumerate([*SETTINGS, Setting(device="cuda", dispatch=True, workers=2)]):
        check_resumes(setting, folder / str(number), few=True)


@pytest.mark.parametrize("size", [1, 2])
def test_a_loop_resumes_exactly(tmp_path, size):
    launch_forks(resume_loops, size, tmp_path, backend="nccl")


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_fsdp2_resumes_exactly_and_on_other_ranks(tmp_path, library):
    arguments = {"backend": "nccl", "library": library, "device": "cuda"}
    launch_forks(loop_jobs.save_sharded, 2, tmp_path, **arguments)
    launch_forks(loop_jobs.resume_resized, 1, tmp_path, **arguments)


def test_so_does_lightnings_trainer(tmp_path):
    test_lightning_sharded.check_resumes(tmp_path, "nccl", "cuda", 2, 1)
