import gc
import itertools
import json
import pickle
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from branching import Training
from support import assert_same

import headrace as hr
from headrace.torch._graph._warmup import WarmupMode


def trained_plainly(count=20):
    training = Training("cpu")
    return training.train(training.plain_step, count)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.usefixtures("_slow_streams")
def test_a_training_step_is_exactly_the_plain_one(streams, captured):
    expected = trained_plainly()
    training = Training("cpu")
    assert_same(training.train(training.stepper(streams, captured)), expected)


@pytest.mark.usefixtures("_slow_streams")
def test_gradients_add_up_in_the_lists_order_wherever_the_operations_keep_their_results():
    weight, scales = torch.randn(500, requires_grad=True), torch.randn(6, 500)
    kept = {}
    expected = torch.autograd.grad(sum((weight * scale).sum() for scale in scales), weight)[0]
    program = hr.Program(streams=3)
    branches = [
        program.add(lambda i=i: kept.update({i: (weight * scales[i]).sum()})) for i in range(6)
    ]
    last = program.add(
        lambda: torch.autograd.grad(sum(kept[i] for i in range(6)), weight)[0], reads=branches
    )
    for _ in range(10):
        program.run().wait()
        assert torch.equal(last.value, expected)


def test_a_save_between_replays_holds_that_step_and_moves_nothing(ckpt):
    plain = Training("cpu")
    for _ in range(3):
        plain.plain_step()
    training = Training("cpu")
    graph = training.program()[0].capture()
    for step in range(1, 6):
        graph.replay()
        ckpt.save(step, training.state)
    ckpt.wait()
    assert_same(dict(ckpt.load(3)["model"]), dict(plain.model.state_dict()))
    assert all(each["step"] == 3 for each in ckpt.load(3)["optim"]["state"].values())


@pytest.mark.usefixtures("_slow_streams")
def test_overlapping_views_and_our_own_operations_are_ordered():
    whole, copy = np.zeros(8), np.zeros(8)
    halves = [torch.empty(4, dtype=torch.float64) for _ in range(2)]
    program = hr.Program()
    program.add(lambda: whole[:5].__iadd__(1), writes=[whole[:5]])
    program.add(lambda: whole[3:].__imul__(2), writes=whole[3:])
    program.split(whole, halves)
    program.concat(halves[::-1], out=copy)
    program.add(lambda: hr.copy(whole[:1], copy[-1:]), reads=[copy], writes=[whole])
    last = program.copy(torch.empty(8, dtype=torch.float64), whole)
    program.run().wait()
    assert last.value.tolist() == [2, 1, 1, 2, 2, 0, 0, 0]


def test_a_value_may_be_written_and_may_be_a_view_of_what_is_written_later():
    x = torch.ones(4)
    program = hr.Program(streams=4)
    made = program.add(lambda: torch.ones(4))
    before = program.add(lambda: time.sleep(0.02) or made.value.sum(), reads=[made])
    program.add(lambda: time.sleep(0.01) or made.value.mul_(2), writes=[made])
    after = program.add(lambda: made.value.sum(), reads=[made])
    view = program.add(lambda: x[:2], reads=[x])
    again = program.add(lambda: view.value[:1], reads=[view])
    seen = program.add(lambda: time.sleep(0.02) or again.value.item(), reads=[again])
    program.copy(x, torch.zeros(4))
    program.run().wait()
    assert (before.value, after.value, seen.value) == (4, 8, 1)


def test_a_parameter_stands_for_its_gradient_and_an_optimizer_for_its_state():
    weight = torch.zeros(2, requires_grad=True)
    optim = torch.optim.SGD([weight], momentum=0.5)
    weight.grad = torch.ones(2)
    optim.step()
    program = hr.Program(streams=4)
    program.add(lambda: time.sleep(0.02) or (3 * weight).sum().backward(), writes=[weight])
    gradient = program.copy(torch.zeros(2), weight.grad)
    program.add(optim.step, writes=[optim])
    momentum = program.copy(torch.zeros(2), optim.state[weight]["momentum_buffer"])
    program.run().wait()
    assert (gradient.value[0], momentum.value[0]) == (4, 4.5)


def test_branches_run_at_once_and_the_call_does_not_wait():
    together = threading.Barrier(3, timeout=60)
    program = hr.Program(streams=2)
    program.add(together.wait)
    program.add(together.wait)
    task = program.run()
    assert not task.done()
    together.wait()
    task.wait()


