"""Lets a test use the simulated CUDA driver, with a stand-in for the parts of torch.cuda that say
which devices and streams are in use. A driver starts once, so each test has its own process."""

import contextlib
import ctypes
import threading
from pathlib import Path

import pytest
import torch

from headrace.torch import _compat

DRIVER = Path(__file__).parents[2] / "build/dev/tests/sim/cuda/driver/libcuda.so.1"

needs_simulator = pytest.mark.skipif(
    not DRIVER.exists() or torch.cuda.is_available(),
    reason="needs the simulated driver of `make build-dev`, and no real one",
)

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class SimulatedGpu:
    """Makes PyTorch seem to have started these devices, each with its default stream."""

    def __init__(self, started=(0,)):
        self.driver = ctypes.CDLL(DRIVER)
        self._kept = []
        torch.cuda.is_initialized = lambda: True
        torch.cuda.is_available = lambda: False  # or PyTorch itself would ask this driver
        torch.cuda.device_count = lambda: 2
        torch.cuda.current_device = lambda: started[0]
        torch.cuda.get_rng_state_all = lambda: [torch.zeros(16, dtype=torch.uint8)] * 2
        _compat.has_context = started.__contains__
        _compat.current_stream_handle = lambda _: 0

        context = ctypes.c_void_p()
        self._call("cuInit", 2000, 0)
        self._call("cuDevicePrimaryCtxRetain", 7000, ctypes.byref(context), 0)
        self._call("cuCtxPushCurrent", 4000, context)

    def calls(self, name):
        return self.driver.hr_sim_calls(name.encode())

    def pinned(self, tensor):
        address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        portable_and_mapped = 3
        self._call("cuMemHostRegister", 6050, address, size, portable_and_mapped)
        self._kept.append(tensor)
        return tensor

    @contextlib.contextmanager
    def stalled(self, device=0):
        self.driver.hr_sim_close_gate(device, None)
        try:
            yield
        finally:
            self.driver.hr_sim_open_gates()

    @contextlib.contextmanager
    def copying(self, dst, src, device=0):
        """Acts as `dst.copy_(src, non_blocking=True)` does on a stream that is busy for a while."""
        done = threading.Event()
        to, origin, size = dst.data_ptr(), src.data_ptr(), src.nbytes

        @_Kernel
        def kernel(_):
            ctypes.memmove(to, origin, size)
            done.set()

        self._kept.append(kernel)
        self.driver.hr_sim_close_gate(device, None)
        assert self.driver.hr_sim_launch(device, None, kernel, None)
        threading.Timer(0.15, self.driver.hr_sim_open_gates).start()
        yield
        done.wait()

    def _call(self, name, version, *arguments):
        function, legacy_streams = ctypes.c_void_p(), ctypes.c_uint64(1)
        found = self.driver.cuGetProcAddress_v2(
            name.encode(), ctypes.byref(function), version, legacy_streams, None
        )
        assert found == 0
        assert ctypes.CFUNCTYPE(ctypes.c_int)(function.value)(*arguments) == 0
