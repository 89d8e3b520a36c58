"""Where device generators go at a restore, with a stand-in for Paddle's devices."""

import paddle
from paddle.base import core

import headrace as hr
from headrace.paddle import _devices, _rng


def test_a_ranks_generator_follows_it_to_its_present_device(ckpt, monkeypatch):
    engine = _rng._plain(core.default_cpu_generator().get_state())[3]

    def set_up(seeds, current):
        states = [_rng._rebuilt((device, seed, 0, engine)) for device, seed in enumerate(seeds)]
        monkeypatch.setattr(_devices, "current", lambda: f"cuda:{current}")
        monkeypatch.setattr(paddle, "get_rng_state", states.copy)
        monkeypatch.setattr(
            paddle, "set_rng_state", lambda new: states.__setitem__(slice(None), new)
        )
        return states

    set_up([10, 11, 12], current=2)
    ckpt.save(0, {"rng": hr.paddle.Rng()}).wait()
    states = set_up([0, 0], current=1)
    ckpt.restore({"rng": hr.paddle.Rng()})
    assert [_rng._plain(each)[:2] for each in states] == [(0, 10), (1, 12)]
