"""A resumed job goes on as if it had never stopped."""

import functools

import pytest
import torch
from support import Job, assert_same, network
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as schedulers

import headrace as hr


def assert_resumes(ckpt, make, advance=Job.train):
    unbroken = make()
    for _ in range(3):
        advance(unbroken)
    ckpt.save(3, unbroken.state)
    for _ in range(4):
        advance(unbroken)

    resumed = make()
    assert ckpt.restore(resumed.state) == 3
    for _ in range(4):
        advance(resumed)
    assert_same(resumed.snapshot(), unbroken.snapshot())


OPTIMIZERS = {
    **{
        name: getattr(optim, name)
        for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD")
    },
    **{name: getattr(optim, name) for name in ("NAdam", "RAdam", "RMSprop", "Rprop")},
    "SGD": functools.partial(optim.SGD, momentum=0.9),
    "LBFGS": functools.partial(optim.LBFGS, max_iter=2, lr=0.01),
    "fused": functools.partial(optim.AdamW, fused=True, amsgrad=True),
    "tensor lr": lambda parameters: optim.AdamW(parameters, lr=torch.tensor(0.01)),
    "named": lambda parameters: optim.AdamW((str(i), p) for i, p in enumerate(parameters)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_stock_optimizer_resumes_exactly(ckpt, optimizer):
    assert_resumes(ckpt, lambda: Job(optimizer=optimizer))


def two_schedulers(o):
    return [schedulers.ConstantLR(o, total_iters=2), schedulers.ExponentialLR(o, 0.9)]


SCHEDULERS = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    "multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.9),
    "step": lambda o: schedulers.StepLR(o, 2),
    "multistep": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "linear": schedulers.LinearLR,
    "polynomial": schedulers.PolynomialLR,
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.001, 0.01, 2, mode="exp_range"),
    "onecycle": lambda o: schedulers.OneCycleLR(o, 0.01, 10),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, mode="max", patience=1),
    "sequential": lambda o: schedulers.SequentialLR(o, two_schedulers(o), [4]),
    "chained": lambda o: schedulers.ChainedScheduler(two_schedulers(o)),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_stock_scheduler_resumes_exactly(ckpt, name):
    def make():
        job = Job(network(16))
        job.state["sched"] = SCHEDULERS[name](job.optim)
        return job

    def advance(job):
        job.train().state["sched"].step(*([job.loss.item()] if name == "plateau" else []))

    assert_resumes(ckpt, make, advance)


class WideMoments(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["moment"] = 0.9 * state.get("moment", 0) + p.grad.float() / 3
            state["note"] = "text"
            p.sub_(state["moment"])


def test_fp32_moments_of_half_precision_parameters_keep_their_bits(ckpt):
    assert_resumes(ckpt, lambda: Job(network().bfloat16(), WideMoments))


def test_fresh_state_takes_the_strides_of_its_parameter(ckpt):
    def advance(job):
        job.optim.zero_grad()
        job.model(torch.randn(2, 4, 8, 8)).square().mean().backward()
        job.optim.step()

    def make():
        return Job(nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last), fused=True)

    assert_resumes(ckpt, make, advance)


def test_sparse_momentum_resumes_exactly(ckpt):
    def advance(job):
        job.optim.zero_grad()
        job.model(torch.randint(20, (5,))).square().sum().backward()
        job.optim.step()

    assert_resumes(ckpt, lambda: Job(nn.Embedding(20, 4, sparse=True), OPTIMIZERS["SGD"]), advance)


def test_a_rollback_fills_moments_in_place_whatever_the_gradients(ckpt):
    job = Job()
    ckpt.save(0, job.state)
    expected = job.train().snapshot()
    ckpt.save(1, job.state)
    moment = job.train(2).optim.state[job.model[0].weight]["exp_avg"]
    assert job.model[0].weight.grad is not None

    ckpt.restore(job.state)
    assert_same(job.snapshot(), expected)
    assert job.optim.state[job.model[0].weight]["exp_avg"] is moment
    ckpt.restore(job.state, step=0)
    assert not job.optim.state


class Pair(nn.Module):
    def __init__(self, order):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(8, 8))

    def forward(self, x):
        return self.b(self.a(x).relu())


def test_moments_follow_their_parameters_name(ckpt):
    saved = Job(Pair("ab")).train(2)
    ckpt.save(0, dict(reversed(saved.state.items())))
    job = Job(Pair("ba"))
    ckpt.restore(dict(reversed(job.state.items())))
    for name, parameter in job.model.named_parameters():
        assert_same(job.optim.state[parameter], saved.optim.state[saved.model.get_parameter(name)])


