"""`torch.compile(backend="headrace")` on unchanged models and on random programs."""

import collections
import copy

import pytest
import torch
from capturing import (
    IS_SOAK,
    MODELS,
    assert_like_inductor,
    batch,
    gradients,
    input_for,
    random_program,
    scores,
)
from torch._inductor import config

pytestmark = pytest.mark.usefixtures("_slow_streams")
# Inductor takes up to minutes to compile each of these.
_SOAK = pytest.mark.skipif(not IS_SOAK, reason="needs HEADRACE_SOAK")
CALLS = 6


def assert_replayed(replays, graphs, caplog):
    """Inductor's code runs the first call or two, and one that finds a result still in use."""
    assert [each.message for each in caplog.records if each.name == "headrace.compile"] == []
    counts = collections.Counter(replays).values()
    assert len(counts) == graphs
    assert min(counts) >= CALLS - 3


@pytest.mark.parametrize("name", [pytest.param(name, marks=_SOAK) for name in MODELS])
def test_an_unchanged_model_gives_the_bits_of_inductor(name, device, replays, caplog):
    original = MODELS[name]().to(device)
    inputs = [input_for(original, seed, device) for seed in range(CALLS)]

    def scenario(compiled):
        model = copy.deepcopy(original).eval()
        forward = compiled(model)
        with torch.no_grad():
            outputs = [scores(forward(x)) for x in inputs]
        optimizer = torch.optim.SGD(model.train().parameters(), 0.001, momentum=0.9)
        for x in inputs:
            optimizer.zero_grad()
            outputs.append(scores(forward(x)).square().mean())
            outputs[-1].backward()
            optimizer.step()
        assert all(each.isfinite().all() for each in outputs)
        return outputs, dict(model.state_dict()), gradients(model)

    caplog.set_level("INFO", "headrace.compile")
    assert_like_inductor(scenario, fullgraph=True)
    assert_replayed(replays, 3, caplog)


@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=_SOAK) for i in range(1, 8))])
def test_a_random_program_gives_the_bits_of_inductor(seed, device, replays, caplog):
    def scenario(compiled):
        program, weight, state = random_program(seed, device)
        program = compiled(program)
        inputs = [[batch(2 * i + j, device, (6, 6)) for j in (0, 1)] for i in range(CALLS)]
        return [program(*each) for each in inputs], inputs, weight, weight.grad, state

    caplog.set_level("INFO", "headrace.compile")
    # Inductor's vector code leaves spare lanes undefined, and they can change how `sin` rounds.
    with config.patch({"cpp.simdlen": 1}):
        assert_like_inductor(scenario)
    assert_replayed(replays, 3, caplog)
