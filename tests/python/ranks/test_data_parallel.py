import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from launch import ENGINES, gathered, launch, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr


class Branches(nn.Module):
    """Runs whatever it is told to."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.never = (nn.Linear(16, 16) for _ in range(4))
        self.tied = nn.Linear(16, 16)
        self.tied.weight = self.a.weight
        self.wide = nn.Linear(16, 16, dtype=torch.float64)
        self.table = nn.Embedding(9, 16, padding_idx=0, sparse=True)
        self.conv = nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last)

    def forward(self, run, x):
        return run(self, x)


class Pair:
    """A model under DataParallel, and one that does the work of all ranks by itself."""

    def __init__(self, rank, size, prepare=None, wrap=None):
        self.rank, self.size = rank, size
        self.alone = Branches()
        if prepare:
            prepare(self.alone)
        self.model = hr.torch.DataParallel(copy.deepcopy(self.alone), bucket_bytes=1000)
        self.call = wrap(self.model) if wrap else self.model

    def backward(self, run):
        """`run` takes the model, an input and a rank."""
        batch = torch.randn(self.size, 3, 16)
        self.call(
            lambda m, x: run(m, x, self.rank), batch[self.rank].requires_grad_()
        ).square().mean().backward()
        for rank, x in enumerate(batch):
            (run(self.alone, x.requires_grad_(), rank).square().mean() / self.size).backward()

    def check(self):
        gradients = {name: each.grad for name, each in self.model.module.named_parameters()}
        for name, parameter in self.alone.named_parameters():
            assert (gradients[name] is None) == (parameter.grad is None), name
            if parameter.grad is not None:
                assert gradients[name].layout == parameter.grad.layout, name
                torch.testing.assert_close(
                    gradients[name].to_dense(), parameter.grad.to_dense(), rtol=1e-5, atol=1e-6
                )
        bits = [
            None if each is None else each.to_dense().numpy().tobytes()
            for each in gradients.values()
        ]
        assert all(each == bits for each in gathered(bits))

    def steps(self, run, count=3, set_to_none=True):
        """`run` also takes the step."""
        for step in range(count):
            self.backward(lambda m, x, rank, step=step: run(m, x, rank, step))
            self.check()
            for model in (self.model, self.alone):
                model.zero_grad(set_to_none)


def everything(m, x, *_):
    x = m.conv(m.tied(m.b(m.a(x))).view(3, 4, 2, 2)).flatten(1).repeat(1, 4)
    return m.wide(m.c(x).double()).float()


@on_ranks(1, 2, 3, 5, 8)
def test_gradients_are_views_that_equal_those_of_the_whole_batch(rank, size):
    pair = Pair(rank, size)
    pair.steps(everything)
    pair.steps(everything, set_to_none=False)
    module = pair.model.module
    assert module.conv.weight.grad.stride() == module.conv.weight.stride()
    storages = {
        each.grad.untyped_storage().data_ptr()
        for each in module.parameters()
        if each.grad is not None
    }
    assert 2 < len(storages) < 6  # for 11 gradients


@on_ranks(2, 3, engines=ENGINES)
def test_a_weight_that_only_rank_1_uses_and_only_on_odd_steps(rank, size):
    for set_to_none in (True, False):
        Pair(rank, size).steps(
            lambda m, x, r, step: m.c(m.b(x) if r == 1 and step % 2 else x), 5, set_to_none
        )


@on_ranks(2, backend="gloo")
def test_a_rank_may_use_no_parameter_and_the_back_end_may_be_another(rank, size):
    Pair(rank, size).steps(lambda m, x, r, step: m.a(x) if r == step % 2 else x * 2)


@on_ranks(2, engines=ENGINES)
def test_all_that_was_accumulated_is_averaged(rank, size):
    pair = Pair(rank, size)
    for _ in range(3):
        with pair.model.no_sync():
            pair.backward(lambda m, x, _: m.a(m.c(x)))
        assert len(set(gathered(pair.model.module.a.bias.grad[0].item()))) == size
        pair.backward(lambda m, x, _: m.b(m.c(x)))
        pair.check()  # and with no zero_grad, the next adds to it


@on_ranks(2, engines=ENGINES)
def test_parameters_may_be_unfrozen_frozen_and_cast(rank, size):
    pair = Pair(rank, size, prepare=lambda model: model.b.requires_grad_(False))
    for change in (
        lambda m: m,
        lambda m: m.b.requires_grad_(),
        lambda m: m.c.requires_grad_(False),
    ):
        change(pair.model.module), change(pair.alone)
        pair.steps(everything, 2)
    pair.model.double(), pair.alone.double()
    pair.steps(lambda m, x, *_: m.b(x.double()), 2)


@on_ranks(2)
def test_modules_and_parameters_may_be_replaced_and_gradients_reassigned(rank, size):
    def replace_module(model):
        model.b = copy.deepcopy(model.never)

    def replace_parameter(model):
        model.c.weight = nn.Parameter(model.never.weight.detach().clone())

    def transpose(model):
        model.c.weight.data = model.c.weight.data.t()

    pair = Pair(rank, size)
    for change in (replace_module, replace_parameter, transpose):
        pair.steps(everything, 2)
        change(pair.model.module), change(pair.alone)
    pair.backward(everything)
    assert pair.model.module.c.weight.grad.stride() == (1, 16)
    for each in pair.model.module.c.parameters():
        each.grad.data = each.grad.clone()
    pair.steps(everything, 2)


@on_ranks(2)
def test_a_lazily_conjugated_gradient_is_averaged(rank, _size):
    model = hr.torch.DataParallel(nn.Linear(1, 1, bias=False, dtype=torch.complex64))
    weight = model.module.weight
    for _ in range(2):
        weight.grad = torch.full_like(weight, rank * 2j).conj()
        (weight.real * 3).sum().backward()
        assert weight.grad.item() == 3 - 1j


@on_ranks(1)
def test_a_step_runs_no_python_for_each_parameter(_rank, _size):
    def frames_in_a_step(layers):
        model = hr.torch.DataParallel(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))))
        frames = []
        for _ in range(3):
            frames.clear()
            model.zero_grad()
            sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
            model(torch.ones(2)).sum().backward()
            sys.setprofile(None)
        return sum(each.f_globals["__name__"].startswith("headrace") for each in frames)

    assert 0 < frames_in_a_step(1) == frames_in_a_step(20)


@on_ranks(2, engines=ENGINES)
def test_one_block_in_several_checkpointed_segments(rank, size):
    for reentrant in (True, False):

        def run(m, x, r, step, reentrant=reentrant):
            for _ in range(2 + (r + step) % 2):
                x = checkpoint(lambda x: m.b(m.c(x)), x, use_reentrant=reentrant)
            return x

        Pair(rank, size).steps(run)
        # With no output to watch, only the parameters' hooks tell of the backward pass.
        Pair(rank, size, wrap=lambda model: model.module).steps(run, set_to_none=False)


@on_ranks(3, engines=ENGINES)
def test_sparse_gradients_even_of_a_batch_that_is_all_padding(rank, size):
    def run(m, x, r, step):
        rows = m.table(torch.tensor([1, 1 + step, 5 + r]) * (r != 0)) if (r, step) != (1, 1) else 0
        return m.a(x + rows) + (m.table.weight.sum() if step == 3 and r == 2 else 0)

    Pair(rank, size).steps(run, 5)


@on_ranks(2)
def test_it_can_be_compiled_and_autograd_grad_averages_nothing(rank, size):
    pair = Pair(rank, size, wrap=lambda model: torch.compile(model, backend="aot_eager"))
    if rank == 0:
        torch.autograd.grad(
            pair.model(everything, torch.ones(3, 16)).sum(), pair.model.module.a.weight
        )
    pair.steps(lambda m, x, *_: m.b(m.a(x)), 2)


@on_ranks(2)
def test_training_goes_on_after_a_backward_pass_that_raised(rank, size):
    pair = Pair(rank, size)
    pair.steps(everything, 1)
    x = torch.ones(3, 16, requires_grad=True) * 2
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.model(everything, x).sum().backward()
    pair.steps(everything)


@on_ranks(2)
def test_every_rank_starts_from_rank_0_and_wrapping_again_replaces_the_wrapper(rank, size):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        model(torch.randn(5, 3))
        model.register_buffer("expanded", torch.randn(3).expand(4, 3))
        return model

    model = build(rank)
    hr.torch.DataParallel(model)
    wrapped = hr.torch.DataParallel(model)
    torch.testing.assert_close(model.state_dict(), build(0).state_dict(), rtol=0, atol=0)
    with wrapped.no_sync():
        (model[0].bias.sum() * rank).backward()
    assert model[0].bias.grad[0] == rank
    pickle.dumps(model)
    with pytest.raises(hr.UsageError, match=r"\.module can"):
        copy.deepcopy(wrapped)
    with pytest.raises(hr.RankError, match=r"cannot replicate 'weight'.*F32\[2, 3\]"):
        hr.torch.DataParallel(nn.Linear(3, size + rank))


@on_ranks(2)
def test_two_wrappers_may_share_a_parameter_and_skip_others(rank, size):
    first, second = Branches(), Branches()
    second.c = first.c
    wrappers = [hr.torch.DataParallel(each, bucket_bytes=1000) for each in (first, second)]
    alone = copy.deepcopy([first, second])

    def loss(models, r, step):
        x = torch.full((16,), r + 1.0)
        one = models[0](lambda m, x: m.b(m.c(x)), x)
        return (
            models[1](lambda m, x: m.c(x if r == step % 2 else m.b(x)), one * 3).sum() + one.sum()
        )

    for step in range(3):
        loss(wrappers, rank, step).backward()
        sum(loss(alone, r, step) / size for r in range(size)).backward()
        for ours, theirs in zip((first, second), alone, strict=True):
            torch.testing.assert_close(
                [p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()]
            )
        for each in (first, second, *alone):
            each.zero_grad()


@on_ranks(1)
def test_a_dropped_model_is_freed_and_a_functional_call_passes(_rank, _size):
    model = hr.torch.DataParallel(nn.Linear(2, 2))
    doubled = {name: 2 * each for name, each in model.named_parameters()}
    torch.func.functional_call(model, doubled, torch.ones(2)).sum().backward()
    assert model.module.bias.grad.tolist() == [2, 2]
    weight = weakref.ref(model.module.weight)
    del model, doubled
    gc.collect()
    assert weight() is None


@on_ranks(2)
def test_what_ddp_is_told_to_ignore_stays_each_ranks_own(rank, _size):
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4 + rank, bias=False))
    layers.load = nn.Buffer(torch.tensor(rank))
    ddp = nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(layers, ["1.weight", "load"])
    model = hr.torch.DataParallel(layers)
    reducer, alone = model._reducer, copy.deepcopy(layers)
    for each in (model, alone):
        each(torch.full((4,), rank + 1.0)).sum().backward()
    assert (layers.load, model._reducer) == (rank, reducer)
    assert torch.equal(layers[1].weight.grad, alone[1].weight.grad)
    assert not torch.equal(layers[0].weight.grad, alone[0].weight.grad)


@on_ranks(3)
def test_ranks_that_drift_apart_raise(rank, _size):
    model = hr.torch.DataParallel(nn.Linear(4, 4))
    optim = torch.optim.SGD(model.parameters(), lr=0.1 + (rank == 2))
    model(torch.ones(4)).sum().backward()
    optim.step()
    with pytest.raises(hr.RankError, match="'weight' on rank 2 differs"):
        model(torch.ones(4)).sum().backward()


@on_ranks(2)
def test_a_broadcast_against_the_averaging_names_both(rank, _size):
    model = hr.torch.DataParallel(nn.Linear(4, 4))
    stray = [lambda: dist.broadcast(torch.ones(1), 0), model(torch.ones(4)).sum().backward][rank]
    with pytest.raises(hr.RankError, match=r"rank 0 called broadcast.*rank 1 called all_reduce"):
        stray()


def train(rank, _size, folder, stop):
    model = hr.torch.DataParallel(Branches(), bucket_bytes=1000)
    optim = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optim": optim}
    with hr.Checkpointer(folder / f"run{rank}", distributed=False) as ckpt:
        last = ckpt.restore(state)
        for step in range(0 if last is None else last + 1, stop):
            x = torch.randn(3, 16, generator=torch.Generator().manual_seed(10 * step + rank))
            model(
                everything if (step + rank) % 3 else lambda m, x: m.never(m.a(x)), x
            ).sum().backward()
            optim.step()
            optim.zero_grad()
            ckpt.save(step, state)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_resumed_run_on_three_ranks_sums_as_an_unbroken_one(tmp_path, engine):
    for name, stops in {"unbroken": [6], "resumed": [2, 6]}.items():
        (tmp_path / name).mkdir()
        for stop in stops:
            launch(f"{__name__}:train", 3, tmp_path / name, variables=ENGINES[engine], stop=stop)
    unbroken, resumed = (
        hr.Checkpointer(tmp_path / name / "run1").load()["model"]
        for name in ("unbroken", "resumed")
    )
    assert "a.weight" in resumed
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