def test_an_optimizer_alone_is_restored_only_if_its_shapes_prove_the_order(ckpt):
    ckpt.save(0, Job(Pair("ab")).train().state)
    with pytest.raises(hr.MismatchError, match="needs its model"):
        ckpt.restore({"optim": Job(Pair("ba")).optim})

    saved, job = Job(nn.Linear(3, 4)).train(), Job(nn.Linear(3, 4))
    ckpt.save(1, saved.state)
    ckpt.restore({"optim": job.optim})
    assert_same(job.snapshot()[1], saved.snapshot()[1])


def test_group_settings_follow_their_parameters(ckpt):
    def make(order, rates):
        model = Pair("ab")
        groups = [{"params": model.get_submodule(n).parameters(), "lr": rates[n]} for n in order]
        return {"model": model, "optim": optim.AdamW(groups)}

    ckpt.save(0, make("ab", {"a": 0.1, "b": 0.2}))
    state = make("ba", {"a": 1, "b": 1})
    ckpt.restore(state)
    assert [group["lr"] for group in state["optim"].param_groups] == [0.2, 0.1]
    with pytest.raises(hr.MismatchError, match="were in different groups"):
        ckpt.restore(Job(Pair("ab")).state)


def test_another_model_or_optimizer_is_refused_before_any_write(ckpt):
    ckpt.save(0, Job(Pair("ab")).train().state)
    for job, complaint in [
        (Job(Pair("ab"), optim.SGD), "is a SGD, but was saved as a AdamW"),
        (Job(Pair("ac")), r"model\.c\.weight is not in the checkpoint"),
    ]:
        before = job.snapshot()
        with pytest.raises(hr.MismatchError, match=complaint):
            ckpt.restore(job.state)
        assert_same(job.snapshot(), before)


def test_a_new_head_keeps_the_rest_when_not_strict(ckpt):
    saved = Job(Pair("ab")).train()
    ckpt.save(0, saved.state)
    model = Pair("ab")
    model.b = nn.Linear(8, 3)
    job = Job(model)
    with pytest.warns(UserWarning, match=r"model\.b\.weight"):
        ckpt.restore(job.state, strict=False)
    assert_same(model.a.weight, saved.model.a.weight)
    assert [p in job.optim.state for p in model.parameters()] == [True, True, False, False]
    job.train()


def test_names_do_not_depend_on_wrappers(ckpt):
    inner = Pair("ab")
    inner.a = checkpoint_wrapper(torch.compile(inner.a, backend="eager"))
    inner.module = nn.Linear(8, 8)  # the user's own, which must stay
    saved = Job(torch.compile(nn.DataParallel(inner), backend="eager"))
    ckpt.save(0, saved.state)
    plain = Pair(["a", "b", "module"])
    assert list(ckpt.load()["model"]) == list(plain.state_dict())

    plain.b = torch.compile(checkpoint_wrapper(plain.b), backend="eager")
    ckpt.restore(Job(plain).state)
    assert_same(list(plain.parameters()), list(inner.parameters()))


