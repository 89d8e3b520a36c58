"""Checkpoints that several ranks save, and that any number restore."""

import functools
import os
import random
import resource
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from launch import ENGINES, gathered, launch, on_ranks
from safetensors import safe_open
from support import HAS_GUARDS, assert_same, flip, watch_guards
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import headrace as hr


def shard(model, mesh):
    for each in (model[0], model[3], model):
        fully_shard(each, mesh=mesh)
    return model


def tensor_parallel(model, size):
    mesh = dist.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
    return shard(model, mesh["data"])


LAYOUTS = {
    "alone": lambda model, _: model,
    "DDP": lambda model, _: DistributedDataParallel(model),
    "DataParallel": lambda model, _: hr.torch.DataParallel(model),
    "FSDP2": lambda model, size: shard(model, dist.init_device_mesh("cpu", (size,))),
    "HSDP": lambda model, size: shard(
        model, dist.init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("a", "b"))
    ),
    "FSDP2 and TP": tensor_parallel,
}


class Job:
    """Its sizes divide by no number of ranks, but where tensor parallelism demands it."""

    def __init__(self, layout, rank, size, seed=0, optimizer=torch.optim.AdamW):
        torch.manual_seed(seed)
        layers = (
            nn.Linear(301, 302),
            nn.Tanh(),
            nn.Dropout(0.1),
            nn.Linear(302, 307),
            nn.BatchNorm1d(307),
            nn.Linear(307, 1),
        )
        self.model = LAYOUTS[layout](nn.Sequential(*layers), size)
        self.optim = optimizer(self.model.parameters())
        self.state = {"model": self.model, "optim": self.optim, "rng": hr.torch.Rng()}
        torch.manual_seed(seed + (rank // 2 if "TP" in layout else rank))

    def train(self, steps=1):
        for _ in range(steps):
            self.model(torch.randn(4, 301)).square().mean().backward()
            self.optim.step()
            self.optim.zero_grad()
        return self

    def addresses(self):
        local = (getattr(each, "_local_tensor", each) for each in self.model.parameters())
        return list(map(torch._C._data_address, local))

    def whole(self):
        """Every weight and moment."""
        tensors = [
            [each, *dict(sorted(self.optim.state[each].items())).values()]
            for each in self.model.parameters()
        ]
        return [
            [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in row]
            for row in tensors
        ]


def hand_on(rank, size, folder, layout, step):
    """Checks what the last job left, and leaves more."""
    job = Job(layout, rank, size, seed=step)
    with hr.Checkpointer(folder / "run", keep=1) as ckpt:
        if step > 0:
            assert ckpt.restore(job.state) == step - 1
            assert_same(job.whole(), torch.load(folder / "whole"))
        whole = job.train().whole()
        ckpt.save(step, job.state)
        job.train()
    if rank == 0:
        torch.save(whole, folder / "whole")
        loaded = hr.Checkpointer(folder / "run").load()
        assert_same(loaded["model"]["3.weight"], whole[2][0])
        assert_same(loaded["optim"]["state"]["model.0.weight"]["exp_avg"], whole[0][1])


def test_a_job_resumes_on_any_ranks_and_layout(tmp_path):
    jobs = [("FSDP2", 2), ("FSDP2", 3), ("alone", 1), ("DDP", 2), ("FSDP2", 2), ("DataParallel", 3)]
    jobs += [("FSDP2 and TP", 4), ("FSDP2", 2), ("HSDP", 4), ("FSDP2", 1), ("FSDP2 and TP", 4)]
    for step, (layout, size) in enumerate(jobs):
        launch(
            f"{__name__}:hand_on",
            size,
            tmp_path,
            "gloo" if step % 2 else "headrace",
            layout=layout,
            step=step,
        )


def resume_exactly(rank, size, folder, layout, optimizer=torch.optim.AdamW):
    guarded = watch_guards(pytest.MonkeyPatch())
    unbroken = Job(layout, rank, size, optimizer=optimizer).train(2)
    with hr.Checkpointer(folder / "run") as ckpt:
        ckpt.save(2, unbroken.state)
        addresses = unbroken.addresses()
        unbroken.train(2)
        assert set(guarded) == {HAS_GUARDS}, "parameters and moments leave during the next step"
        assert unbroken.addresses() == addresses
        resumed = Job(layout, rank, size, seed=9, optimizer=optimizer)
        ckpt.restore(resumed.state)
    assert_same(resumed.train(2).whole(), unbroken.whole())
    assert_same(list(resumed.model.buffers()), list(unbroken.model.buffers()))


@pytest.mark.parametrize(
    ("layout", "size"),
    [("DDP", 3), ("DataParallel", 3), ("FSDP2", 2), ("HSDP", 4), ("FSDP2 and TP", 4)],
)
def test_training_goes_on_bit_for_bit_on_the_same_layout(tmp_path, layout, size):
    launch(f"{__name__}:resume_exactly", size, tmp_path, layout=layout)
    files = list((tmp_path / "run/step-2").glob("*.safetensors"))
    state_bytes = 3 * 4 * (302 * 302 + 303 * 307)
    assert sum(file.stat().st_size for file in files) < 1.15 * state_bytes
    for rank in range(size):
        assert (
            sum(f.stat().st_size for f in files if f"-rank{rank}" in f.name)
            > 0.6 * state_bytes / size
        )
    assert all(safe_open(file, "pt").keys() for file in files)


class ByRows(torch.optim.SGD):
    """Keeps state that has only the first axis of each matrix."""

    @torch.no_grad()
    def step(self):
        for matrix in (each for each in self.param_groups[0]["params"] if each.ndim == 2):
            state = self.state[matrix]
            state["rows"] = matrix.grad.square().sum(1, keepdim=True) + state.get("rows", 1)
            matrix.sub_(matrix.grad / state["rows"])


def test_factored_state_resumes_too(tmp_path):
    launch(f"{__name__}:resume_exactly", 2, tmp_path, layout="FSDP2", optimizer=ByRows)


@on_ranks(2, engines=ENGINES)
def test_a_write_straight_after_the_save_does_not_reach_it(rank, size, folder):
    for layout in ("FSDP2", "DDP"):
        job = Job(layout, rank, size).train()
        expected = job.whole()
        weight = next(job.model.parameters())
        alias = torch.from_dlpack(getattr(weight, "_local_tensor", weight).detach())
        with hr.Checkpointer(folder / layout) as ckpt, torch.no_grad():
            ckpt.save(0, job.state)
            for tensor in (alias, *job.model.parameters()):
                tensor.zero_()
            ckpt.restore(job.state)
        assert_same(job.whole(), expected)


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()  # noqa: NPY002


def differ_by_rank(rank, _size, folder):
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)  # noqa: NPY002
    norm = nn.BatchNorm1d(3)
    norm.running_mean += rank + 1
    state = {
        "norm": norm,
        "nested": {"rng": hr.torch.Rng(), "epoch": 3},
        "position": 10 * rank,
        "mask": torch.tensor(rank),
    }
    state |= {"log": "only here"} if rank == 1 else {}
    state["tags"] = set(["a", 0, 8, 16][:: 1 - 2 * rank])
    state["loader"] = StatefulDataLoader(range(9))
    next(iter(state["loader"]))
    with hr.Checkpointer(folder / "run") as ckpt:
        ckpt.save(0, state)
        expected = draws()
        norm.running_mean.zero_(), state["mask"].zero_(), state.update(position=None)
        ckpt.restore(state)
    assert (draws(), norm.running_mean[0], state["position"], state["mask"]) == (
        expected,
        rank + 1,
        10 * rank,
        rank,
    )


def meet_differences(_rank, size, folder):
    state = {
        "norm": nn.BatchNorm1d(3),
        "nested": {"rng": hr.torch.Rng()},
        "position": -1,
        "mask": torch.tensor(-1),
    }
    ckpt = hr.Checkpointer(folder / "run")
    with pytest.raises(
        hr.MismatchError, match=r":\n  position differed.*per_rank.*\n  mask differed[^\n]*$"
    ):
        ckpt.restore(state)
    ckpt.restore(state, per_rank={"position": "skip", "mask": "first"})
    assert (
        state["norm"].running_mean[0],
        state["nested"]["epoch"],
        state["position"],
        state["mask"],
    ) == (1, 3, -1, 0)
    first = draws()
    assert all(len(set(each)) == size for each in zip(*gathered(first), strict=True))
    with pytest.warns(UserWarning, match="is not restored"):
        ckpt.restore(state, per_rank="skip")
    assert draws() == first

    unambiguous = {"log": None, "tags": None}
    ckpt.restore(unambiguous)
    assert unambiguous == {"log": "only here", "tags": {"a", 0, 8, 16}}
    with pytest.raises(hr.MismatchError, match="loader differed"):
        ckpt.restore({"loader": StatefulDataLoader(range(9))})


def test_what_differs_between_ranks_is_kept_for_each(tmp_path):
    launch(f"{__name__}:differ_by_rank", 2, tmp_path)
    launch(f"{__name__}:meet_differences", 3, tmp_path)
    ckpt = hr.Checkpointer(tmp_path / "run")
    assert (ckpt.load(rank=1)["position"], ckpt.load(rank=1)["log"]) == (10, "only here")
    assert "log" not in ckpt.load()


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"inner": [self.tensor]}

    def load_state_dict(self, state):
        self.tensor.copy_(state["inner"][0])


