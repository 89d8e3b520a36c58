"""`hr.torch.capture`. gpu/test_gpu_capture.py runs the same tests on a GPU."""

import collections
import contextvars
import copy
import dataclasses
import gc
import itertools
import random
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from capturing import MODELS, Branches, batch, input_for, random_program, use_host_graphs
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr
from headrace.torch._capture import _cuda_graph, _function

SCALE = 2.0
BERT_READS_ITS_INPUT = "before Transformers 5, BERT branches on its input, and is refused"


@pytest.fixture(params=["host", "fixed addresses"])
def device(request, monkeypatch):
    if request.param != "host":
        use_host_graphs(monkeypatch)
    return "cpu"


@pytest.fixture
def real_device():
    return "cpu"


@pytest.fixture
def trials(monkeypatch):
    """Gives a list with an item for each recorded call."""
    made, trial = [], _function.Trial
    monkeypatch.setattr(_function, "Trial", lambda *args: made.append(1) or trial(*args))
    return made


def captured(fn, *args, **kwargs):
    return hr.torch.capture(fn, *args, streams=4, **kwargs)


def assert_like_eager(scenario):
    """Runs `scenario(wrap)` with functions that are plain, and that are captured."""

    def outcome(wrap):
        torch.manual_seed(0)
        result = scenario(wrap)
        return result, torch.rand(1), torch.cuda.is_initialized() and torch.rand(1, device="cuda")

    assert_same(outcome(captured), outcome(lambda fn, *_, **__: fn))


def gradients(model):
    return [None if each.grad is None else each.grad.clone() for each in model.parameters()]


def scores(output):
    return getattr(output, "logits", output)


