import pytest
import torch
from launch import launch
from simulated_gpu import SimulatedGpu, needs_simulator

import headrace as hr


def open_a_gpu_whose_driver_refuses_the_built_kernels(_rank, _size):
    gpu, unsupported_ptx_version = SimulatedGpu(), 222
    gpu.driver.hr_sim_fail(b"cuModuleLoadData", 1, unsupported_ptx_version)
    hr.Stream("cuda:0")
    assert gpu.calls("cuModuleLoadData") == 2
    assert gpu.calls("cuFuncLoad") == gpu.calls("cuModuleGetFunction") > 0


@needs_simulator
@pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch brings no NVRTC")
def test_pytorchs_nvrtc_compiles_the_kernels_where_the_built_ones_do_not_load(tmp_path):
    name = f"{__name__}:open_a_gpu_whose_driver_refuses_the_built_kernels"
    launch(name, 1, tmp_path, backend=None)