@on_ranks(4)
def test_shards_may_be_uneven_empty_absent_or_within_an_object(rank, size, folder):
    line, pair = dist.init_device_mesh("cpu", (size,)), dist.DeviceMesh("cpu", [3, 1])
    whole = torch.arange(5.0 * 7).view(5, 7)
    state = {
        "rows": distribute_tensor(whole, line, [Shard(0)]),
        "some": distribute_tensor(whole, pair, [Shard(1)], src_data_rank=None),
    }
    state["object"] = Holder(state["rows"] + 1)
    with hr.Checkpointer(folder / "run") as ckpt:
        ckpt.save(0, state)
        columns = distribute_tensor(torch.zeros(5, 7), line, [Shard(1)])
        other = {"rows": torch.zeros(5, 7), "some": columns, "object": Holder(columns.clone())}
        ckpt.restore(other)
        assert_same(
            [other["rows"], columns.full_tensor(), other["object"].tensor.full_tensor()],
            [whole, whole, whole + 1],
        )

        pending = DTensor.from_local(whole, line, [Partial()]) if rank == 2 else None
        with pytest.raises(
            hr.UsageError if rank == 2 else hr.RankError, match="cannot save pending"
        ):
            ckpt.save(1, {"pending": pending})
        ckpt.save(1, state)
    with pytest.raises(hr.UsageError, match="only a part"):
        hr.Checkpointer(folder / str(rank), distributed=False).save(0, state)