@pytest.mark.usefixtures("_slow_streams")
@pytest.mark.parametrize("name", MODELS)
def test_an_unchanged_model_gives_the_bits_of_eager(name, real_device):
    if name == "bert":
        pytest.importorskip("transformers", "5", BERT_READS_ITS_INPUT)
    original = MODELS[name]().to(real_device)
    inputs = [input_for(original, seed, real_device) for seed in range(3)]

    def scenario(wrap):
        model = copy.deepcopy(original).eval()
        with torch.no_grad():
            forward = wrap(model, inputs[0])
            outputs = [scores(forward(x)) for x in inputs[1:]]
        optimizer = torch.optim.SGD(model.train().parameters(), 0.01, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            loss = scores(model(x)).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        step = wrap(step, inputs[0])
        return outputs, [step(x) for x in inputs[1:]], dict(model.state_dict()), gradients(model)

    assert_like_eager(scenario)


def run_random_program(seed, device, wrap):
    program, weight, state = random_program(seed, device)
    program = wrap(program, batch(0, device, (6, 6)), batch(1, device, (6, 6)))
    inputs = [[batch(2 * i + j, device, (6, 6)) for j in (2, 3)] for i in range(2)]
    return [program(*each) for each in inputs], inputs, weight, weight.grad, state


@pytest.mark.usefixtures("_slow_streams")
@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_gives_the_bits_of_eager(seed, device):
    assert_like_eager(lambda wrap: run_random_program(seed, device, wrap))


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

    step, addresses, losses = captured(step, batch(0, device)) if inside else step, set(), []
    gc.disable()  # A cycle must not keep a gradient in use.
    try:
        for seed in range(5):
            losses.append(step(batch(seed, device)))
            addresses.add(model.head.weight.grad.data_ptr())
    finally:
        gc.enable()
    assert not made or (len(made), len(addresses)) == (1 if inside else 2, 1)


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


def test_autograd_notices_a_weight_that_changed_before_backward(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
    result = captured(model, batch(0, device))(batch(1, device))
    nn.init.zeros_(model[1].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def _set_global(_model, _options):
    globals()["SCALE"] += 1


CHANGES = {
    "training": lambda model, _: model.train(),
    "an attribute": lambda model, _: setattr(model.branches[0][1], "eps", 0.5),
    "a parameter": lambda m, _: setattr(m.head, "bias", nn.Parameter(m.head.bias + 1)),
    "its data": lambda model, _: setattr(model.head.bias, "data", model.head.bias + 1),
    "its values": lambda model, _: model.head.bias.add_(1),
    "a layer": lambda model, _: model.branches[1].append(nn.Tanh()),
    "a hook": lambda model, _: model.head.register_forward_hook(lambda _m, _x, y: y + 1),
    "forward": lambda model, _: setattr(model.dropout, "forward", torch.neg),
    "a global": _set_global,
    "an item": lambda _, options: options.table["shift"].insert(0, 5),
    "an array": lambda _, options: options.array.fill(3),
    "a computed name": lambda _, options: setattr(options, "factor1", 7),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_followed(change, device, monkeypatch):
    def scenario(wrap):
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        model, which = Branches().to(device).eval(), 1
        options = types.SimpleNamespace(table={"shift": [1]}, array=np.ones(1), factor1=2)

        def fn(x):
            shift = options.table["shift"][0] + float(options.array[0])
            return model(x) * SCALE * getattr(options, f"factor{which}") + shift

        with torch.no_grad():
            fn = wrap(fn, x := batch(0, device))
            before = fn(x)
            CHANGES[change](model, options)
            after = fn(x)
            assert not torch.equal(after, before)
            return before, after, fn(x)

    assert_like_eager(scenario)


class Options:
    def __init__(self):
        self.alpha = 1


def _by_key(options):
    terms = {"alpha": torch.sin}
    return lambda x: sum(getattr(options, name) * term(x) for name, term in terms.items())


INDIRECT_READS = {
    "a key": _by_key,
    "vars": lambda options: lambda x: torch.add(x, x, **vars(options)),
    "a reference": lambda options: lambda x, found=weakref.ref(options): x * found().alpha,  # noqa: B008
    "a proxy": lambda options: lambda x, found=weakref.proxy(options): x * found.alpha,  # noqa: B008
}


@pytest.mark.parametrize("way", INDIRECT_READS)
def test_an_attribute_that_is_read_indirectly_is_followed(way, real_device):
    plain = INDIRECT_READS[way](options := Options())
    fn = captured(plain, x := batch(0, real_device))
    options.alpha = 3
    assert_same(fn(x), plain(x))


def test_values_of_a_thread_and_of_a_context_are_followed(real_device):
    local, variable = threading.local(), contextvars.ContextVar("shift", default=0)
    fn = captured(lambda x: x * getattr(local, "k", 1) + variable.get(), x := batch(0, real_device))
    for local.k in (2, 3):
        assert_same(fn(x), x * local.k)
    variable.set(5)
    assert_same(fn(x), x * 3 + 5)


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


def test_arguments_and_modes_choose_among_recordings(device, trials):
    def scenario(wrap):
        model = nn.Linear(8, 8).to(device)
        fn = wrap(lambda x, scale=1: model(x) * scale, x := batch(0, device))
        results = []
        for _ in range(2):
            results += [fn(x), fn(x, 2), fn(x, scale=-0.0), fn(x[:1]), fn(x.transpose(2, 3))]
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    results.append(fn(x))
            with torch.autocast(device, torch.bfloat16):
                results.append(fn(x))
            counts.append(len(trials))
        return results, [each.requires_grad for each in results]

    counts = []
    assert_like_eager(scenario)
    assert counts[0] == counts[1]


def test_an_attribute_that_the_function_does_not_name_may_change(real_device, trials):
    class Trainer:
        def __init__(self):
            self.model, self.history = MODELS["llama"]().to(real_device), []
            self.global_step = 0

        def predict(self, x):
            return self.model(x).logits

    trainer = Trainer()
    predict = captured(trainer.predict, x := input_for(trainer.model, 0, real_device))
    for trainer.global_step in range(3):
        trainer.history.append(predict(x))
    assert len(trials) == 2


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


def test_a_value_that_always_changes_ends_in_plain_calls_and_a_warning(device, trials):
    fn = captured(lambda x, n: x * n, x := batch(0, device), 0)
    with pytest.warns(UserWarning, match="argument 1 changes too often"):
        results = [fn(x, n) for n in range(30)]
    assert_same(results, [x * n for n in range(30)])
    assert len(trials) < 30


def test_what_the_first_call_makes_comes_from_the_first_real_call(device, trials):
    class Centred(nn.Module):
        mean = None

        def forward(self, x):
            if self.mean is None:
                self.mean = x.mean()
            return x - self.mean

    def scenario(wrap):
        fn = wrap(Centred(), batch(9, device))
        return [fn(batch(seed, device)) for seed in range(4)]

    assert_like_eager(scenario)
    assert len(trials) == 8


def test_a_lazy_module_has_to_run_first(real_device):
    model, x = nn.Sequential(nn.LazyLinear(3, device=real_device)), batch(0, real_device)
    with pytest.raises(hr.UsageError, match="a lazy module; call that module once first"):
        captured(model, x)
    assert_same(model(x), captured(model, x)(x))


def test_a_new_object_is_not_taken_for_an_earlier_one(real_device):
    inputs = [batch(seed, real_device) for seed in range(14)]
    fn = captured(lambda given: given["x"] * 2, collections.UserDict(x=inputs[0]))
    with pytest.warns(UserWarning, match="argument 0, a UserDict, changes too often.*plain dict"):
        results = [fn(collections.UserDict(x=x)) for x in inputs]
    assert_same(results, [x * 2 for x in inputs])


def test_nested_inputs_and_outputs(device):
    @dataclasses.dataclass
    class Output:
        total: torch.Tensor
        rest: dict

    def fn(pair, *, named):
        total = pair[0] + named["x"] + torch.tensor([1.0], device=device)
        return Output(total, {"top": total.max(0), "same": total, "view": pair[1][0], "n": None})

    x, y, z = (batch(seed, device) for seed in range(3))
    result = captured(fn, [x, y], named={"x": z})([z, x], named={"x": y})
    assert_same(vars(result), vars(fn([z, x], named={"x": y})))
    assert result.rest["same"] is result.total
    assert result.rest["view"].data_ptr() == x.data_ptr()


def test_a_transformers_output_has_its_own_cache(device):
    model = MODELS["llama"]().to(device).eval()
    inputs = [input_for(model, seed, device) for seed in range(2)]
    with torch.inference_mode():
        fn = captured(model, input_ids=inputs[0])
        for got, x in zip([fn(input_ids=x) for x in inputs], inputs, strict=True):
            wanted = model(input_ids=x)
            assert type(got) is type(wanted)
            assert_same(got[0], wanted.logits)
            assert_same(got.past_key_values.layers[1].keys, wanted.past_key_values.layers[1].keys)


def test_a_transformer_follows_its_mask(real_device):
    pytest.importorskip("transformers", "5", BERT_READS_ITS_INPUT)
    model = MODELS["bert"]().to(real_device).eval()
    x = input_for(model, 0, real_device)
    with torch.no_grad():
        fn = captured(model, x, attention_mask=(mask := torch.ones_like(x)))
        mask[0, 5:] = 0
        assert_same(fn(x, attention_mask=mask).logits, model(x, attention_mask=mask).logits)


def test_arguments_that_share_memory(device):
    def scenario(wrap):
        state = batch(0, device)
        fn = wrap(lambda a, b: a.add_(1) * b * state, batch(1, device), batch(2, device))
        x = batch(3, device)
        return fn(x, x.view_as(x)), fn(x, x), fn(state, x), fn(x, batch(4, device)), x, state

    assert_like_eager(scenario)


def test_unusual_operators(device):
    def scenario(wrap):
        generator = torch.Generator(device).manual_seed(1)
        lstm = nn.LSTM(8, 8).to(device)

        def fn(x):
            lstm.zero_grad()
            checkpoint(lambda t: lstm(t)[0], x[0], use_reentrant=False).sum().backward()
            noise = torch.randn(8, generator=generator, device=device)
            positions = torch.arange(8)
            grown = torch.add(x, positions.to(device), out=torch.empty(0, device=device))
            turned = torch.complex(x, grown).conj()
            picked = x[..., positions[positions > 5]] if positions.sum() > 0 else None
            return noise, (turned * 2).imag, grown.unsqueeze_(0), picked, x[:0] * 2

        fn = wrap(fn, batch(0, device))
        return [fn(batch(seed, device)) for seed in range(2)], gradients(lstm)

    assert_like_eager(scenario)


def test_results_are_overwritten_only_on_request(device):
    x = batch(0, device)
    fn = captured(torch.sin, x)
    assert_same([fn(x), fn(x + 1)], [x.sin(), (x + 1).sin()])
    fn = captured(torch.sin, x, overwrite=True)
    first, second = fn(x), fn(x + 1)
    assert_same(second, (x + 1).sin())
    is_host = type(fn._calls[0][1].replayers[0]).__name__ == "HostReplayer"
    assert (first.data_ptr() == second.data_ptr()) != is_host


def _refused(model, optimizer, log):
    scales = itertools.chain([1] * 5, itertools.count())

    def with_rate(_):
        optimizer.param_groups[0]["lr"] = 0.5
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1

    def rebind(_):
        model.head.bias.data = model.head.bias.data + 1

    return {
        "reads a tensor's value with aten._local_scalar": lambda x: x if x.sum() > 0 else -x,
        "tolist|copies to the host": lambda x: x.tolist(),
        "numpy|copies to the host": lambda x: x.detach().cpu().numpy(),
        "aten.nonzero.*shape that depends on data": torch.nonzero,
        "aten.index.*shape that depends on data": lambda x: x[x > 0],
        "changes the length of log in each call": lambda x: log.append(x),
        "changes the memory of .* in each call": rebind,
        "a generator of Python": lambda x: x * random.random(),
        "differs between two calls.*aten.mul": lambda x: x * time.perf_counter_ns(),
        "advance the iterator scales": lambda x: x * next(scales),
        "options both before and after a step": with_rate,
        "closure to SGD.step": lambda x: optimizer.step(lambda: x),
        "sets the state of a generator": lambda x: torch.manual_seed(0) and torch.rand_like(x),
        "checkpointing around dropout": lambda x: (
            checkpoint(nn.Dropout(), x.requires_grad_(), use_reentrant=False).sum().backward()
        ),
        "calls copy of headrace": lambda x: hr.copy(x.detach(), x.detach().clone()),
        "no operator of PyTorch has filled": lambda x: torch.empty_like(x) + 1,
        "sparse": lambda x: x.to_sparse(),
    }


@pytest.mark.parametrize("words", _refused(Branches(), None, []))
def test_a_refusal_names_its_cause_and_changes_nothing(words, real_device):
    model, log = Branches().to(real_device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    refused = _refused(model, optimizer, log)[words]

    def step(x):
        result = model(x)
        result.sum().backward()
        optimizer.step()
        return refused(result.detach())

    def state():
        drawn = hr.torch.Rng().state_dict()
        return copy.deepcopy((dict(model.state_dict()), optimizer.state_dict(), drawn, log))

    before = state()
    with pytest.raises(hr.UsageError, match=f"step cannot be captured, since it .*(?:{words})"):
        hr.torch.capture(step, batch(0, real_device))
    assert_same(state(), before)
    assert gradients(model) == [None] * 14
    assert "step" not in vars(optimizer)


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


def test_the_choice_of_streams_changes_no_result(device):
    model, x = Branches().to(device), batch(0, device)
    plain = copy.deepcopy(model)
    with torch.no_grad():
        fn = hr.torch.capture(model, x)
        assert None not in fn.streams
        torch.manual_seed(1)
        got = fn(x), dict(model.state_dict())
        torch.manual_seed(1)
        assert_same(got, (plain(x), dict(plain.state_dict())))


def test_a_model_that_holds_its_captured_function_is_freed(device):
    model = Branches().to(device)
    model.fast = captured(model, batch(0, device))
    model.fast(batch(0, device)).sum().backward()
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert weight() is None
