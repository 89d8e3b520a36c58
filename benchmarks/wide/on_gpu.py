"""The host's time in small calls on a GPU, with one rank. A machine with no GPU skips them."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.timing import timed
from benchmarks.wide.case import KIB, Calls, Case, Costs, Inputs
from benchmarks.wide.copy_cases import PIECES
from benchmarks.wide.race import Alone, race


@dataclass(frozen=True)
class _Device(Alone):
    name: str = "cpu"
    vendor_group: Any = None

    def barrier(self) -> None:
        if self.name != "cpu":
            torch.cuda.synchronize()


def _reload(inputs: Inputs) -> Calls:
    device, src = inputs.ranks.name, torch.tensor(inputs.array(KIB // 4))
    src = src if device == "cpu" else src.pin_memory()
    return Calls(
        lambda: hr.reload(src, device).result(),
        lambda: src.to(device, non_blocking=True, copy=True),
    )


def _concat(inputs: Inputs) -> Calls:
    draw, axis = PIECES["4 small tensors"]
    pieces = draw(inputs, partial(torch.tensor, device=inputs.ranks.name))
    return Calls(lambda: hr.concat(pieces, axis).result(), lambda: torch.cat(pieces, axis))


def _all_reduce(inputs: Inputs) -> Calls:
    tensor = torch.tensor(inputs.array(KIB // 4), device=inputs.ranks.name)
    return Calls(
        partial(dist.all_reduce, tensor),
        partial(dist.all_reduce, tensor, group=inputs.ranks.vendor_group),
        outcome=lambda _: tensor,
    )


def _added_to_a_step(inputs: Inputs) -> Costs:
    device, width = inputs.ranks, 12 * inputs.size(64)
    layer = torch.nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True)
    model = torch.nn.Sequential(*(copy.deepcopy(layer) for _ in range(12))).to(device.name)
    batch = torch.tensor(inputs.array(8, inputs.size(128), width), device=device.name)
    ours = hr.torch.DataParallel(copy.deepcopy(model))
    peer = DistributedDataParallel(
        copy.deepcopy(model), process_group=device.vendor_group, gradient_as_bucket_view=True
    )

    def steps(module: torch.nn.Module) -> None:
        for _ in range(inputs.size(5)):
            module.zero_grad()
            module(batch).square().sum().backward()
        device.barrier()

    def added(module: torch.nn.Module) -> Callable[[], float]:
        steps(module)
        return lambda: (timed(lambda: steps(module)) - timed(lambda: steps(model))) / inputs.size(5)

    steps(model)
    costs = Costs(added(ours), added(peer))
    torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (ours, peer)))
    return costs


CASES = [
    Case("GPU: reload of 1 KiB", "Tensor.to", _reload, 2),
    Case("GPU: concat of 4 small tensors", "torch.cat", _concat, 2),
    Case("GPU: dist.all_reduce of 1 KiB", "the vendor's back end", _all_reduce, 1),
    Case("GPU: what DataParallel adds to a step", "DDP", _added_to_a_step, 0.5),
]


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.gpu != "cpu" and not torch.cuda.is_available():
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("headrace", f"file://{settings.directory}/store", rank=0, world_size=1)
    vendor_group = dist.new_group(backend="gloo" if settings.gpu == "cpu" else "nccl")
    yield from race(CASES, settings, _Device(0, settings.gpu, vendor_group))
    dist.destroy_process_group()