def test_a_first_run_sets_up_each_thread_once_and_releases_it_before_the_end():
    # A thread gives up its state when no step is ready for it, so the two chains keep in step.
    local, made, in_step = threading.local(), [], threading.Barrier(2, timeout=60)

    def note():
        in_step.wait()
        if not hasattr(local, "state"):
            local.state = threading.Event()
            made.append(weakref.ref(local.state))

    program = hr.Program(streams=2)
    for chain in [torch.zeros(1), torch.zeros(1)] * 50:
        program.add(note, writes=[chain])
    program.run().wait()
    assert len(made) == 2
    assert not any(state() for state in made)


def test_an_operation_keeps_the_modes_of_its_add():
    weight = torch.ones(2, 2, requires_grad=True)
    program = hr.Program()
    plain = program.add(lambda: weight @ weight)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        narrow = program.add(lambda: weight @ weight)
    with torch.inference_mode():
        inferred = program.add(lambda: weight @ weight)
        program.run().wait()
    assert (plain.value.dtype, plain.value.requires_grad) == (torch.float32, True)
    assert (narrow.value.dtype, narrow.value.requires_grad) == (torch.bfloat16, False)
    assert inferred.value.is_inference()
    assert not plain.value.is_inference()


own_torch = torch.Generator()
DRAWS = {
    "torch": (torch.default_generator, lambda: torch.rand(1).item(), torch.manual_seed),
    "Rng": (hr.torch.Rng(), lambda: torch.rand(1).item(), torch.manual_seed),
    "numpy": (np.random, np.random.rand, np.random.seed),
    "python": (random, random.random, random.seed),
    "own": (own_torch, lambda: torch.rand(1, generator=own_torch).item(), own_torch.manual_seed),
}


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.usefixtures("_slow_streams")
def test_declared_draws_keep_their_order(kind):
    generator, draw, seed = DRAWS[kind]
    program = hr.Program(streams=4)
    operations = [program.add(draw, writes=[generator]) for _ in range(12)]
    seed(3)
    program.run().wait()
    seed(3)
    assert [each.value for each in operations] == [draw() for _ in operations]


@pytest.mark.parametrize("kind", ["torch", "numpy", "python"])
def test_undeclared_draws_are_reported_unless_they_are_ordered(kind):
    draw = DRAWS[kind][1]
    program = hr.Program()
    first = program.add(draw, name="first")
    program.add(draw, reads=[first], name="second")
    program.run().wait()
    program.add(draw, name="stray")
    with pytest.raises(hr.UsageError, match=r"'stray' on .* default random generator.*writes"):
        program.run().wait()


def settled(program):
    """Runs a program of short operations until it has had the chance to take them in order."""
    for _ in range(5):
        program.run().wait()
    return program


LATE_DRAWS = {
    **{kind: DRAWS[kind][1] for kind in ("torch", "numpy", "python")},
    # The second of each pair of normal samples comes from a cache.
    "torch normal": lambda: torch.randn(1),
    "torch double normal": lambda: torch.randn(1, dtype=torch.float64),
    "numpy normal": np.random.randn,
    "python normal": random.gauss,
    # These bring the position in the table back to where it was.
    "torch table": lambda: torch.rand(624),
    "numpy table": lambda: np.random.rand(312),  # noqa: NPY002
    "python table": lambda: random.getrandbits(32 * 624),
}


@pytest.mark.parametrize("kind", LATE_DRAWS)
def test_undeclared_draws_that_begin_in_a_later_run_are_reported(kind):
    program, draws = hr.Program(), []
    for index in range(200):
        program.add(lambda i=index: i in draws and LATE_DRAWS[kind](), name=f"number {index}")
    settled(program)
    draws += [70, 71]
    with pytest.raises(hr.UsageError, match=r"'number 7\d' on .* both use a default random"):
        program.run().wait()


def test_a_replaced_default_generator_of_numpy_is_watched():
    program, before = hr.Program(), np.random.get_bit_generator()
    for _ in range(2):
        program.add(np.random.rand)
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        with pytest.raises(hr.UsageError, match="both use a default random"):
            program.run().wait()
    finally:
        np.random.set_bit_generator(before)


