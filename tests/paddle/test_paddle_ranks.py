import ast
import copy
import signal
import subprocess
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import training
from paddle import nn
from paddle.distributed import Partial, ProcessMesh, Replicate, Shard
from paddle.distributed.fleet.utils import recompute
from ranks import Ranks, free_endpoints, on_pair, torchrun_variables
from training import bits, job, train

import headrace as hr


class Branches(nn.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))
        self.c.weight = self.a.weight
        self.words = nn.Embedding(5, 4, sparse=True)

    def forward(self, x, route):
        for name in route:
            if name == "w":
                x = x + self.words(paddle.to_tensor([1, 1, len(route)]))
            elif name.isupper():
                x = recompute(getattr(self, name.lower()), x)
            else:
                x = getattr(self, name)(x)
        return {"out": [x.tanh()]}


def backward(model, rank, route):
    x = paddle.arange(12, dtype="float32").reshape([3, 4]) / (10 + rank)
    x.stop_gradient = False
    model(x, route)["out"][0].sum().backward()


def assert_averaged(wrapper, passes):
    """`passes` has each rank's route, for each pass since the gradients were cleared."""
    plain = copy.deepcopy(wrapper._layers)
    plain.words._sparse = False
    plain.clear_gradients(set_to_zero=False)
    for routes in passes:
        for rank, route in enumerate(routes):
            backward(plain, rank, route)
    for ours, total in zip(wrapper.parameters(), plain.parameters(), strict=True):
        if total.grad is None:
            assert ours.grad is None or not ours.grad.numpy().any()
        else:
            np.testing.assert_allclose(ours.grad.numpy(), total.grad.numpy() / 2, atol=1e-5)


@on_pair
def test_a_parameter_marked_no_sync_stays_each_ranks_own(rank, _folder):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4 + rank, bias_attr=False))
    layers[1].weight.no_sync = True
    model = hr.paddle.DataParallel(layers)
    x = paddle.full([1, 4], rank + 1.0)
    model(x).sum().backward()
    np.testing.assert_allclose(layers[1].weight.grad[:, 0].numpy(), layers[0](x)[0].numpy())


@on_pair
def test_gradients_are_averaged_whichever_parameters_each_rank_uses(rank, _folder):
    paddle.seed(rank)
    model = hr.paddle.DataParallel(Branches(), bucket_bytes=64)
    steps = [("a", "a"), ("abc", "abc"), ("a", "cb"), ("", "b"), ("AbAC", "ABa"), ("wa", "waw")]
    for set_to_zero in (False, True):
        for routes in steps:
            backward(model, rank, routes[rank])
            assert_averaged(model, [routes])
            if routes == steps[0] and not set_to_zero:
                assert model._layers.b.weight.grad is None
            model.clear_gradients(set_to_zero)


@on_pair
def test_gradients_accumulate_with_and_without_no_sync(rank, _folder):
    model = hr.paddle.DataParallel(Branches())
    passes = [("ab", "c"), ("a", "b"), ("b", "ac")]
    for _ in range(2):
        with model.no_sync():
            backward(model, rank, passes[0][rank])
        backward(model, rank, passes[1][rank])
        assert_averaged(model, passes[:2])
        model.clear_gradients()
        for routes in passes:
            backward(model, rank, routes[rank])
        assert_averaged(model, passes)
        model.clear_gradients()


@on_pair
def test_a_parameter_that_is_unfrozen_later_is_taken_in(rank, _folder):
    layers = Branches()
    layers.b.weight.stop_gradient = True
    model = hr.paddle.DataParallel(layers)
    backward(model, rank, "ab")
    model.clear_gradients()
    layers.b.weight.stop_gradient = False
    backward(model, rank, "ab")
    assert_averaged(model, [("ab", "ab")])