@on_ranks(2)
def test_each_rank_keeps_its_partition_of_a_zero_optimizer(rank, size, folder):
    def job(seed):
        zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        return Job("DDP", rank, size, seed, zero)

    unbroken, resumed = job(0).train(2), job(1)
    unbroken.optim.param_groups[0]["lr"] = 0.5
    with hr.Checkpointer(folder / "run") as ckpt:
        ckpt.save(0, unbroken.state)
        unbroken.train(2)
        ckpt.restore(resumed.state)
    assert_same(resumed.train(2).whole(), unbroken.whole())

    alone, state = hr.Checkpointer(folder / "run", distributed=False), {"optim": resumed.optim}
    for choice in (None, "first"):
        with pytest.raises(hr.MismatchError, match="partitioned among 2 ranks"):
            alone.restore(state, per_rank=choice)
    assert alone.restore(state, per_rank={"optim": "skip"}) == 0


@on_ranks(2, engines=["Gloo"])
def test_a_dropped_checkpointer_finishes_and_one_ranks_refusal_reaches_all(rank, _size, folder):
    hr.Checkpointer(folder / "run").save(0, {"object": Holder(torch.ones(1 << 22))})
    ckpt = hr.Checkpointer(folder / "run")
    columns = distribute_tensor(
        torch.zeros(1 << 22), dist.init_device_mesh("cpu", (2,)), [Shard(0)]
    )
    assert ckpt.restore({"object": Holder(columns)}) == 0
    assert columns.to_local().eq(1).all()

    with pytest.raises(hr.MismatchError if rank else hr.RankError, match="refused its saved state"):
        ckpt.restore({"object": Holder(torch.zeros(3 if rank else 1 << 22))})
    with pytest.raises(hr.UsageError if rank else hr.RankError):
        ckpt.save("one" if rank else 1, {})