def test_lazy_modules_and_extra_state_are_restored(ckpt):
    class Noted(nn.LazyLinear):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    Noted.cls_to_become = None
    saved, fresh = Noted(3), Noted(3)
    saved(torch.ones(5))
    saved.note = {"seen": torch.arange(4)}
    ckpt.save(0, {"model": saved})
    ckpt.restore({"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())


def test_state_dicts_saved_by_hand_restore_into_their_objects(ckpt):
    saved, job = Job().train(), Job()
    ckpt.save(0, {"model": saved.model.state_dict(), "optim": saved.optim.state_dict()})
    ckpt.restore({"model": job.model, "optim": job.optim})
    assert_same(job.snapshot(), saved.snapshot())


def test_from_pretrained_opens_a_wrapped_model_with_tied_weights(ckpt):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99)
    model = transformers.GPT2LMHeadModel(config)
    state = {"model": torch.compile(nn.DataParallel(model), backend="eager")}
    folder = ckpt.save(0, state, files={"config.json": config.to_json_string()}).result()
    opened = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same(opened.state_dict(), model.state_dict())

    fresh = transformers.GPT2LMHeadModel(config)
    ckpt.restore({"model": fresh})
    assert fresh.lm_head.weight is fresh.transformer.wte.weight
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("stop", [0, 2, 4, 6])
@pytest.mark.parametrize(("workers", "own_generator"), [(0, False), (0, True), (2, False)])
def test_a_shuffled_loader_gives_the_same_batches_and_draws(ckpt, stop, workers, own_generator):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def train(seed, saving):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        loader = stateful.StatefulDataLoader(
            range(8), batch_size=2, shuffle=True, num_workers=workers, generator=generator
        )
        state = {"rng": hr.torch.Rng(), "loader": loader, "seen": []}
        if saving is None:
            ckpt.restore(state)
        if saving and stop == 0:
            ckpt.save(0, state)
        torch.rand(3 if not state["seen"] else 0)
        while len(state["seen"]) < 12:
            for batch in loader:
                state["seen"].append((batch.tolist(), torch.rand(1).item()))
                if saving and len(state["seen"]) == stop:
                    ckpt.save(stop, state)
        return state["seen"]

    unbroken = train(1, saving=False)
    assert train(1, saving=True) == unbroken
    assert train(2, saving=None) == unbroken


def test_state_saved_by_position_is_refused_for_other_shapes_or_another_order(ckpt):
    def by_hand(job):
        return {"model": job.model.state_dict(), "optim": job.optim.state_dict()}

    ckpt.save(0, by_hand(Job(Pair("ab")).train()))
    job = Job(Pair("ba"))
    with pytest.raises(hr.MismatchError, match="changed order"):
        ckpt.restore({"model": job.model, "optim": job.optim})
    ckpt.save(1, by_hand(Job(nn.Linear(4, 4)).train()))
    with pytest.raises(hr.MismatchError, match="another shape"):
        ckpt.restore({"optim": Job(nn.Linear(9, 9)).optim})
    with pytest.warns(UserWarning, match="does not reach the optimizer"):
        ckpt.restore(by_hand(Job(nn.Linear(4, 4))))


def test_moments_are_left_out_with_weights_of_another_dtype(ckpt):
    ckpt.save(0, Job(Pair("ab").bfloat16()).train().state)
    job = Job(Pair("ab"))
    with pytest.warns(UserWarning, match="optim was saved with another shape or dtype"):
        ckpt.restore(job.state, strict=False)
    assert not job.optim.state


@pytest.mark.parametrize("count", [1, 3])
def test_another_number_of_modules_is_a_mismatch(ckpt, count):
    ckpt.save(0, {"members": [{"model": nn.Linear(1, 1)} for _ in range(2)]})
    with pytest.raises(hr.MismatchError, match=f"members has {count} items"):
        ckpt.restore({"members": [{"model": nn.Linear(1, 1)} for _ in range(count)]})


def test_buffers_that_resize_on_load_are_restored(ckpt):
    class Observer(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.scale = nn.Buffer(torch.rand(size))

        def _load_from_state_dict(self, state, prefix, *rest):
            self.scale.resize_(state[prefix + "scale"].shape)
            super()._load_from_state_dict(state, prefix, *rest)

    saved, fresh = nn.Sequential(Observer(5)), nn.Sequential(Observer(1))
    ckpt.save(0, {"model": saved})
    ckpt.restore({"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())


def test_an_optimizer_with_a_layout_of_its_own_resumes(ckpt):
    class Wrapper(optim.Optimizer):
        def __init__(self, parameters):
            self.inner = optim.AdamW(parameters)
            super().__init__(self.inner.param_groups, {})

        def step(self):
            self.inner.step()

        def state_dict(self):
            return {"inner": self.inner.state_dict()}

        def load_state_dict(self, state):
            self.inner.load_state_dict(state["inner"])

    saved, job = Job(optimizer=Wrapper).train(), Job(optimizer=Wrapper)
    ckpt.save(0, saved.state)
    expected = saved.train().model.state_dict()
    ckpt.restore(job.state)
    assert_same(job.train().model.state_dict(), expected)


def test_training_goes_on_after_a_restore_in_inference_mode(ckpt):
    saved, job = Job().train(), Job()
    ckpt.save(0, saved.state)
    expected = saved.train().snapshot()
    with torch.inference_mode():
        ckpt.restore(job.state)
    assert_same(job.train().snapshot(), expected)


def test_a_long_parameter_group_resumes(ckpt):
    def make():
        return Job(nn.ParameterList(torch.randn(1) for _ in range(1100)), OPTIMIZERS["SGD"])

    saved, job = make(), make()
    torch.cat(list(saved.model)).square().sum().backward()
    saved.optim.step()
    ckpt.save(0, saved.state)
    ckpt.restore(job.state)
    assert_same(job.snapshot(), saved.snapshot())


def test_a_plain_data_loader_is_refused_with_the_loaders_that_resume(ckpt):
    with pytest.raises(hr.UsageError, match=r"cannot save data: .* StatefulDataLoader") as raised:
        ckpt.save(1, {"data": torch.utils.data.DataLoader(range(4))})
    assert "register_type" not in str(raised.value)