def test_putting_back_a_generators_state_is_no_draw():
    def put_back():
        torch.set_rng_state(torch.get_rng_state())
        random.setstate(random.getstate())
        np.random.set_state(np.random.get_state())  # noqa: NPY002

    program = hr.Program()
    for _ in range(4):
        program.add(put_back)
    torch.randn(1), torch.randn(1), random.gauss()
    settled(program)


@pytest.mark.parametrize("streams", [1, 4])
def test_an_operations_modes_do_not_reach_the_next(streams):
    def modes():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts("cpu")

    autocasts, program, expected = torch.is_autocast_enabled, hr.Program(streams=streams), {}
    contexts = [
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
    ]
    for one, other in itertools.product(contexts, repeat=2):
        with one():
            expected[program.add(modes)] = modes()
            program.add(lambda: torch.set_grad_enabled(not torch.is_grad_enabled()))
        with other():
            expected[program.add(modes)] = modes()
    for _ in range(5):
        program.run().wait()
        assert {operation: operation.value for operation in expected} == expected


def test_backward_follows_the_list_for_nodes_that_no_torch_function_shows():
    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(context, value, index):
            context.index = index
            return value.clone()

        @staticmethod
        def backward(context, gradient):
            order.append(context.index)
            return gradient, None

    weight, kept, order = torch.ones((), requires_grad=True), {}, []
    program = hr.Program(streams=4)
    for index in range(8):
        program.add(lambda i=index: kept.update({i: Logged.apply(weight, i)}), priority=-index)
    program.run().wait()
    torch.stack([kept[index] for index in range(8)]).sum().backward()
    assert order == list(range(8))[::-1]


def test_operations_compute_on_as_many_threads_as_the_caller_has_set():
    program, before = hr.Program(), torch.get_num_threads()
    counts = [program.add(torch.get_num_threads) for _ in range(8)]
    try:
        for count in (3, 1):
            torch.set_num_threads(count)
            program.run().wait()
            assert {each.value for each in counts} == {count}
    finally:
        torch.set_num_threads(before)


def test_short_operations_keep_their_priorities():
    program, order = hr.Program(streams=1), []
    for index in range(100):
        program.add(lambda i=index: order.append(i) or sum(range(100)), priority=-(index == 99))
    settled(program)
    assert order[::100] == [99] * 5


def test_other_threads_run_while_a_short_operations_call_is_awaited():
    source, out, stream = torch.ones(4), torch.zeros(4), hr.Stream("cpu")
    inner, program = hr.Program(streams=1), hr.Program(streams=1)
    begun = threading.Event()
    inner.add(lambda: begun.wait(60), stream=stream)
    program.add(lambda: (hr.copy(out, source, stream=stream), begun.set()))
    seen = program.add(out.sum)
    inner.run()
    program.run().wait()
    assert seen.value == 4


def test_a_failure_is_raised_as_itself_and_skips_only_its_dependants():
    divisor = [0]
    program = hr.Program()
    risky = program.add(lambda: 1 / divisor[0], name="divide")
    dependant = program.add(lambda: risky.value + 1, reads=[risky])
    apart = program.add(lambda: 5)
    task = program.run()
    for kind in (ZeroDivisionError, hr.Error):
        with pytest.raises(kind, match="in 'divide': ZeroDivisionError") as caught:
            task.wait()
    assert type(caught.value.__cause__) is ZeroDivisionError
    assert "divide" in str(pickle.loads(pickle.dumps(caught.value)))
    assert apart.value == 5
    with pytest.raises(hr.UsageError, match="no value"):
        _ = dependant.value
    divisor[0] = 1
    program.run().wait()
    assert dependant.value == 2


def test_what_cannot_be_done_inside_an_operation_raises(ckpt):
    tasks, started = [], threading.Event()
    for words, call in [
        ("its own run", lambda: started.wait() and tasks[0].wait()),
        ("save cannot be called inside", lambda: ckpt.save(1, {"a": 1})),
        ("capture cannot be called inside", hr.Program().capture),
    ]:
        program = hr.Program()
        program.add(call)
        tasks.append(program.run())
        started.set()
        with pytest.raises(hr.UsageError, match=words):
            tasks[-1].wait()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.resize_(1000),
        lambda t: t.resize_(2),
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.set_(torch.ones(4)),
        lambda t: setattr(t, "data", t.double()),
    ],
)
def test_a_tensor_that_was_resized_or_moved_is_an_error(change):
    source, out = torch.ones(4), torch.zeros(4)
    program = hr.Program()
    program.copy(out, source, name="fetch")
    graph = program.capture()
    change(source)
    for start in (graph.replay, program.run):
        with pytest.raises(hr.UsageError, match=r"'fetch'.*resized or moved"):
            start()
    assert not out.any()