def big(value):
    return {
        "model": distribute_tensor(
            torch.full((1 << 21,), value), dist.init_device_mesh("cpu", (2,)), [Shard(0)]
        )
    }


@on_ranks(2, engines=ENGINES)
def test_a_full_disk_on_one_rank_is_named_on_the_other_and_commits_nothing(rank, _size, folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with hr.Checkpointer(folder / "run") as ckpt:
        ckpt.save(0, big(0)).wait()
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
        with pytest.raises(
            hr.StorageError if rank == 1 else hr.RankError,
            match="model-rank1" if rank == 1 else "rank 1 failed",
        ):
            ckpt.save(1, big(1)).wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        ckpt.save(2, big(2)).wait()
        assert ckpt.steps() == [0, 2]


def die_while_saving(rank, _size, folder, victim):
    with hr.Checkpointer(folder / "run", overwrite=True) as ckpt:
        ckpt.save(0, big(1)).wait()
        # The victim has far more to write, so it cannot have finished when it is killed.
        state = big(2) | {"ballast": nn.Parameter(torch.zeros(1 << 26 if rank == victim else 1))}
        state["optim"] = torch.optim.SGD([state["ballast"]])
        if rank == victim:
            ckpt.save(0, state)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(hr.RankError, match=f"rank {victim} "):
            ckpt.save(0, state).wait()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_a_step_is_replaced_leaves_the_old_one_whole(
    tmp_path, engine, victim
):
    launch(
        f"{__name__}:die_while_saving",
        2,
        tmp_path,
        "headrace",
        ENGINES[engine],
        [victim],
        victim=victim,
    )
    assert hr.Checkpointer(tmp_path / "run").load()["model"].eq(1).all()


@on_ranks(2, backend="gloo")
def test_a_save_on_rank_0_alone_points_to_distributed_false(rank, _size, folder):
    if rank == 0:
        with pytest.raises(
            hr.RankError, match=r"in save of step \d+, rank 1 did not.*distributed=False"
        ):
            hr.Checkpointer(folder / "run", timeout=0.3).save(0, {"x": 1})
        hr.Checkpointer(folder / "run", distributed=False).save(0, {"x": 1}).wait()
    dist.barrier()


@on_ranks(2, backend="gloo")
def test_saves_back_to_back_keep_out_of_the_training_group(rank, _size, folder):
    with hr.Checkpointer(folder / "run", keep=2) as ckpt:
        answers = []
        for step in range(12):
            if step == 7 and rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.002 * rank)
            answers.append((ckpt.ready(), ckpt.stopping()))
            ckpt.save(step, big(step))
            dist.barrier()
    assert gathered(answers) == [answers, answers]
    assert [stopping for _, stopping in answers] == [step >= 7 for step in range(12)]

    if rank == 0:
        flip(folder / "run/step-11/model-rank1.safetensors", -1)
    dist.barrier()
    state = big(0)
    with pytest.warns(UserWarning, match="model-rank1"):
        assert hr.Checkpointer(folder / "run").restore(state) == 10
    assert state["model"].to_local().eq(10).all()
