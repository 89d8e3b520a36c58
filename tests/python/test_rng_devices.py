"""Where GPU generators go at a restore, with a stand-in for torch.cuda."""

import pytest
import torch

import headrace as hr
from headrace.torch import _compat, _memory


@pytest.fixture
def gpus(monkeypatch):
    """Gives a function that sets up a process's GPUs, with a number for each generator's state."""

    def set_up(numbers, current, started=None):
        states = [torch.tensor([number], dtype=torch.uint8) for number in numbers]
        stand_ins = {
            "is_initialized": lambda: True,
            "is_available": lambda: True,
            "init": lambda: None,
            "device_count": lambda: len(states),
            "current_device": lambda: current,
            "get_rng_state_all": states.copy,
            "set_rng_state": lambda state, device: states.__setitem__(device, state),
        }
        for name, function in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, function)
        has_context = (started or [current]).__contains__
        monkeypatch.setattr(_compat, "has_context", has_context)
        monkeypatch.setattr(_memory, "_gpu_name", lambda _: None)  # we have no streams there
        return states

    return set_up


@pytest.mark.parametrize(
    ("before", "count", "after", "expected"),
    [
        ({"current": 2}, 4, {"current": 2}, [10, 11, 12, 13]),
        ({"current": 2}, 4, {"current": 0}, [12, 11, 12, 13]),
        ({"current": 2}, 1, {"current": 0}, [12]),
        ({"current": 0}, 6, {"current": 5}, [10, 11, 12, 13, 0, 10]),
        ({"current": 0, "started": [3]}, 2, {"current": 0, "started": [1]}, [10, 13]),
        ({"current": 3, "started": [0, 3]}, 2, {"current": 1, "started": [0, 1]}, [10, 13]),
    ],
    ids=["same", "moved", "fewer visible", "more visible", "never made current", "stray context"],
)
def test_a_ranks_generator_follows_it_to_its_present_gpu(
    ckpt, gpus, before, count, after, expected
):
    gpus([10, 11, 12, 13], **before)
    ckpt.save(0, {"rng": hr.torch.Rng()}).wait()
    states = gpus([0] * count, **after)
    ckpt.restore({"rng": hr.torch.Rng()})
    assert list(map(int, states)) == expected


def test_a_state_that_names_no_gpu_goes_by_index(gpus):
    gpus([10, 11, 12], current=2)
    state = hr.torch.Rng().state_dict()
    del state["device"]
    states = gpus([0, 0], current=1)
    hr.torch.Rng().load_state_dict(state)
    assert list(map(int, states)) == [10, 11]
