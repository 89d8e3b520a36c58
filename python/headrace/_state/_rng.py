"""The global random generators, as one item of a state."""

import abc
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import Node, TypeHandler, register_type, subclass_of
from headrace._state._unflatten import fill_stateful
from headrace._state._values import flatten_stateful

T = TypeVar("T")


class GlobalRng(abc.ABC):
    """The global generators of Python and NumPy. A subclass adds those of its framework."""

    def state_dict(self) -> dict[str, Any]:
        import numpy as np

        return {"python": random.getstate(), "numpy": np.random.get_state()}  # noqa: NPY002

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import numpy as np

        random.setstate(state["python"])
        np.random.set_state(state["numpy"])  # noqa: NPY002

    def _takes_foreign(self, _entry: SavedEntry, _node: Node) -> bool:
        """Whether the node is a state in another tool's form that `_from_foreign` converts."""
        return False

    def _from_foreign(self, saved: Any) -> dict[str, Any]:
        raise NotImplementedError

    @abc.abstractmethod
    def _entropy(self, state: dict[str, Any]) -> Sequence[int]:
        """Returns the saved state of the framework's host generator, as integers."""

    @abc.abstractmethod
    def _seed(self, seed: int) -> None:
        """Seeds all of the framework's generators, with 64 bits."""

    def _branch(self, state: dict[str, Any], step: int, rank: int) -> None:
        """Seeds the generators for a resume on another number of ranks.

        Each rank gets sequences that no rank has used, and the same ones at every such resume.
        """
        import numpy as np

        sequence = np.random.SeedSequence([*self._entropy(state), step], spawn_key=[rank])
        seeds = sequence.generate_state(3, np.uint64)
        random.seed(int(seeds[0]))
        np.random.seed(seeds[1:2].view(np.uint32))  # noqa: NPY002
        self._seed(int(seeds[2]))


def states_by_device(
    saved: Sequence[T], saved_device: int | None, device: int, count: int
) -> dict[int, T]:
    """Gives the saved generator state that each of `count` devices takes.

    A rank may resume on another device than it saved on, so its present `device` takes the state
    of its `saved_device`. Every other device takes the state that was saved under its index, as all
    do for a checkpoint that names no device.
    """
    states = dict(enumerate(saved[:count]))
    if saved_device is not None:
        states[device] = saved[saved_device]
    return states


def _fill_rng(entry: SavedEntry, node: Node, rng: GlobalRng, path: str) -> Any:
    plan = entry.plan
    rank = plan.resized_rank
    convert: Callable[[Any], dict[str, Any]] = dict
    if plan.is_foreign and rng._takes_foreign(entry, node):
        convert = rng._from_foreign
    elif plan.is_foreign and not (entry.items(node) or {}).keys() >= {"python", "numpy"}:
        plan.mismatch(path, "is an Rng, but was not saved as the state of the global generators")
        return rng
    elif rank is None:
        return fill_stateful(entry, node, rng, path, last=True)
    entry.allow_rank_difference(node)
    state = entry.unflatten(node, ABSENT, path)
    if rank is None:
        plan.then(path, lambda: rng.load_state_dict(convert(state)), last=True)
    else:
        plan.then(path, lambda: rng._branch(convert(state), plan.checkpoint.step, rank), last=True)
    return rng


register_type(subclass_of(GlobalRng), TypeHandler(flatten_stateful, _fill_rng))
