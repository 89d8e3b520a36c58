"""Collectives, `DataParallel`, `copy_to` and checkpoints on two ranks, beside PyTorch on Gloo."""

import copy
import functools
import itertools
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from benchmarks.disk import cache
from benchmarks.figure import Figure
from benchmarks.lockstep import RANKS
from benchmarks.pair import on_two_ranks
from benchmarks.settings import Settings
from benchmarks.wide.case import KIB, MIB, Calls, Case, Inputs
from benchmarks.wide.race import race
from benchmarks.wide.state_cases import named


class _Operands:
    """What one rank passes to any collective. `out` is large enough for any result."""

    def __init__(self, inputs: Inputs, nbytes: int) -> None:
        self.rank = inputs.ranks.rank
        count = inputs.between(nbytes * 3 // 4, nbytes * 5 // 4) // (4 * RANKS) + 1
        self._values = torch.tensor(inputs.array(RANKS * count)) + self.rank
        self.whole, self.out = self._values.clone(), self._values.clone()
        self.parts, self.outs = list(self.whole.chunk(RANKS)), list(self.out.chunk(RANKS))

    def reset(self) -> None:
        self.whole.copy_(self._values)
        self.out.zero_()

    def on_first(self, tensors: list[torch.Tensor]) -> list[torch.Tensor] | None:
        return tensors if self.rank == 0 else None


# The arguments of each call, which are the same for `hr.Group` and for `torch.distributed`.
COLLECTIVES: dict[str, Callable[[_Operands], tuple[Any, ...]]] = {
    "all_reduce": lambda o: (o.whole,),
    "reduce": lambda o: (o.whole, 0),
    "broadcast": lambda o: (o.whole, 0),
    "all_gather": lambda o: (o.outs, o.parts[0]),
    "all_gather_into_tensor": lambda o: (o.out, o.parts[0]),
    "reduce_scatter": lambda o: (o.outs[0], o.parts),
    "reduce_scatter_tensor": lambda o: (o.outs[0], o.whole),
    "gather": lambda o: (o.parts[0], o.on_first(o.outs), 0),
    "scatter": lambda o: (o.outs[0], o.on_first(o.parts), 0),
    "all_to_all_single": lambda o: (o.out, o.whole),
    "send": lambda o: (o.whole, 1 - o.rank),
    "barrier": lambda _: (),
}
# Later releases of PyTorch warn of the names on the left.
RENAMED = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
}


@functools.cache
def _group() -> hr.Group:
    return hr.Group()


def _caller(name: str, process_group: Any) -> Callable[..., Any]:
    """With no process group, it is a blocking call of `hr.Group`."""
    if process_group is not None:
        call = getattr(dist, RENAMED.get(name, name), None) or getattr(dist, name)
        return partial(call, group=process_group)
    method = getattr(_group(), name)
    return method if name == "barrier" else partial(method, blocking=True)


def _collective(name: str, nbytes: int, is_back_end: bool, inputs: Inputs) -> Calls:
    operands = _Operands(inputs, inputs.size(nbytes) if nbytes > KIB else nbytes)
    arguments, pair = COLLECTIVES[name](operands), inputs.ranks
    own = "recv" if name == "send" and pair.rank == 1 else name
    # Gloo's `reduce` leaves other ranks' tensors undefined.
    results = [] if name == "reduce" and pair.rank == 1 else [operands.whole, operands.out]
    ours, peer = _caller(own, pair.ours if is_back_end else None), _caller(own, pair.gloo)
    return Calls(
        partial(ours, *arguments), partial(peer, *arguments), operands.reset, lambda _: results
    )


def _all_reduces(draw: Callable[[Inputs], list[Any]], is_back_end: bool, inputs: Inputs) -> Calls:
    """Starts them all and then waits. Gloo is given a contiguous copy of a strided tensor."""
    tensors, pair = draw(inputs), inputs.ranks
    as_torch = [torch.as_tensor(each) for each in tensors]
    start: Any = partial(dist.all_reduce, async_op=True) if is_back_end else _group().all_reduce
    values = [each + pair.rank for each in as_torch]

    def ours() -> None:
        for work in list(map(start, tensors)):
            work.wait()

    def peer() -> None:
        packed = [each.contiguous() for each in as_torch]
        works: list[Any] = [
            dist.all_reduce(each, group=pair.gloo, async_op=True) for each in packed
        ]
        for work, own, result in zip(works, as_torch, packed, strict=True):
            work.wait()
            if result is not own:
                own.copy_(result)

    return Calls(ours, peer, lambda: torch._foreach_copy_(as_torch, values), lambda _: as_torch)


BATCHES: dict[str, Callable[[Inputs], list[Any]]] = {
    "100 mixed tensors": lambda i: list(map(torch.tensor, i.mixed(i.size(100)))),
    "every other column of 8 MiB": lambda i: [torch.tensor(i.matrix(i.size(8 * MIB)))[:, ::2]],
}


def _small_arrays(inputs: Inputs) -> list[Any]:
    return [inputs.array(inputs.between(1, 256)) for _ in range(inputs.size(100))]


