import copy
import functools
import io
import weakref

import pytest
import torch
from offloading import host, layers, moved, noted_copies, pinned_room, real_model  # noqa: F401
from support import assert_same
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import headrace as hr
from headrace.torch._offload import _copies, _host_state

offloaded = functools.partial(hr.torch.offload_optimizer, min_bytes=64)
STATE = 6 * 2 * 65 * 64 * 4  # Adam has this many bytes for `layers`.


def plain(optimizer):
    return optimizer


class Run:
    def __init__(self, device, wrap, make=optim.AdamW, name=None):
        if name is None:
            self.model = model = layers(device)
            self.loss = lambda: model(torch.randn(8, 64, device=device)).square().mean()
        else:
            self.model, self.loss = real_model(name, device)
        self.optimizer = wrap(make(self.model.parameters()))
        self.state = {"model": self.model, "optim": self.optimizer}

    def train(self, steps=3, seed=1):
        torch.manual_seed(seed)
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
        return self

    def snapshot(self):
        packed = self.optimizer.state_dict()
        states = {key: dict(sorted(each.items())) for key, each in packed["state"].items()}
        groups = [dict(sorted(each.items())) for each in packed["param_groups"]]
        weights = [each.detach() for each in self.model.parameters()]
        return copy.deepcopy(
            (weights, {key: states[key] for key in sorted(states, key=str)}, groups)
        )

    def is_on_host(self):
        states = self.optimizer.state.values()
        return all(_host_state.is_offloaded(each["exp_avg"]) for each in states)


def assert_as_plain(scenario):
    assert_same(scenario(offloaded).snapshot(), scenario(plain).snapshot())


def _matrices(kind):
    return lambda parameters: kind([each for each in parameters if each.ndim == 2])


ALGORITHMS = "Adadelta Adafactor Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop"
STOCK = {
    **{name: getattr(optim, name) for name in ALGORITHMS.split()},
    "Adam": functools.partial(optim.Adam, amsgrad=True, foreach=False),
    "foreach": functools.partial(optim.AdamW, foreach=True),
    "fused": functools.partial(optim.AdamW, fused=True),
    "capturable": functools.partial(optim.AdamW, capturable=True),
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "Muon": _matrices(optim.Muon),
}


@pytest.mark.parametrize("name", STOCK)
def test_pytorchs_optimizers_keep_their_bits(device, copies, name):
    if name == "capturable" and device.type == "cpu":
        pytest.skip("needs a device")
    assert_as_plain(lambda wrap: Run(device, wrap, STOCK[name]).train())
    assert moved(copies, "in") > 0


@pytest.mark.parametrize("name", ["shufflenet", "convnext", "llama", "bert"])
def test_real_models_keep_their_bits(device, name):
    large = functools.partial(offloaded, min_bytes=1024)
    runs = [Run(device, wrap, name=name).train().snapshot() for wrap in (large, plain)]
    assert_same(*runs)


def of_timm(name, **options):
    create = pytest.importorskip("timm.optim").create_optimizer_v2
    return lambda parameters: create(list(parameters), name, lr=0.01, **options)


# Adan keeps its step counter in the group.
@pytest.mark.parametrize("name", ["adan", "lion", "madgrad", "adamp", "lars", "adafactor", "mars"])
def test_timms_optimizers_keep_their_bits(device, copies, name):
    assert_as_plain(lambda wrap: Run(device, wrap, of_timm(name)).train())
    assert moved(copies, "in") > 0


