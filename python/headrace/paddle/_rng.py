"""Saves and restores Paddle's global random generators."""

from typing import Any

import paddle

from headrace._state._rng import GlobalRng, states_by_device
from headrace.paddle import _devices
from headrace.paddle._compat import core

# A generator's state is its device, seed, offset and engine.
_State = tuple[int, int, int, bytes]


class Rng(GlobalRng):
    """The global random generators of Python, NumPy and Paddle, as one item of a state."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "paddle": _plain(core.default_cpu_generator().get_state()),
            "devices": list(map(_plain, _device_states())),
            "device": _own_device(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        core.default_cpu_generator().set_state(_rebuilt(state["paddle"]))
        if state["devices"] and (live := _device_states()):
            states = states_by_device(
                state["devices"], state.get("device"), _own_device(), len(live)
            )
            for index, (_, seed, offset, engine) in states.items():
                live[index] = _rebuilt((_plain(live[index])[0], seed, offset, engine))
            paddle.set_rng_state(live)

    def _entropy(self, state: dict[str, Any]) -> list[int]:
        return list(state["paddle"][3])

    def _seed(self, seed: int) -> None:
        paddle.seed(seed >> 1)  # Some of Paddle's operators take the seed as signed.


def _own_device() -> int:
    return int(_devices.current().partition(":")[2] or 0)


def _device_states() -> list[Any]:
    """Returns the generator states of all devices of the current device's kind."""
    return [] if _devices.current() == _devices.HOST else list(paddle.get_rng_state())


def _plain(state: Any) -> _State:
    device, seed, offset, engine = state.__getstate__()
    return device, seed, offset, bytes(engine)


def _rebuilt(plain: _State) -> Any:
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__((*plain[:3], list(plain[3])))
    return state