@on_pair
def test_the_step_after_a_failed_backward_is_right(rank, _folder):
    model = hr.paddle.DataParallel(Branches())
    backward(model, rank, "ab")
    hook = model._layers.a.bias.register_hook(lambda _: 1 / 0)
    with pytest.raises(OSError, match="ZeroDivisionError"):
        backward(model, rank, "ab")
    hook.remove()
    backward(model, rank, "ab")
    assert_averaged(model, [("ab", "ab")])


@on_pair
def test_ranks_that_drift_or_differ_are_named(rank, _folder):
    model = hr.paddle.DataParallel(Branches())
    model._layers.b.bias.set_value(paddle.full([4], float(rank)))
    with pytest.raises(hr.RankError, match=r"drifted apart: 'b\.bias' on rank 1"):
        backward(model, rank, "ab")
    with pytest.raises(hr.RankError, match="cannot replicate 'weight'"):
        hr.paddle.DataParallel(nn.Linear(2, 2 + rank))


@on_pair
def test_names_do_not_depend_on_wrappers(_rank, folder):
    wrapped = hr.paddle.DataParallel(nn.Sequential(hr.paddle.DataParallel(nn.Linear(2, 2))))
    plain = nn.Sequential(nn.Linear(2, 2))
    with hr.Checkpointer(folder) as ckpt:
        ckpt.save(0, {"model": wrapped})
        ckpt.restore({"model": plain})
    assert list(bits(plain).values()) == list(bits(wrapped).values())


@on_pair
def test_a_group_takes_tensors_with_any_strides(rank, _folder):
    with hr.Group() as group:
        grid = paddle.full([2, 2], rank + 1.0)
        group.all_reduce(grid[:, 0]).wait()
        assert grid.tolist() == [[3, rank + 1]] * 2
        gathered = paddle.empty([2], "int64")
        group.all_gather_into_tensor(gathered, paddle.to_tensor([rank])).wait()
        assert gathered.tolist() == [0, 1]