class Counting(optim.Optimizer):
    """Keeps counters wherever one can be, and state that is nested, replaced and swapped."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        self.state["steps"] = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            group.setdefault("clock", torch.zeros(())).add_(1)
            rate = 1 / (self.steps + self.state["steps"] + group["steps"] + group["clock"].item())
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(a=torch.ones_like(p), b=p * 2, past=[p * 3])
                state["a"], state["b"] = state["b"], state["a"].add_(p.grad)
                state["past"] = [state["past"][-1] * 0.5, p.grad.clone()]
                p.sub_(state["a"] + state["past"][0], alpha=rate)


class Compiled(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @staticmethod
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def update(p, gradient, first, second):
        p.sub_(first.lerp_(gradient, 0.1) * second.add_(gradient))

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state.setdefault("both", [torch.zeros_like(p), torch.zeros_like(p)])
            self.update(p.detach(), p.grad, *state["both"])


def test_an_optimizer_may_compile_its_update(device):
    assert_as_plain(lambda wrap: Run(device, wrap, Compiled).train())


class Derived(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [Counting, Derived])
def test_counters_advance_once_and_hooks_fire_once(device, kind):
    def scenario(wrap):
        def make(parameters):
            parameters = list(parameters)
            return kind([{"params": parameters[:5]}, {"params": parameters[5:]}])

        run, calls = Run(device, wrap, make), []
        run.optimizer.register_step_pre_hook(
            lambda o, *_: calls.append(len(o.param_groups[1]["params"]))
        )
        run.train()
        assert set(calls) == {7}
        assert len(calls) <= 6
        run.optimizer.state.pop("steps", None)
        return run

    assert_as_plain(scenario)


def test_a_closure_and_the_global_hooks_run_once(device):
    def scenario(wrap):
        run, calls = Run(device, wrap), []

        def closure():
            run.optimizer.zero_grad()
            calls.append(loss := run.loss())
            loss.backward()
            return loss

        with register_optimizer_step_post_hook(lambda *_: calls.append("hook")):
            assert run.optimizer.step(closure) is calls[0]
            assert run.optimizer.step(closure=closure) is calls[2]
        assert calls[1::2] == ["hook"] * 2
        return run

    assert_as_plain(scenario)


class Normalizing(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for g in self.param_groups for p in g["params"]], 100.0)
        return super().step(closure)


class NormalizingLate(optim.Adam):
    def step(self, closure=None):
        parameters = [p for g in self.param_groups for p in g["params"]]
        if (count := self.state[parameters[0]].get("step", 0)) > 1000 and count % 50 == 0:
            nn.utils.clip_grad_norm_(parameters, 1e-3)
        return super().step(closure)


class Adapting(optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["total"] = sum(p.grad.abs().sum().item() for p in group["params"])
        return super().step(closure)


class Twice(optim.SGD):
    def step(self, closure):
        closure()
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: optim.LBFGS, "LBFGS"),
        (lambda: Normalizing, "Normalizing: a parameter's update depends on the other"),
        (lambda: NormalizingLate, "Late: a parameter's update depends on the other"),
        (lambda: Adapting, "Adapting: it keeps a value that depends on all"),
        (lambda: Twice, "closure more than once"),
        (lambda: of_timm("lamb"), "Lamb"),
        (lambda: of_timm("lookahead_adam"), "offload the inner one"),
        (lambda: functools.partial(optim.Adam, differentiable=True), "differentiable"),
    ],
)
def test_an_optimizer_that_couples_parameters_is_refused(device, make, reason):
    optimizer = make()(layers(device).parameters())
    state = torch.get_rng_state()
    with pytest.raises(hr.UsageError, match=reason):
        offloaded(optimizer)
    assert torch.equal(torch.get_rng_state(), state)
    assert "step" not in vars(optimizer)


def test_lamb_works_without_its_global_norm(device):
    assert_as_plain(lambda wrap: Run(device, wrap, of_timm("lamb", max_grad_norm=None)).train())


def test_an_optimizer_that_cannot_be_tried_needs_the_users_word(device):
    class Picky(optim.AdamW):
        def step(self, closure=None):
            assert all(len(p) == 64 for group in self.param_groups for p in group["params"])
            return super().step(closure)

    with pytest.raises(hr.UsageError, match="pass check=False"):
        Run(device, offloaded, Picky).train()
    unchecked = Run(device, functools.partial(offloaded, check=False), Picky)
    assert_same(unchecked.train().snapshot(), Run(device, plain, Picky).train().snapshot())


def test_groups_and_gradients_may_come_and_go(device):
    def scenario(wrap):
        run = Run(device, wrap, lambda parameters: optim.AdamW(list(parameters)[:6])).train(2)
        run.optimizer.add_param_group({"params": list(run.model.parameters())[6:], "lr": 0.1})
        for frozen in (0, 4, 1):
            run.model.requires_grad_(True)[frozen].requires_grad_(False)
            run.train(2)
        run.optimizer.zero_grad()
        run.optimizer.step()
        return run

    assert_as_plain(scenario)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_and_a_scaler(device, fused, scheduler_first):
    def scenario(wrap):
        run = Run(
            device, plain if scheduler_first else wrap, functools.partial(optim.AdamW, fused=fused)
        )
        scheduler = optim.lr_scheduler.OneCycleLR(run.optimizer, 0.01, total_steps=10)
        optimizer, scaler = wrap(run.optimizer), torch.amp.GradScaler(device.type)
        for factor in (1, 1, float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(run.loss() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        assert scaler.get_scale() == 2**15
        return run

    assert_as_plain(scenario)


def test_the_device_never_has_the_whole_state(device):
    most = []

    class Measuring(optim.AdamW):
        def _init_group(self, *args):
            result = super()._init_group(*args)
            moments = [each["exp_avg"] for each in self.state.values()]
            made.extend(
                weakref.ref(t.untyped_storage()) for t in moments if not _host_state.is_offloaded(t)
            )
            alive = [
                (each.data_ptr(), each.nbytes())
                for each in (ref() for ref in made)
                if each is not None
            ]
            most.append(
                256 * len({at for begin, size in alive for at in range(begin, begin + size, 256)})
            )
            return result

    made = []
    run = Run(device, functools.partial(offloaded, check=False), Measuring).train()
    assert max(most) <= STATE / 3
    assert run.is_on_host()


def test_a_step_fetches_the_next_ones_first_pieces(device, copies):
    run = Run(device, functools.partial(offloaded, buffer_bytes=STATE // 2)).train(2)
    assert STATE / 3 <= moved(copies, "in") - STATE <= STATE / 2
    copies.clear()
    run.train(1)
    assert moved(copies, "in") == moved(copies, "out") == STATE


def test_the_state_may_be_changed_between_steps(device):
    def scenario(wrap):
        run = Run(device, wrap).train()
        first, second = (run.optimizer.state[p] for p in list(run.model.parameters())[:2])
        first["exp_avg"].data.zero_()
        run.train(1)
        second["exp_avg"] = torch.ones_like(second["exp_avg"])
        run.train(1)
        del run.optimizer.state[run.model[0][0].weight]
        return run.train(2)

    assert_as_plain(scenario)


@pytest.mark.parametrize("by_items", [False, True])
def test_state_that_a_loop_moves_to_the_device_leaves_at_once(device, by_items):
    run = Run(device, offloaded).train()
    state, on_device = run.optimizer.state, []
    for own in (each for _, each in state.items()) if by_items else state.values():
        assert not any(each() for each in on_device)
        own["exp_avg"] = own["exp_avg"].to(device, copy=True)
        on_device.append(weakref.ref(own["exp_avg"].untyped_storage()))
    assert_same(run.train().snapshot(), Run(device, plain).train().train().snapshot())


def test_a_loop_may_replace_each_parameters_whole_state(device):
    run = Run(device, offloaded).train()
    state, on_device = run.optimizer.state, []
    for parameter, own in state.items():
        assert not any(each() for each in on_device)
        state[parameter] = own | {"exp_avg": own["exp_avg"].to(device, copy=True)}
        on_device.append(weakref.ref(state[parameter]["exp_avg"].untyped_storage()))


@pytest.mark.parametrize("second", [plain, offloaded])
@pytest.mark.parametrize("first", [plain, offloaded])
def test_a_state_dict_goes_through_torch_save(device, first, second):
    run, file = Run(device, first).train(), io.BytesIO()
    torch.save([run.model.state_dict(), run.optimizer.state_dict()], file)
    resumed = Run(device, second).train(1)
    weights, moments = torch.load(io.BytesIO(file.getvalue()))
    resumed.model.load_state_dict(weights)
    resumed.optimizer.load_state_dict(moments)
    assert resumed.is_on_host() == (second is offloaded)
    assert_same(resumed.train().snapshot(), Run(device, plain).train().train().snapshot())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_loaded_state_is_cast_as_pytorch_casts_it(device):
    def scenario(wrap):
        packed, run = Run(device, plain).train().optimizer.state_dict(), Run(device, plain)
        run.model.bfloat16()
        wrap(run.optimizer).load_state_dict(packed)
        return run

    assert_as_plain(scenario)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
@pytest.mark.parametrize(
    ("first", "second"), [(offloaded, plain), (offloaded, offloaded), (plain, offloaded)]
)
def test_a_checkpoint_restores_into_either_kind(device, ckpt, first, second, kind, steps_before):
    run = Run(device, first, STOCK[kind]).train()
    ckpt.save(3, run.state)
    run.train(seed=2)
    resumed = Run(device, second, STOCK[kind]).train(steps_before)
    assert ckpt.restore(resumed.state) == 3
    assert resumed.is_on_host() == (second is offloaded)
    assert_same(resumed.train(seed=2).snapshot(), run.snapshot())


def test_a_checkpoint_makes_no_copy_from_the_device(device, ckpt, copies):
    run = Run(device, offloaded).train()
    copies.clear()
    ckpt.save(3, run.state).wait()
    assert not copies
    assert run.is_on_host()


def test_an_optimizer_that_has_state_gives_it_up_at_once(device):
    run = Run(device, plain).train()
    offloaded(run.optimizer)
    assert run.is_on_host()
    assert_same(run.train().snapshot(), Run(device, plain).train().train().snapshot())


def test_an_exhausted_budget_names_the_remedy(device):
    run = Run(device, offloaded)
    with pinned_room(STATE // 2), pytest.raises(hr.OutOfMemoryError, match="set_pinned_budget"):
        run.train(1)
    assert len(run.optimizer.param_groups[0]["params"]) == 12


def test_activations_that_filled_the_budget_make_room_for_the_state(device):
    def scenario(wrap):
        run = Run(device, wrap)
        for _ in range(3):
            with hr.torch.offload_activations(fraction=1, min_bytes=256):
                loss = run.model(torch.ones(512, 64, device=device)).square().mean()
            loss.backward()
            run.optimizer.step()
        return run

    with pinned_room(2 * STATE):
        assert_as_plain(scenario)


@pytest.mark.parametrize("when", ["arriving", "leaving"])
def test_training_may_go_on_after_an_interrupted_step(device, monkeypatch, when):
    run, put = Run(device, offloaded).train(), _host_state.put
    first = run.optimizer.param_groups[0]["params"][0]
    state = run.optimizer.state[first]

    def interrupted(slot, piece):
        put(slot, piece)
        if slot[0] is state and _host_state.is_offloaded(piece) == (when == "leaving"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(_host_state, "put", interrupted)
        run.optimizer.step()
    wanted = {key: each.to("cpu", copy=True) for key, each in run.optimizer.state[first].items()}
    first.requires_grad_(False)
    assert_same(
        {key: each.cpu() for key, each in run.train().optimizer.state[first].items()}, wanted
    )


def test_dropping_the_optimizer_frees_it(device):
    Run(device, plain)  # PyTorch's imports may keep the first optimizer of a process in a cycle.
    run = Run(device, offloaded).train(1)
    optimizer, step = weakref.ref(run.optimizer), run.optimizer.step
    del run
    assert optimizer() is None
    with pytest.raises(hr.UsageError, match="keep a reference"):
        step()


def test_leaving_out_the_wait_for_a_piece_changes_the_result(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("a device's copies cannot be made to lag")
    monkeypatch.setattr(_copies.Copy, "join", lambda _: None)
    with pytest.raises(AssertionError):
        assert_as_plain(lambda wrap: Run(device, wrap).train(10))


def test_no_state_moves_on_the_host_by_default(copies, monkeypatch):
    monkeypatch.delenv("HEADRACE_REORDER", raising=False)
    assert_as_plain(lambda wrap: Run("cpu", wrap).train())
    assert not copies
