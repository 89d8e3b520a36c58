"""`hr.torch.capture` with gradients, optimizers and schedulers."""

import copy
import gc
import weakref

import pytest
import torch
from capturing import Branches, assert_like_eager, batch, captured, gradients, use_host_graphs
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr
from headrace.torch._capture import _cuda_graph, _function


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Adagrad", "NAdam"])
@pytest.mark.parametrize("scheduler_inside", [False, True])
def test_a_step_follows_its_scheduler_with_no_new_recording(kind, scheduler_inside, device, trials):
    def scenario(wrap):
        model = Branches().to(device)
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, total_steps=9, cycle_momentum=kind != "Adagrad"
        )
        average = torch.zeros_like(model.head.weight)

        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            if scheduler_inside:
                scheduler.step()
            average.lerp_(model.head.weight.detach(), 0.5)
            optimizer.zero_grad()
            return loss

        step, losses = wrap(step, batch(0, device)), []
        for seed in range(4):
            losses.append(step(batch(seed, device)))
            if not scheduler_inside:
                scheduler.step()
        return losses, dict(model.state_dict()), optimizer.state_dict(), average, gradients(model)

    assert_like_eager(scenario)
    assert len(trials) == 2


def test_a_step_with_autocast_and_a_gradient_scaler(device):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler(device, growth_interval=2)

        def step(x):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            return loss

        step = wrap(step, batch(0, device))
        return [step(batch(i, device)) for i in range(5)], model[0].weight, scaler.get_scale()

    assert_like_eager(scenario)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_add_up_and_those_that_the_caller_keeps_are_not_overwritten(set_to_none, device):
    def scenario(wrap):
        model, kept = Branches().to(device), []
        backward = wrap(lambda x: model(x).square().mean().backward(), batch(0, device))
        for seed in range(9):
            backward(batch(seed, device))
            if seed % 2:
                kept.append(model.head.weight.grad[0])
                model.zero_grad(set_to_none)
        return kept, gradients(model)

    assert_like_eager(scenario)


def test_a_gradient_whose_storage_is_held_is_not_overwritten(device):
    def scenario(wrap):
        model, held = nn.Linear(8, 8).to(device), []
        backward = wrap(lambda x: model(x).square().mean().backward(), batch(0, device))
        for seed in range(3):
            backward(batch(seed, device))
            held.append(model.weight.grad.untyped_storage())  # A task holds no more than this.
            model.zero_grad()
        return [torch.empty(0, device=device).set_(each) for each in held]

    assert_like_eager(scenario)


def test_a_result_has_its_gradients(device):
    class TwoHeads(Branches):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(8, 2)

        def forward(self, x):
            return {"main": super().forward(x), "other": self.other(x), "best": x.argmax()}

    def scenario(wrap):
        model, found = TwoHeads().to(device), []
        model.head.bias.register_hook(lambda gradient: gradient * 2)
        forward = wrap(model, batch(0, device).requires_grad_())
        for seed, head in enumerate(["main", "other", "main"]):
            model.zero_grad()
            inputs = [batch(seed + i, device).requires_grad_() for i in range(2)]
            outputs = [forward(x) for x in inputs]
            for each in outputs:
                each[head].square().sum().backward()
            if head == "other":  # A parameter with a hook gets zeros where it would get nothing.
                model.head.bias.grad = None
            found.append((outputs, [x.grad for x in inputs], gradients(model)))
        return found, dict(model.state_dict())

    assert_like_eager(scenario)


def test_a_forward_pass_that_clears_the_gradients(device):
    def scenario(wrap):
        model = nn.Linear(8, 8).to(device)
        forward = wrap(lambda x: model.zero_grad() or model(x).square().sum(), batch(0, device))
        for seed in range(3):
            forward(batch(seed, device)).backward()
        return gradients(model)

    assert_like_eager(scenario)


