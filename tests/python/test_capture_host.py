"""What only the host can show of `capture`: that the tests would notice a missing dependency."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch
from capturing import assert_like_eager, batch, captured, random_program, run_random_program
from support import assert_same

import headrace as hr
from headrace.torch._capture import _function, _program, _replay
from headrace.torch._capture._captured_call import CapturedCall


@pytest.mark.usefixtures("_slow_streams")
@pytest.mark.parametrize("left_out", ["reads", "writes"])
def test_a_result_is_wrong_if_one_dependency_is_left_out(left_out, monkeypatch):
    def scenario(wrap):
        state = torch.zeros(8)

        def fn(x):
            for _ in range(20):
                x = x + 1
            state.copy_(x)
            return state * 2

        fn = wrap(fn, torch.zeros(8))
        return [fn(torch.full((8,), float(i))) for i in range(4)]

    def plan_of(tape, streams, plan=_program.plan_of):
        getattr(tape.kernels[-1 if left_out == "reads" else -2], left_out).clear()
        return plan(tape, streams)

    assert_like_eager(scenario)
    monkeypatch.setattr(_program, "plan_of", plan_of)
    with pytest.raises(AssertionError):
        assert_like_eager(scenario)


@pytest.mark.skipif(not os.environ.get("HEADRACE_SOAK"), reason="needs HEADRACE_SOAK")
@pytest.mark.usefixtures("_slow_streams")
def test_many_random_programs():
    for seed in range(8, 300):
        assert_like_eager(lambda wrap, seed=seed: run_random_program(seed, "cpu", wrap))


@pytest.mark.usefixtures("_slow_streams")  # This keeps short kernels off a single thread.
def test_branches_run_at_once():
    meeting, is_replay = threading.Barrier(2, timeout=20), threading.Event()

    @torch.library.custom_op("headrace_tests::meet", mutates_args=())
    def meet(x: torch.Tensor) -> torch.Tensor:
        if is_replay.is_set():
            meeting.wait()
        return x + 1

    fn = captured(lambda x: meet(x) * meet(-x), torch.zeros(1))
    is_replay.set()
    assert fn(torch.full((1,), 3.0)).item() == -8


def test_a_random_program_has_several_streams():
    program, *_ = random_program(0, "cpu")
    assert captured(program, batch(0, "cpu", (6, 6)), batch(1, "cpu", (6, 6))).streams == [4]


def test_an_extensions_result_may_not_change_its_shape():
    @torch.library.custom_op("headrace_tests::positive", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    fn = captured(lambda x: positive(x) + 1, torch.tensor([1.0, -1.0]))
    with pytest.raises(hr.OperationError, match=r"headrace_tests\.positive.*when it was captured"):
        fn(torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_may_call_it():
    fn, x = captured(lambda x: x.sin() + x.cos(), batch(0, "cpu")), batch(1, "cpu")
    if (child := os.fork()) == 0:
        status = 1
        try:
            assert_same(fn(x), x.sin() + x.cos())
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("is_replay_slower", [False, True])
def test_a_training_step_is_left_to_eager_if_that_is_faster(is_replay_slower, monkeypatch):
    now, replay, steps = [0.0], CapturedCall.__call__, []

    def clock():
        now[0] += 1
        return now[0]

    def replay_in_other_time(call, tensors):
        now[0] += 0.5 if is_replay_slower else -0.5
        return replay(call, tensors)

    def scenario(wrap):
        weight = torch.nn.Parameter(torch.ones(4))
        optim = torch.optim.Adam([weight])

        def step(x):
            optim.zero_grad()
            (weight * x).sin().sum().backward()
            optim.step()

        steps.append(step if wrap is None else wrap(step, torch.ones(4)))
        for index in range(12):
            steps[-1](torch.full((4,), float(index)))
        return weight.detach()

    for module in (_function, _replay):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(CapturedCall, "__call__", replay_in_other_time)
    assert_same(scenario(None), scenario(hr.torch.capture))
    assert steps[-1].streams == ([] if is_replay_slower else [1])


@pytest.mark.parametrize("case", ["a shared weight", "a shortcut", "neither"])
def test_no_timing_chooses_between_ways_that_may_round_differently(case, monkeypatch):
    weight = torch.nn.Parameter(torch.ones(4))

    def fn(x):
        if case == "a shortcut" and not torch.cuda.is_current_stream_capturing() and x.all():
            return weight * 1
        return x * weight * (weight if case == "a shared weight" else 2)

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(_function.Captured, "_is_slower", lambda *_: False)
    assert bool(hr.torch.capture(fn, torch.ones(4)).streams) == (case == "neither")