@on_pair
def test_ranks_that_cannot_share_memory_are_told_what_they_need(_rank, _folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_SHM", "0")
        with pytest.raises(hr.Error, match="between machines a group needs PyTorch's Gloo"):
            hr.Group()


def whole():
    return paddle.arange(15, dtype="float32").reshape([5, 3])


def spread(placement, ranks=(0, 1), values=whole):
    return dist.shard_tensor(values(), ProcessMesh(list(ranks), ["x"]), [placement])


@on_pair
def test_copy_to_gives_the_pieces_that_paddle_would(rank, _folder):
    layouts = [(Shard(0), (0, 1)), (Shard(1), (1, 0)), (Replicate(), (0, 1)), (Shard(0), (1,))]
    for before in layouts:
        for after in layouts:
            expected = spread(*after)
            task = hr.paddle.copy_to({"w": spread(*before)}, expected.process_mesh, [after[0]])
            result = task.result()["w"]
            assert (result.shape, result.placements) == ([5, 3], expected.placements)
            if rank in after[1]:
                assert result._local_value().tolist() == expected._local_value().tolist()

    mesh = ProcessMesh([0, 1], ["x"])
    terms = dist.auto_parallel.api.dtensor_from_local(whole() * (rank + 1), mesh, [Partial()])
    total = hr.paddle.copy_to(terms, placements=[Replicate()]).result()
    assert total._local_value().equal_all(whole() * 3)
    offloaded = hr.offload(spread(Shard(0))).result()
    assert offloaded.process_mesh.process_ids == [0, 1]
    assert offloaded._local_value().equal_all(spread(Shard(0))._local_value())
    with pytest.raises(hr.UsageError, match="copy_to changes a layout"):
        hr.offload(spread(Shard(0)), out=spread(Shard(1)))
    with pytest.raises(hr.UsageError, match="the tensor is not distributed"):
        hr.paddle.copy_to(whole(), mesh)


@on_pair
def test_distributed_tensors_restore_to_another_layout(_rank, folder):
    with hr.Checkpointer(folder) as ckpt:
        ckpt.save(0, {"rows": spread(Shard(0)), "one": spread(Replicate(), [1])}).wait()
        state = {key: spread(Shard(1), values=lambda: whole() * 0) for key in ("rows", "one")}
        ckpt.restore(state)
        for each in state.values():
            assert each._local_value().equal_all(spread(Shard(1))._local_value())
        assert ckpt.load()["rows"].equal_all(whole())


@on_pair
def test_a_sharded_optimizer_resumes_exactly(_rank, folder):
    dist.init_parallel_env()
    mesh = ProcessMesh([0, 1], ["x"])

    def make(placement, wrap):
        model = nn.Layer()
        model.weight = dist.shard_tensor(
            paddle.create_parameter([4, 6], "float32"), mesh, [placement]
        )
        return {
            "model": model,
            "optim": wrap(paddle.optimizer.AdamW(0.1, parameters=[model.weight])),
        }

    def step(state):
        weight = state["model"].weight
        (weight * weight).backward()
        state["optim"].step()
        state["optim"].clear_grad()
        return weight._local_value().tolist()

    kinds = [
        (Shard(1), lambda optim: optim),
        (Shard(1), dist.shard_optimizer),
        (Replicate(), lambda optim: dist.shard_optimizer(optim, dist.ShardingStage1("x", mesh))),
    ]
    with hr.Checkpointer(folder) as ckpt:
        for number, kind in enumerate(kinds):
            first, second = make(*kind), make(*kind)
            step(first)
            ckpt.save(number, first)
            ckpt.restore(second)
            moments = second["optim"]._accumulators["moment1"].values()
            assert [np.prod(each._local_shape) for each in moments] == [12]
            assert [step(second), step(second)] == [step(first), step(first)]


def save_a_job(rank, folder):
    training.seed(rank)
    state = job(wrap=hr.paddle.DataParallel)
    train(state, range(3))
    with hr.Checkpointer(folder) as ckpt:
        ckpt.save(2, state)
    return bits(state["model"])


def test_one_process_resumes_from_two_with_rank_0s_statistics_and_a_new_stream(pair, tmp_path):
    saved = pair.call(save_a_job, tmp_path)
    assert saved[0]["first.weight"] == saved[1]["first.weight"]
    assert saved[0]["norm._mean"] != saved[1]["norm._mean"]
    draws = []
    for _ in range(2):
        state = job()
        assert hr.Checkpointer(tmp_path).restore(state) == 2
        draws.append(paddle.rand([2]).tolist())
    assert bits(state["model"]) == saved[0]
    assert draws[0] == draws[1]


def outlive_the_other(rank, folder):
    if rank == 1:
        training.run(rank, folder, kill_at=4)
    with pytest.raises(hr.RankError, match="rank 1"):
        training.run(rank, folder)


def test_a_killed_job_resumes_exactly_under_paddles_launcher(pair, tmp_path):
    unbroken = pair.call(training.run, tmp_path / "unbroken")
    with Ranks(2, torchrun_variables) as doomed:
        assert doomed.call(outlive_the_other, tmp_path / "run") == [None, -signal.SIGKILL]

    options = ["--host", "127.0.0.1", "--nproc_per_node", "2", "--log_dir", tmp_path / "logs"]
    command = ["-m", "paddle.distributed.launch", *options, training.__file__, tmp_path / "run"]
    subprocess.run([sys.executable, *command], check=True, timeout=300)
    for rank in range(2):
        last, digest = ast.literal_eval((tmp_path / f"run.{rank}").read_text())
        assert last in {3, 4}
        assert digest == unbroken[rank][1]


def test_a_rank_that_never_comes_is_named(monkeypatch):
    with pytest.raises(hr.UsageError, match="there are no ranks to join"):
        hr.Group()
    for rank in range(2):
        for name, value in torchrun_variables(rank, 2, free_endpoints(1)).items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(hr.RankError, match=f"rank {1 - rank} did not join"):
            hr.Group(timeout=0.1)
