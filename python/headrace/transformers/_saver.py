"""Decides when and how an attached trainer saves, and holds its checkpointer."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from headrace._base._loop_recording import recording
from headrace._checkpoint import _staging
from headrace.transformers import _compat, _support
from headrace.transformers._checkpointer import TrainerCheckpointer
from headrace.transformers._folders import folder_of
from headrace.transformers._object_store import location_of, refuse_in_store
from headrace.transformers._pending_save import PendingSave
from headrace.transformers._progress import Progress
from headrace.transformers._sidecar_files import SidecarFiles
from headrace.transformers._state import training_state_of, weights_of
from headrace.transformers._weight_loader import WeightLoader


class Saver:
    """All that `attach` adds to a trainer. `options` are arguments of `Checkpointer`."""

    def __init__(self, trainer: Any, options: Mapping[str, Any], *, when_ready: bool) -> None:
        self.trainer = trainer
        self.when_ready = when_ready
        self.is_training = False
        self.checkpointer: TrainerCheckpointer | None = None
        self.pending: PendingSave | None = None
        self.weights = WeightLoader(trainer)
        self._options = options
        self.reset(Progress(trainer))

    def reset(self, progress: Progress) -> None:
        """Prepares for a run of the training loop."""
        self.progress = progress
        self._files = SidecarFiles(self.trainer)
        self._has_reserved = False

    @property
    def is_gathering(self) -> bool:
        """Whether a subclass is being asked for the files that it adds to one of our saves."""
        return self.pending is not None and self.pending.is_gathering

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Covers a call of `train`, at whose end the last save has ended."""
        self.is_training = self.weights.together = True
        self._lifted_limit = False
        try:
            with recording.paused():
                yield
        finally:
            self.is_training = self.weights.together = False
            if self._lifted_limit:
                self.trainer.args.save_total_limit = 1
            self.progress.position.end_epoch()
            self._close()

    def checkpointer_for(self, run: str | None) -> TrainerCheckpointer:
        folder = location_of(str(run or "")).absolute()
        if self.checkpointer is None or self.checkpointer.run != folder:
            self._close()
            self.checkpointer = TrainerCheckpointer(folder, self.trainer.args, self._options)
        return self.checkpointer

    def after_step(self) -> None:
        """Runs before each chance to log, evaluate and save."""
        trainer = self.trainer
        if not self._has_reserved:
            self._has_reserved = True
            self._reserve_staging()
        if self.when_ready and self.progress.saved_step != trainer.state.global_step:
            ready = self.checkpointer is None or self.checkpointer.ready()
            trainer.control.should_save |= ready or trainer.control.should_training_stop

    def save(self, trial: Any, subclass: Callable[[], None]) -> None:
        """Saves a checkpoint. `subclass` calls the trainer's own `_save_checkpoint`."""
        trainer = self.trainer
        if reason := _support.unsupported_reason(trainer):
            refuse_in_store(trainer.args, reason)
            self._close()
            warnings.warn(f"with {reason}, the stock code writes the checkpoints", stacklevel=1)
            return subclass()
        try:
            checkpointer = self.checkpointer_for(_compat.run_folder(trainer, trial))
            self.pending = PendingSave(trainer, checkpointer, self.progress, self._files, trial)
            if self.pending.run(subclass):
                self.progress.saved_step = trainer.state.global_step
                self._wait_if_needed(checkpointer)
        finally:
            self.pending = None
            if not self.is_training:
                self._close()

    def wait(self) -> None:
        if self.checkpointer:
            self.checkpointer.wait()

    def drop_all_but_best(self) -> None:
        """Deletes the other checkpoints atomically, before the stock code does so file by file."""
        args, best = self.trainer.args, self.trainer.state.best_model_checkpoint
        applies = self.is_training and best and args.save_total_limit == 1
        if applies and self.checkpointer and self.checkpointer.keep_only(location_of(best)):
            # The stock code would delete the pinned ones.
            args.save_total_limit, self._lifted_limit = None, True

    def _wait_if_needed(self, checkpointer: TrainerCheckpointer) -> None:
        trainer = self.trainer
        if reader := _support.checkpoint_reader(trainer):
            warnings.warn(f"training waits for each checkpoint, for {reader}", stacklevel=1)
        # After SIGTERM, the caller takes the checkpoint to be whole once the save returns.
        if reader or trainer.control.should_training_stop or not self.is_training:
            checkpointer.wait()
        if reader and trainer.args.push_to_hub:
            _compat.push_to_hub(trainer, folder_of(checkpointer.run, trainer.state.global_step))

    def _reserve_staging(self) -> None:
        """Pins staging memory for the first save, as `Checkpointer.restore` does."""
        trainer, args = self.trainer, self.trainer.args
        saves = self.when_ready or args.save_strategy != "no"
        if not saves or args.save_only_model or trainer.hp_search_backend is not None:
            return
        if not _support.unsupported_reason(trainer):
            state = weights_of(trainer, trainer.model_wrapped) | training_state_of(trainer)
            _staging.reserve_for(
                state, self.checkpointer_for(args.output_dir)._native, args.world_size
            )

    def _close(self) -> None:
        checkpointer, self.checkpointer = self.checkpointer, None
        if checkpointer:
            checkpointer.close()
