"""The host's time for a small call on a GPU, on a driver that does nothing.

It needs no GPU. A real driver adds its own time for each call that is counted here. Host tensors of
a subclass stand in for tensors on the device, and all other host memory counts as pinned.
"""

import ctypes
import subprocess
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import headrace as hr
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.timing import interleaved
from headrace import _native
from headrace._framework._frameworks import Description
from headrace.torch import _compat, _memory


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def pretend_gpu(folder: Path) -> ctypes.CDLL:
    """Makes this process use the driver that does nothing, and returns that driver."""
    library, source = folder / "libcuda.so.1", Path(__file__).parents[1] / "null_driver.c"
    command = ["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
    subprocess.run([*command, str(source)], check=True)
    driver = ctypes.CDLL(str(library))  # A later search for that name finds this library.
    describe, device = _memory.describe, _native.Device("cuda:0")

    def describe_on_gpu(tensor: torch.Tensor, writable: bool) -> Description:
        owner, row, pinned = describe(tensor, writable)
        return owner, (*row[:-1], device) if isinstance(tensor, OnGpu) else row, pinned

    stand_ins = {
        (_memory, "describe"): describe_on_gpu,
        (torch.cuda, "is_initialized"): lambda: True,
        (torch.cuda, "device_count"): lambda: 1,
        (torch.cuda, "current_device"): lambda: 0,
        (_compat, "has_context"): lambda _: True,
        (_compat, "current_stream_handle"): lambda _: 0,
    }
    for (module, name), function in stand_ins.items():
        setattr(module, name, function)
    _native.forget_tensor_readers()
    return driver


def calls() -> dict[str, Callable[[], object]]:
    def on_gpu(*shape: int) -> torch.Tensor:
        return torch.empty(shape).as_subclass(OnGpu)

    small, pinned = on_gpu(256), torch.empty(256)
    large, large_pinned = on_gpu(1 << 21), torch.empty(1 << 21)
    four, joined = [on_gpu(64, 256) for _ in range(4)], on_gpu(256, 256)
    many, whole = [on_gpu(256) for _ in range(1000)], on_gpu(256_000)
    return {
        "reload of 1 KiB": lambda: hr.reload(pinned, "cuda", out=small).result(),
        "concat of 4": lambda: hr.concat(four, out=joined).result(),
        "offload of 1 KiB and wait": lambda: hr.offload(small, out=pinned).wait(),
        "reload of 8 MiB": lambda: hr.reload(large_pinned, "cuda", out=large).result(),
        "concat of 1,000": lambda: hr.concat(many, out=whole).result(),
    }


def measure(settings: Settings) -> Iterator[Figure]:
    driver = pretend_gpu(settings.directory)
    count = settings.size(300)

    def microseconds(call: Callable[[], object]) -> float:
        return 1e6 * timeit.timeit(call, number=count) / count

    def counts() -> tuple[int, int]:
        return driver.null_driver_queued_calls(), driver.null_driver_other_calls()

    for name, call in calls().items():
        samples = interleaved({name: partial(microseconds, call)}, settings.each_round(), warm_up=1)
        before = counts()
        microseconds(call)
        queued, other = ((now - old) / count for now, old in zip(counts(), before, strict=True))
        note = f"driver calls: {queued:.1f} that queue work or events, {other:.0f} others"
        yield Figure(name, Estimate.median(samples[name]), "us", note=note)
