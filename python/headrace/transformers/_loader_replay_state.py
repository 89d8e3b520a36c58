"""Resumes a data loader in the middle of an epoch, with the random numbers that it had drawn.

A sampler may draw its order from the global generators at the start of the epoch, and Accelerate
fetches one batch ahead. So the generators are recorded at the first and the latest fetch, and a
resume repeats both fetches.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# A resume replays two fetches. The first starts the loader, and the second makes it prefetch the
# first batch that will be trained on.
_REPLAYED = 2


class LoaderReplayState:
    """The generators at an epoch's first and latest fetch, and whether the epoch has ended."""

    def __init__(self) -> None:
        self._at_first_fetch: Any = None
        self._at_last_fetch: Any = None
        self._epoch: Iterator[Any] | None = None
        self._to_replay = 0
        # The last step that was logged, evaluated or saved after, and whether the same has since
        # been done for the end of an epoch.
        self._step: int | None = None
        self.has_ended_epoch = True

    def state_dict(self) -> dict[str, Any]:
        fetches = {"first": self._at_first_fetch, "last": self._at_last_fetch}
        return fetches | {"ended_epoch": self.has_ended_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_first_fetch, self._at_last_fetch = state["first"], state["last"]
        self.has_ended_epoch = state.get("ended_epoch", True)

    def reach(self, step: int) -> None:
        """Records a chance to log, evaluate and save. A second one at a step ends the epoch."""
        self.has_ended_epoch, self._step = step == self._step, step

    def watch(self, epoch: Iterator[Any]) -> Iterator[Any]:
        """Yields the epoch's batches, and records the generators before each fetch."""
        while True:
            self._at_last_fetch = _host_generators()
            if epoch is not self._epoch:
                self._epoch, self._at_first_fetch = epoch, self._at_last_fetch
            try:
                batch = next(epoch)
            except StopIteration:
                return
            yield batch

    def end_epoch(self) -> None:
        self._epoch = None  # a loader's workers live as long as its iterator

    def plan_replay(self, trained: int) -> int:
        """Returns how many of the `trained` batches to skip. `replay` fetches the rest."""
        self._to_replay = min(trained, _REPLAYED) if self._at_first_fetch else 0
        return trained - self._to_replay

    def replay(self, epoch: Iterator[Any]) -> bool:
        """Fetches and drops the batches left by `plan_replay`. Returns whether there were any."""
        count, self._to_replay = self._to_replay, 0
        for generators in (self._at_first_fetch, self._at_last_fetch)[:count]:
            self._epoch = epoch
            _set_host_generators(generators)
            next(epoch, None)
        return count > 0


def _host_generators() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002


def _set_host_generators(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])  # noqa: NPY002
    torch.set_rng_state(states[2])