def _collective_cases() -> Iterator[Case]:
    for is_back_end, interface in ((True, "torch.distributed"), (False, "hr.Group")):
        for name, (size, nbytes) in itertools.product(COLLECTIVES, SIZES.items()):
            if name != "barrier" or nbytes == KIB:
                what = name if name == "barrier" else f"{name} of {size}"
                prepare = partial(_collective, name, nbytes, is_back_end)
                yield Case(f"{interface}: {what}", "Gloo", prepare)
        for name, draw in BATCHES.items():
            prepare = partial(_all_reduces, draw, is_back_end)
            yield Case(f"{interface}: all_reduce of {name}", "Gloo", prepare)
    prepare = partial(_all_reduces, _small_arrays, False)
    yield Case("hr.Group: all_reduce of 100 small NumPy arrays", "Gloo", prepare)


SIZES = {"1 KiB": KIB, "8 MiB": 8 * MIB}
# The number of layers, and their least and greatest width.
MODELS = {
    "2 small layers": (2, 8, 32),
    "300 small layers": (300, 8, 32),
    "8 large layers": (8, 700, 1400),
}


def _data_parallel(layers: int, low: int, high: int, inputs: Inputs) -> Calls:
    widths = [inputs.between(low, high) for _ in range(inputs.size(layers) + 1)]
    model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
    batch = torch.tensor(inputs.array(8, widths[0])) + inputs.ranks.rank
    ours = hr.torch.DataParallel(model, _group())
    peer = DistributedDataParallel(
        copy.deepcopy(model), process_group=inputs.ranks.gloo, gradient_as_bucket_view=True
    )

    def step(wrapped: torch.nn.Module, parameters: list[Any]) -> list[Any]:
        for each in parameters:
            each.grad = None
        wrapped(batch).sum().backward()
        return parameters

    return Calls(
        partial(step, ours, list(ours.parameters())),
        partial(step, peer, list(peer.parameters())),
        outcome=lambda parameters: [each.grad for each in parameters[-2:]],
    )


# The number of matrices, and the bytes of each on one rank.
PIECES = {"one small tensor": (1, KIB), "200 small tensors": (200, KIB), "16 MiB": (1, 8 * MIB)}
LAYOUTS: dict[str, tuple[Placement, Placement]] = {
    "Shard(0) to Shard(1)": (Shard(0), Shard(1)),
    "Shard(1) to Replicate": (Shard(1), Replicate()),
    "Partial to Shard(0)": (Partial(), Shard(0)),
}


def _dtensors(count: int, nbytes: int, placement: Placement, inputs: Inputs) -> list[DTensor]:
    mesh = DeviceMesh.from_group(inputs.ranks.gloo, "cpu")
    nbytes = inputs.size(nbytes) if nbytes > KIB else nbytes
    pieces = (inputs.matrix(nbytes) + inputs.ranks.rank for _ in range(inputs.size(count)))
    return [DTensor.from_local(torch.tensor(each), mesh, [placement]) for each in pieces]


def _copy_to(count: int, nbytes: int, old: Placement, new: Placement, inputs: Inputs) -> Calls:
    tensors = _dtensors(count, nbytes, old, inputs)
    return Calls(
        lambda: hr.torch.copy_to(tensors, placements=[new]).result(),
        lambda: [each.redistribute(placements=[new]) for each in tensors],
        outcome=lambda results: [each.to_local() for each in results],
    )


def _checkpoint(count: int, nbytes: int, times_save: bool, inputs: Inputs) -> Calls:
    pair, tensors = inputs.ranks, _dtensors(count, nbytes, Shard(0), inputs)
    state, pieces = {"model": named(tensors)}, [each.to_local() for each in tensors]
    folder = inputs.settings.directory / f"shared-{inputs.between(1, 1 << 40)}"
    checkpointer = inputs.enter(hr.Checkpointer(folder / "ours", keep=1))
    steps = itertools.count()
    peer_steps: list[Path] = []

    def save() -> Callable[[], object]:
        checkpointer.save(next(steps), state)
        checkpointer.wait()
        return restore

    def save_peer() -> Callable[[], object]:
        peer_steps.append(folder / f"peer-{next(steps)}")
        dcp.save(
            state, checkpoint_id=peer_steps[-1], process_group=pair.gloo
        )  # It syncs its files.
        if pair.rank == 0 and len(peer_steps) > 1:
            shutil.rmtree(peer_steps[-2])
        return restore_peer

    def restore() -> None:
        checkpointer.restore(state)

    def restore_peer() -> None:
        dcp.load(state, checkpoint_id=peer_steps[-1], process_group=pair.gloo)

    def restored(read: Callable[[], object]) -> list[torch.Tensor]:
        torch._foreach_zero_(pieces)
        read()
        return pieces

    if times_save:
        return Calls(save, save_peer, outcome=restored)
    save()
    save_peer()
    cache(folder)
    return Calls(restore, restore_peer, lambda: torch._foreach_zero_(pieces), lambda _: pieces)


CASES = [
    *_collective_cases(),
    *(
        Case(f"DataParallel: backward of {name}", "DDP on Gloo", partial(_data_parallel, *shape))
        for name, shape in MODELS.items()
    ),
    *(
        Case(f"copy_to: {name}, {change}", "redistribute", partial(_copy_to, *sizes, *layouts))
        for (name, sizes), (change, layouts) in itertools.product(PIECES.items(), LAYOUTS.items())
    ),
    *(
        Case(f"DTensor: {call} of {name}", "DCP", partial(_checkpoint, *sizes, call == "save"))
        for (name, sizes), call in itertools.product(PIECES.items(), ("save", "restore"))
    ),
]


def _be_rank(pair: Any, settings: Settings) -> Iterator[Figure]:
    with _group():
        yield from race(CASES, settings, pair)


def measure(settings: Settings) -> Iterator[Figure]:
    return on_two_ranks(_be_rank, settings)