@pytest.mark.parametrize("inside", [False, True])
def test_steady_training_keeps_its_graphs_and_copies_no_gradient(inside, device, monkeypatch):
    model, made, make = Branches().to(device), [], _cuda_graph.CudaGraph
    monkeypatch.setattr(_cuda_graph, "CudaGraph", lambda *args: made.append(1) or make(*args))
    forward = model if inside else captured(model, batch(0, device))

    def step(x):
        model.zero_grad()
        (loss := forward(x).sum()).backward()
        return loss

    step, addresses, losses = captured(step, batch(0, device)) if inside else step, [], []
    gc.disable()  # A cycle must not keep a gradient in use.
    try:
        for seed in range(5):
            losses.append(step(batch(seed, device)))
            addresses.append(model.head.weight.grad.data_ptr())
    finally:
        gc.enable()
    # A whole step is captured again at its second call, which is the first to find gradients.
    assert not made or (len(made), len(set(addresses[1:]))) == (2, 1)


def test_compiled_scripted_and_captured_parts_and_checkpointing_around_it(device):
    def scenario(wrap):
        first, second = Branches().to(device), getattr(torch.jit, "script", copy.copy)(nn.Dropout())
        inner, outer = wrap(first, batch(0, device)), torch.compile(torch.sin, backend="eager")
        fn, results = wrap(lambda x: outer(second(inner(x))), batch(0, device)), []
        for seed in range(2):
            results.append(fn(batch(seed, device)))
            checkpoint(fn, batch(seed, device), use_reentrant=False).sum().backward()
            second.eval()
        return results, gradients(first)

    assert_like_eager(scenario)


def test_a_compiled_part_runs_uncompiled_in_calls_without_a_graph_too(device):
    class OwnSGD(torch.optim.SGD):
        """The first call runs the function itself, to see what this class changes."""

    torch.compiler.reset()
    compilations, model = [], Branches().to(device)
    compiled = torch.compile(model, backend=lambda graph, _: compilations.append(graph) or graph)

    def step(x):
        optimizer.zero_grad()
        compiled(x).sum().backward()
        optimizer.step()

    for optimizer in (kind(model.parameters(), lr=0.01) for kind in (torch.optim.SGD, OwnSGD)):  # noqa: B007
        fast = hr.torch.capture(step, batch(0, device))
        for seed in range(6):
            fast(batch(seed, device))
        with torch.autograd.graph.save_on_cpu():
            fast(batch(0, device))
    assert not compilations
    compiled(batch(0, device))
    assert compilations


