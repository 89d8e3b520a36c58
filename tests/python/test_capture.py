"""`hr.torch.capture` on whole models, and on each kind of argument and result."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from capturing import (
    MODELS,
    Branches,
    assert_like_eager,
    batch,
    captured,
    gradients,
    input_for,
    run_random_program,
    scores,
)
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr

BERT_READS_ITS_INPUT = "before Transformers 5, BERT branches on its input, and is refused"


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


@pytest.mark.usefixtures("_slow_streams")
@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_gives_the_bits_of_eager(seed, device):
    assert_like_eager(lambda wrap: run_random_program(seed, device, wrap))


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