def test_a_cycle_through_a_declared_tensor_is_collected():
    weight, program = torch.ones(2, requires_grad=True), hr.Program()
    weight.register_hook(lambda _gradient, _program=program: None)
    program.add(lambda: None, reads=[weight])
    alive = weakref.ref(weight)
    del weight, program
    gc.collect()
    assert alive() is None


def test_a_run_keeps_its_program_alive_and_a_cycle_is_collected():
    class Owner:
        def __init__(self, out):
            self.program = hr.Program()
            self.program.add(lambda: time.sleep(0.05) or out.fill_(len(vars(self))), writes=[out])

    out = torch.zeros(1)
    owner = Owner(out)
    task, alive = owner.program.run(), weakref.ref(owner)
    del owner
    gc.collect()
    task.wait()
    assert out.item() == 1
    gc.collect()
    assert alive() is None


def test_a_run_in_flight_is_finished_at_exit(script):
    code = """
        program = hr.Program()
        program.add(lambda: time.sleep(0.2) or print("finished"))
        program.add(lambda: time.sleep(0.2))
        program.run()
        assert "torch" not in sys.modules
    """
    assert script(code) == "finished\n"


def test_bad_arguments_are_named():
    program, other = hr.Program(), hr.Program()
    foreign = other.add(print)
    for words, call in [
        ("callable", lambda: program.add(3)),
        ("not 'x'", lambda: program.add(print, reads=["x"])),
        ("same program", lambda: program.add(print, reads=[foreign])),
        ("priority", lambda: program.add(print, priority="high")),
        ("expected a stream", lambda: program.add(print, stream=0)),
        ("at most 256", lambda: hr.Program(streams=1000)),
        ("its source is", lambda: program.copy(torch.ones(2), torch.ones(3))),
    ]:
        with pytest.raises(hr.UsageError, match=words):
            call()
    assert "label" not in program.graphviz()


def test_operations_are_on_the_timeline_by_stream(tmp_path):
    program = hr.Program()
    program.add(lambda: None, name="left")
    program.copy(torch.ones(3), torch.zeros(3), name="right")
    with hr.trace(tmp_path / "trace.json"):
        program.run().wait()
    events = json.loads((tmp_path / "trace.json").read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    tracks = {each["name"]: each["tid"] for each in events if each.get("ph") == "X"}
    assert len({tracks["left"], tracks["right"], tracks["program"]}) == 3


def test_a_warmup_puts_back_all_that_it_wrote_and_starts_the_optimizer():
    expected = trained_plainly(3)
    training = Training("cpu")
    training.x.normal_(generator=torch.Generator())
    warmup = WarmupMode()
    with torch.random.fork_rng([]):
        warmup.perform(training.plain_step)
    assert warmup.uses(training.x)
    assert not warmup.accumulating
    assert all(each.grad is None for each in training.model.parameters())
    assert_same(training.train(training.plain_step, 3), expected)


def test_a_warmup_refuses_an_optimizer_whose_first_step_is_special():
    training = Training("cpu")
    training.optim = torch.optim.NAdam(training.model.parameters())
    with pytest.raises(hr.UsageError, match=r"NAdam.*run the program once"):
        WarmupMode().perform(training.plain_step)
    assert not training.optim.state
    training.plain_step()
    WarmupMode().perform(training.plain_step)
    assert all(each["step"] == 1 for each in training.optim.state.values())


def test_a_warmup_keeps_gradients_and_refuses_state_that_runs_hand_on():
    training = Training("cpu")
    training.plain_step()
    gradient = training.model.head.weight.grad
    WarmupMode(training.model.parameters()).perform(training.plain_step)
    assert training.model.head.weight.grad is gradient

    kept = {"sum": torch.zeros(3)}

    def lazily(name):
        return kept[name] if name in kept else kept.setdefault(name, torch.ones(4))

    WarmupMode().perform(lambda: lazily("table") * 2)
    for step in (lambda: lazily("count").add_(1), lambda: kept.update(sum=kept["sum"] + 1)):
        with pytest.raises(hr.UsageError, match="carried into the next"):
            WarmupMode().perform(step)