def test_autograd_notices_a_weight_that_changed_before_backward(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
    result = captured(model, batch(0, device))(batch(1, device))
    nn.init.zeros_(model[1].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


class HandWritten(torch.optim.Optimizer):
    """Its step needs `no_grad` around it, and has one more effect."""

    def __init__(self, parameters, effect):
        super().__init__(parameters, {})
        self.effect, self.count = effect, 0

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad, alpha=0.1)
        return self.effect(self, each)


STEP_EFFECTS = {
    "nothing": lambda *_: None,
    "a count": lambda optimizer, _: setattr(optimizer, "count", optimizer.count + 1),
    "new memory": lambda _, parameter: setattr(parameter, "data", parameter * 0.5),
    "returns a value": lambda _, parameter: parameter.norm(),
    "replaces a gradient": lambda optimizer, _: optimizer.zero_grad(),
}


@pytest.mark.parametrize("effect", STEP_EFFECTS)
def test_the_function_sees_what_an_optimizers_step_does(effect, device, recwarn):
    def scenario(wrap):
        model = nn.Linear(8, 8, bias=False).to(device)
        optimizer = HandWritten(model.parameters(), STEP_EFFECTS[effect])

        def step(x):
            for _ in range(2):
                model(x).square().mean().backward()
                with torch.no_grad():
                    returned = optimizer.step()
            optimizer.zero_grad()
            return model(x).detach(), optimizer.count, returned

        step = wrap(step, batch(0, device))
        return [step(batch(seed, device)) for seed in range(3)]

    assert_like_eager(scenario)
    warned = [each for each in recwarn if f"HandWritten.step {effect}" in str(each.message)]
    assert len(warned) == effect.startswith("re")


def test_the_function_sees_the_state_that_the_first_step_makes(device):
    def scenario(wrap):
        model = nn.Linear(8, 8).to(device)
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            model(x).sum().backward()
            optimizer.step()
            return [each["exp_avg"].norm() for each in optimizer.state.values()]

        step = wrap(step, batch(0, device))
        return [step(batch(seed, device)) for seed in range(4)]

    assert_like_eager(scenario)


def test_a_rate_that_the_function_sets_is_followed(device):
    def scenario(wrap):
        model = nn.Linear(8, 8).to(device)
        optimizer = torch.optim.SGD(model.parameters())

        def step(x, rate):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        step = wrap(step, x := batch(0, device), 0.1)
        for rate in (0.1, 0.1, 0.5, 0.5, 0.1, 0.5):
            step(x, rate)
        return model.weight

    assert_like_eager(scenario)


@pytest.mark.parametrize("mode", ["auto", "fenced"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_save_between_replays_holds_its_step(run, mode, by_hand, device):
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        if by_hand:
            model[0].weight.detach().sub_(model[0].weight.grad)
        optimizer.step()

    step, expected = captured(step, batch(0, device, (4, 256))), {}
    with hr.Checkpointer(run, snapshot=mode) as ckpt:
        for number in range(3):
            step(batch(number, device, (4, 256)))
            expected[number] = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}
            ckpt.save(number, {"model": model, "optim": optimizer})
        step(batch(3, device, (4, 256)))
    for number, state in expected.items():
        assert_same(dict(ckpt.load(number)["model"]), state)


def test_a_backward_pass_finds_a_parameter_that_has_moved(device):
    def scenario(wrap):
        model, x = nn.LayerNorm(8).to(device), batch(0, device).requires_grad_()
        forward, found, old = wrap(model, x), [], []
        for index in range(3):
            loss = forward(x).square().sum()
            if index == 2:
                old.append(model.weight.data)
                model.weight.data = model.weight.data.clone()
                old[0].zero_()
            found.append(torch.autograd.grad(loss, x)[0].clone())
        return found

    assert_like_eager(scenario)


def test_a_step_that_starts_to_move_a_parameter_is_followed(device):
    def scenario(wrap):
        model, calls = nn.Linear(8, 8, bias=False).to(device), []

        def move_later(_, parameter):
            if len(calls) > 2:
                calls.append(parameter.data)
                parameter.data = parameter * 0.5

        optimizer = HandWritten(model.parameters(), move_later)

        def step(x):
            model(x).square().mean().backward()
            with torch.no_grad():
                optimizer.step()
            optimizer.zero_grad()
            return model(x).detach()

        step = wrap(step, batch(0, device))
        return [calls.append(None) or step(batch(seed, device)) for seed in range(5)]

    assert_like_eager(scenario)


@pytest.mark.parametrize(
    ("effect", "words"), [("a count", "changed optimizer.count"), ("returns a value", "returned")]
)
def test_a_step_that_starts_to_have_an_effect_gives_no_stale_result(effect, words, device):
    model, x = nn.Linear(8, 8, bias=False).to(device), batch(0, device)
    optimizer = HandWritten(model.parameters(), STEP_EFFECTS["nothing"])

    def step(x):
        model(x).sum().backward()
        with torch.no_grad():
            returned = optimizer.step()
        optimizer.zero_grad()
        return optimizer.count, returned

    step = captured(step, x)
    assert [step(x) for _ in range(3)] == [(0, None)] * 3
    optimizer.effect = STEP_EFFECTS[effect]
    with pytest.raises(hr.UsageError, match=words):
        step(x)


def test_no_graph_keeps_its_memory_during_a_recording(monkeypatch):
    use_host_graphs(monkeypatch)
    graphs, alive, make = weakref.WeakSet(), [], _cuda_graph.CudaGraph
    monkeypatch.setattr(_cuda_graph, "CudaGraph", lambda *a: graphs.add(g := make(*a)) or g)
    trial = _function.Trial
    monkeypatch.setattr(_function, "Trial", lambda *a: alive.append(len(graphs)) or trial(*a))
    model, x = Branches(), batch(0, "cpu")

    def step(x):
        model.zero_grad()
        model(x).sum().backward()

    step = captured(step, x)
    for _ in range(3):  # The second call is the first to find gradients.
        step(x)
    assert (alive, len(graphs)) == ([0, 0, 0], 1)
