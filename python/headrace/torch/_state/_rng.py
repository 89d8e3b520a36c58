"""Saves and restores PyTorch's global random generators."""

from typing import Any

import torch

from headrace._state._restore_plan import SavedEntry
from headrace._state._rng import GlobalRng, states_by_device
from headrace._state._type_registry import Node, kind_of
from headrace.torch import _memory


class Rng(GlobalRng):
    """The global random generators of Python, NumPy and PyTorch, as one item of a state."""

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"torch": torch.get_rng_state(), "cuda": []}
        if torch.cuda.is_initialized():
            state |= {"cuda": torch.cuda.get_rng_state_all(), "device": _own_gpu()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        torch.set_rng_state(state["torch"])
        if state["cuda"] and torch.cuda.is_available():
            # Without this, PyTorch would queue the states, and an earlier `manual_seed` would win.
            torch.cuda.init()
            count = torch.cuda.device_count()
            states = states_by_device(state["cuda"], state.get("device"), _own_gpu(), count)
            for index, saved in states.items():
                torch.cuda.set_rng_state(saved, index)

    def _takes_foreign(self, entry: SavedEntry, node: Node) -> bool:
        return kind_of(node) == "tensor" or "cpu" in (entry.items(node) or ())

    def _from_foreign(self, saved: Any) -> dict[str, Any]:
        """Converts what `torch.get_rng_state` gave, or the `rng_state` of the stock Trainer."""
        parts = dict(saved) if isinstance(saved, dict) else {"cpu": saved}
        state: dict[str, Any] = {**super().state_dict(), "cuda": [], **parts, "torch": parts["cpu"]}
        if isinstance(state["cuda"], torch.Tensor):  # One process saves only its own GPU's.
            own = _own_gpu() if torch.cuda.is_available() else 0
            state["cuda"] = [*map(torch.cuda.get_rng_state, range(own)), state["cuda"]]
        return state

    def _entropy(self, state: dict[str, Any]) -> list[int]:
        return list(state["torch"].tolist())

    def _seed(self, seed: int) -> None:
        torch.manual_seed(seed)


def _own_gpu() -> int:
    """Returns the rank's GPU. A job that uses only one need not have made it current."""
    started = _memory.started_gpus()
    return started[0] if len(started) == 1 else torch.cuda.current_device()
