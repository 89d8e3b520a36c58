"""The host's time in collectives and in `DataParallel` on a device, measured without a GPU.

Host tensors stand in for those of a device that does no work. The peers run on PyTorch's "fake"
back end, which does none either. They are lower bounds: the fake back end records no event, and DDP
launches no kernel for each parameter. The row `wide-gpu` has the same calls on a real device.
"""

import copy
import importlib
import operator
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.wide.case import KIB, Calls, Case, Costs, Inputs
from benchmarks.wide.race import race
from headrace import _native
from headrace.torch import _compat, _memory

_ROOT = Path(__file__).parents[2]
_STEPS = 5


def _use_null_device(folder: Path) -> None:
    """Makes headrace take every tensor for one on the null device, for the rest of the process."""
    library, source = folder / "libnull.so", _ROOT / "benchmarks/null_device.c"
    command = ["cc", "-O2", "-shared", "-fPIC", f"-I{_ROOT}/include", source, "-o", library]
    subprocess.run(list(map(str, command)), check=True)
    _native.load_plugin(bytes(library))
    device = _native.Device("null:0")
    mock.patch.multiple(
        _memory, _native_device=lambda _: device, torch_name=lambda _: "cpu"
    ).start()
    mock.patch.object(_compat, "current_stream_handle", operator.index).start()


def _all_reduce(is_async: bool, inputs: Inputs) -> Calls:
    tensor = torch.tensor(inputs.array(KIB // 4))

    def call(group: Any) -> Callable[[], object]:
        reduce = partial(dist.all_reduce, tensor, group=group, async_op=is_async)
        return (lambda: reduce().wait()) if is_async else reduce

    return Calls(call(dist.group.WORLD), call(dist.new_group(backend="fake")))


def _added_to_a_step(layers: int, buckets: int, inputs: Inputs) -> Costs:
    """The layers are so small that their own time is all overhead, as a GPU's launches are."""
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(inputs.size(layers))))
    batch = torch.tensor(inputs.array(4))
    bucket_bytes = sum(each.nbytes for each in model.parameters()) // buckets + 1
    ours = hr.torch.DataParallel(copy.deepcopy(model), bucket_bytes=bucket_bytes)
    peer = DistributedDataParallel(
        copy.deepcopy(model),
        process_group=dist.new_group(backend="fake"),
        bucket_cap_mb=bucket_bytes / 2**20,
        gradient_as_bucket_view=True,
    )
    peer.register_comm_hook(None, noop_hook)  # The fake back end's futures have no value.

    def seconds(module: torch.nn.Module) -> float:
        parameters = list(module.parameters())

        def step() -> None:
            for each in parameters:
                each.grad = None
            module(batch).sum().backward()

        step()
        return float(inputs.ranks.seconds(step, _STEPS))

    for each in (model, ours, peer):
        seconds(each)
    return Costs(lambda: seconds(ours) - seconds(model), lambda: seconds(peer) - seconds(model))


CASES = [
    Case("null device: dist.all_reduce of 1 KiB", "the fake back end", partial(_all_reduce, False)),
    Case(
        "null device: the same, async and waited for",
        "the fake back end",
        partial(_all_reduce, True),
    ),
    *(
        Case(
            f"null device: what DataParallel adds, {2 * layers} parameters in {buckets} buckets",
            "DDP",
            partial(_added_to_a_step, layers, buckets),
        )
        for layers, buckets in ((72, 12), (1000, 12))
    ),
]


def measure(settings: Settings) -> Iterator[Figure]:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # It adds the back end.
    torch.set_num_threads(1)
    _use_null_device(settings.directory)
    dist.init_process_group("headrace", f"file://{settings.directory}/store", rank=0, world_size=1)
    yield from race(CASES, settings)
    dist.destroy_process_group()
