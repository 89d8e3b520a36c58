"""What makes `hr.torch.capture` record again, and what does not."""

import collections
import contextvars
import gc
import multiprocessing
import os
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from capturing import (
    MODELS,
    Branches,
    assert_like_eager,
    batch,
    captured,
    input_for,
)
from support import assert_same
from torch import nn

SCALE = 2.0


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


def test_shared_memory_and_the_environment_are_followed(real_device, monkeypatch):
    value, row = multiprocessing.Value("d", 1), multiprocessing.Array("i", 2)
    view = memoryview(bytearray(1))

    def plain(x):
        return x * value.value + row[1] + view[0] + int(os.getenv("A_SHIFT", "0"))

    fn = captured(plain, x := batch(0, real_device))
    for change in (
        lambda: setattr(value, "value", 2),
        lambda: row.__setitem__(1, 3),
        lambda: view.__setitem__(0, 4),
        lambda: monkeypatch.setenv("A_SHIFT", "5"),
    ):
        change()
        assert_same(fn(x), plain(x))


def test_values_of_a_thread_and_of_a_context_are_followed(real_device):
    local, variable = threading.local(), contextvars.ContextVar("shift", default=0)
    fn = captured(lambda x: x * getattr(local, "k", 1) + variable.get(), x := batch(0, real_device))
    for local.k in (2, 3):
        assert_same(fn(x), x * local.k)
    variable.set(5)
    assert_same(fn(x), x * 3 + 5)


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


_collections = 0


def _count_collection(*_):
    global _collections  # noqa: PLW0603
    _collections += 1


def test_a_garbage_collection_is_no_part_of_the_function(real_device, trials):
    model = Branches().to(real_device)

    def fn(x):
        many = [[] for _ in range(10 * gc.get_threshold()[0])]
        return model(x) * len(many)

    gc.callbacks.append(_count_collection)
    try:
        fast = captured(fn, batch(0, real_device))
        for seed in range(3):
            gc.collect(0)
            fast(batch(seed, real_device))
    finally:
        gc.callbacks.remove(_count_collection)
    assert len(trials) == 2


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


def test_a_new_object_is_not_taken_for_an_earlier_one(real_device):
    inputs = [batch(seed, real_device) for seed in range(14)]
    fn = captured(lambda given: given["x"] * 2, collections.UserDict(x=inputs[0]))
    with pytest.warns(UserWarning, match="argument 0, a UserDict, changes too often.*plain dict"):
        results = [fn(collections.UserDict(x=x)) for x in inputs]
    assert_same(results, [x * 2 for x in inputs])
