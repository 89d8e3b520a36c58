"""Loads the weights of our checkpoints, for a resume or as the best model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from headrace._base._errors import MismatchError
from headrace.transformers import _compat, _support
from headrace.transformers._folders import SavedCheckpoint
from headrace.transformers._object_store import local_copy
from headrace.transformers._state import trained_state_of


class WeightLoader:
    """Restores the entry "model", or checks and completes what PEFT or a subclass loads."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_loading = False
        self.together = False  # Whether all ranks are known to make the same calls.

    @contextlib.contextmanager
    def loading(self, folder: str, *, is_best: bool = False) -> Iterator[None]:
        """Covers a call of the trainer's own loader."""
        saved = None if self._is_loading else SavedCheckpoint.found_in(folder)
        if saved is None:
            yield
            return
        has_adapters = _support.has_adapters(_compat.bare_model(self._trainer))
        if has_adapters and "model" in saved.entries:
            raise MismatchError(f"{saved.folder} holds a whole model, unlike this Trainer")
        if "model" not in saved.entries:
            if not has_adapters and saved.has_adapters and not self._is_own_layout():
                raise MismatchError(f"{saved.folder} holds adapters, unlike this Trainer")
            self._restore(saved, {})  # This verifies the files, which their loader would not.
        self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False
        # A subclass may have saved other values than it trains, such as their averages.
        if not (is_best and self._is_own_layout()):
            state = trained_state_of(self._trainer)
            if state := {name: state[name] for name in state if name in saved.entries}:
                self._restore(saved, state)

    @contextlib.contextmanager
    def loading_best(self) -> Iterator[None]:
        """Covers a call of the trainer's `_load_best_model`, and gives that a local folder."""
        state = self._trainer.state
        best = state.best_model_checkpoint
        with local_copy(best) as folder, self.loading(str(folder), is_best=True):
            state.best_model_checkpoint = folder
            try:
                yield
            finally:
                state.best_model_checkpoint = best

    def restore(self, folder: str, model: Any = None) -> bool:
        """Takes the place of the stock loader, and returns False if that has to run after all."""
        saved = SavedCheckpoint.found_in(folder)
        if saved is None:
            return False
        if "model" in saved.entries:
            self._restore(saved, {"model": self._trainer.model if model is None else model})
            return True
        # PEFT's files also have what is not trained, such as other adapters. Only PEFT's wrapper
        # loads them, and not into shards.
        bare = _compat.bare_model(self._trainer)
        if _support.is_sharded(self._trainer):
            return _support.has_adapters(bare)
        return _support.has_adapters(bare) and not _support.is_peft_model(self._trainer.model)

    def _is_own_layout(self) -> bool:
        return _support.writes_own_weights(self._trainer)

    def _restore(self, saved: SavedCheckpoint, state: dict[str, Any]) -> None:
        saved.restore(state, together=self.together and self._trainer.args.world_size > 1)
