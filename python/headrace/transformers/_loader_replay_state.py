"""Resumes a data loader in the middle of an epoch, with the random numbers that it had drawn.

A sampler may draw its order from the global generators at the start of the epoch, and Accelerate
fetches one batch ahead. So the generators are recorded at the first and the latest fetch, and a
resume repeats both fetches.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from transformers.trainer_utils import has_length

from headrace.transformers._generators import host_generators, set_host_generators, workers_draw

# A resume replays two fetches. The first starts the loader, and the second makes it prefetch the
# first batch that will be trained on.
_REPLAYED = 2


class LoaderReplayState:
    """The place in the data, and the generators at the epoch's first and latest fetch."""

    def __init__(self) -> None:
        self._at_first_fetch: Any = None
        self._at_last_fetch: Any = None
        # These count for a loader that has no length, where the step does not give the place.
        self._epochs: int | None = None
        self._batches = 0
        self._is_exhausted = False
        self._has_own_epochs = False
        # The Trainer's iterator, and the one that is used. They differ in the epoch of a resume.
        self._given: Iterator[Any] | None = None
        self._used: Iterator[Any] = iter(())
        # The last step that was logged, evaluated or saved after, and whether the same has since
        # been done for the end of an epoch.
        self._step: int | None = None
        self.has_ended_epoch = True

    def state_dict(self) -> dict[str, Any]:
        fetches = {"first": self._at_first_fetch, "last": self._at_last_fetch}
        place = (self._epochs, self._batches, self._is_exhausted)
        return fetches | {"ended_epoch": self.has_ended_epoch, "place": place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_first_fetch, self._at_last_fetch = state["first"], state["last"]
        self.has_ended_epoch = state.get("ended_epoch", True)
        self._epochs, self._batches, self._is_exhausted = state.get("place", (None, 0, False))

    def reach(self, step: int) -> None:
        """Records a chance to log, evaluate and save. A second one at a step ends the epoch."""
        self.has_ended_epoch, self._step = step == self._step, step

    def watch(self, epoch: Iterator[Any], loader: Any) -> Iterator[Any]:
        """Yields the epoch's batches, and records the generators before each fetch."""
        while not (epoch is self._given and self._is_exhausted):
            self._at_last_fetch = host_generators()
            if epoch is not self._given:
                self._epochs = 0 if self._epochs is None else self._epochs + 1
                self._batches, self._is_exhausted = 0, False
                self._given = self._used = epoch
                if self._has_own_epochs:
                    _set_epoch(loader, self._epochs)
            if not self._batches:
                self._at_first_fetch = self._at_last_fetch
            try:
                batch = next(self._used)
            except StopIteration:
                self._is_exhausted = True
                return
            self._batches += 1
            yield batch

    def end_epoch(self) -> None:
        self._given, self._used = None, iter(())  # a loader's workers live as long as its iterator

    def replay(
        self,
        epoch: Iterator[Any],
        loader: Any,
        epochs: int,
        batches: int,
        skip: Callable[[Any, int], Any],
    ) -> bool:
        """Makes `watch(epoch)` go on from the saved place, and returns whether there is one.

        `epochs` and `batches` are what the Trainer takes to be done, and `skip` returns a loader
        without its first batches.
        """
        if not self._at_first_fetch:  # The Trainer's own iterator has skipped those batches.
            self._given = self._used = epoch
            self._epochs, self._batches, self._at_first_fetch = epochs, batches, host_generators()
            return False
        if not has_length(loader) and self._epochs is not None:
            self._has_own_epochs = True
            is_over = self._is_exhausted and self.has_ended_epoch
            epochs, batches = (self._epochs + 1, 0) if is_over else (self._epochs, self._batches)
        # Workers that draw random numbers reach their saved state only by loading every batch.
        replayed = batches if batches and workers_draw(loader) else min(batches, _REPLAYED)
        _set_epoch(loader, epochs)
        if replayed < batches:
            loader = skip(loader, batches - replayed)
            _set_epoch(loader, epochs)

        if replayed:
            set_host_generators(self._at_first_fetch)
        self._given, self._used = epoch, iter(loader)
        self._epochs, self._batches, self._is_exhausted = epochs, batches, False
        for _ in itertools.islice(self._used, max(replayed - 1, 0)):
            pass
        if replayed:
            set_host_generators(self._at_last_fetch)
            next(self._used, None)
        return True


def _set_epoch(loader: Any, epoch: int) -> None:
    """Tells the loader its epoch, and also a batch sampler that Accelerate has wrapped."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
    for each in (loader, sampler):
        if each is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
