"""The host's time in the step of an offloaded AdamW, on a driver that does nothing.

The parameters have the sizes of the 1B-parameter Llama. No kernel and no copy runs, so their memory
is never touched. A real driver adds its own time for each call.
"""

import mmap
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import headrace as hr
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.rows.device_calls import OnGpu, pretend_gpu
from benchmarks.rows.gpu_memory import MOMENTS, llama_model
from benchmarks.settings import Settings
from benchmarks.timing import interleaved, timed
from headrace import _native
from headrace.torch._offload import _copies, _host_state, _ring

LARGE = 64 << 10  # This is the default `min_bytes` of `offload_optimizer`.


class CopyOnGpu(_copies.Copy):
    def __init__(
        self, on_device: Sequence[Tensor], on_host: Sequence[Tensor], to_host: bool
    ) -> None:
        super().__init__([each.as_subclass(OnGpu) for each in on_device], on_host, to_host)
        self._device = "cuda:0"


def adamw(parameters: list[Tensor], is_offloaded: bool) -> torch.optim.Optimizer:
    def moment(like: Tensor) -> Tensor:
        if is_offloaded and like.nbytes >= LARGE:
            return _host_state.new_home(like, like.device)
        return torch.empty_like(like)

    optimizer = torch.optim.AdamW(parameters, fused=True)
    for each in parameters:
        optimizer.state[each] = {"step": torch.zeros(())} | {key: moment(each) for key in MOMENTS}
    return hr.torch.offload_optimizer(optimizer) if is_offloaded else optimizer


def measure(settings: Settings) -> Iterator[Figure]:
    with torch.device("meta"):
        shapes = [each.shape for each in llama_model(settings.tiny).parameters()]
    parameters = [torch.empty(shape, requires_grad=True) for shape in shapes]
    for each in parameters:
        each.grad = torch.empty_like(each)

    driver = pretend_gpu(settings.directory)
    stand_ins: dict[tuple[Any, str], Any] = {
        (_copies, "moves_host_tensors"): lambda: True,
        (_ring, "Copy"): CopyOnGpu,
        (_native, "HostBuffer"): lambda size, _: mmap.mmap(-1, size, mmap.MAP_PRIVATE),
        (torch, "_fused_adamw_"): lambda *_, **__: None,
    }
    for (module, name), stand_in in stand_ins.items():
        setattr(module, name, stand_in)

    optimizers = {name: adamw(parameters, name == "offloaded") for name in ("plain", "offloaded")}
    rivals = {name: partial(timed, each.step) for name, each in optimizers.items()}
    for name, samples in interleaved(rivals, settings.each_round(), warm_up=2).items():
        before = driver.null_driver_queued_calls()
        optimizers[name].step()
        note = f"{driver.null_driver_queued_calls() - before} calls queue copies or events"
        yield Figure(f"step, {name}", Estimate.median([1e3 * t for t in samples]), "ms", note=note)
