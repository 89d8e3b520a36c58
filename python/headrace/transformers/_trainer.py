"""The Trainer subclass, which overrides the stock methods that save and resume."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import transformers

from headrace._base._errors import DamageError, MismatchError, UsageError
from headrace._checkpoint import _staging
from headrace._checkpoint._checkpointer import Checkpointer
from headrace._checkpoint._step_folder import is_checkpoint
from headrace.torch._state._rng import Rng
from headrace.transformers import _compat, _support
from headrace.transformers._checkpointer import TrainerCheckpointer
from headrace.transformers._folders import (
    SavedCheckpoint,
    folder_of,
    is_finished,
    recover_set_aside,
    resumable_in,
)
from headrace.transformers._loader_replay_state import LoaderReplayState
from headrace.transformers._ranks import from_each_rank
from headrace.transformers._sidecar_files import SidecarFiles
from headrace.transformers._state import metrics_of, training_state_of, weights_of


class Trainer(transformers.Trainer):
    """The Hugging Face Trainer, whose checkpoints are written while training goes on.

    It takes the stock arguments, and these:

    Args:
        save_when_ready: Also saves after any step at which the last checkpoint is done, and so as
            often as the disk allows.
        memory_budget: As for `Checkpointer`.
        snapshot: As for `Checkpointer`.
    """

    def __init__(
        self,
        *args: Any,
        save_when_ready: bool = False,
        memory_budget: int | None = None,
        snapshot: Literal["auto", "fenced"] = "auto",
        **kwargs: Any,
    ) -> None:
        self._save_when_ready = save_when_ready
        self._saving_options: dict[str, Any] = {
            "memory_budget": memory_budget,
            "snapshot": snapshot,
        }
        Checkpointer(".", **self._saving_options)  # This checks the options before any save.
        self._checkpointer: TrainerCheckpointer | None = None
        self._training = False
        self._reset_run_state()
        super().__init__(*args, **kwargs)
        if save_when_ready and (self.args.save_total_limit or 0) < 1:
            raise UsageError("save_when_ready would fill the disk without a save_total_limit")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains like the stock method. When it returns or raises, the last save has ended."""
        if self._save_when_ready and (reason := _support.unsupported_reason(self, Trainer)):
            raise UsageError(f"save_when_ready does not work with {reason}")
        *older, newest = self._candidates(resume_from_checkpoint)
        if newest and is_checkpoint(Path(newest)) and (engine := _support.foreign_engine(self)):
            raise UsageError(
                f"{newest} cannot be resumed with {engine}; its weights open with from_pretrained"
            )
        self._training = True
        try:
            while True:
                self._reset_run_state()
                try:
                    if newest:
                        self._checkpointer_for(self.args.output_dir).continue_from(Path(newest))
                    return super().train(newest, *args, **kwargs)
                except DamageError as error:
                    if self._has_begun or not older:
                        raise
                    newest = older.pop()
                    warnings.warn(f"{error}\nResuming from {newest} instead.", stacklevel=2)
                    if self.neftune_noise_alpha is not None:
                        self.neftune_hook_handle.remove()
        finally:
            self._training = False
            self._close_checkpointer()

    def _reset_run_state(self) -> None:
        self._files = SidecarFiles(self)
        self._replay = LoaderReplayState()
        self._has_begun = False
        self._has_reserved = False
        self._saved_step: int | None = None
        self._resumed_rng: dict[str, Any] | None = None
        self._unlogged: dict[str, Any] = {}

    def _checkpointer_for(self, run: str | None) -> TrainerCheckpointer:
        folder = Path(run or "").absolute()
        if self._checkpointer is None or self._checkpointer.run != folder:
            self._close_checkpointer()
            self._checkpointer = TrainerCheckpointer(folder, self.args, self._saving_options)
        return self._checkpointer

    def _candidates(self, wanted: Any) -> list[str | None]:
        """Returns the checkpoints that a run may start from, with the first choice last."""
        run = Path(self.args.output_dir or "")

        def look() -> list[str | None]:
            if self.args.process_index != 0:
                return []
            recover_set_aside(run)
            return list(map(str, resumable_in(run))) if wanted is True else []

        if wanted is None or wanted is False:
            return [None]
        found = from_each_rank(self.args.world_size, look)[0]
        if wanted is not True:
            return [os.path.expanduser(wanted)]  # noqa: PTH111 (Path would read "" as ".")
        if not found:
            raise UsageError(
                f"No valid checkpoint found in output directory ({run}). One that a rollback has "
                "abandoned is resumed only by its path"
            )
        return found

    # Saving

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._replay.reach(self.state.global_step)
        if not self._has_reserved:
            self._has_reserved = True
            self._reserve_staging()
        if self._save_when_ready and self._saved_step != self.state.global_step:
            ready = self._checkpointer is None or self._checkpointer.ready()
            self.control.should_save |= ready or self.control.should_training_stop
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _reserve_staging(self) -> None:
        """Pins staging memory for the first save, as `Checkpointer.restore` does."""
        args = self.args
        saves = self._save_when_ready or args.save_strategy != "no"
        if not saves or args.save_only_model or self.hp_search_backend is not None:
            return
        if not _support.unsupported_reason(self, Trainer):
            state = weights_of(self, self.model_wrapped) | training_state_of(self)
            _staging.reserve_for(
                state, self._checkpointer_for(args.output_dir)._native, args.world_size
            )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if reason := _support.unsupported_reason(self, Trainer):
            self._close_checkpointer()
            warnings.warn(f"with {reason}, the stock code writes the checkpoints", stacklevel=1)
            return super()._save_checkpoint(model, trial)
        try:
            checkpointer = self._start_save(trial)
            if reader := _support.checkpoint_reader(self, Trainer):
                warnings.warn(f"training waits for each checkpoint, for {reader}", stacklevel=1)
            # After SIGTERM, the caller takes the checkpoint to be whole once this returns.
            if reader or self.control.should_training_stop or not self._training:
                checkpointer.wait()
            if reader and self.args.push_to_hub:
                _compat.push_to_hub(self, folder_of(checkpointer.run, self.state.global_step))
        finally:
            if not self._training:
                self._close_checkpointer()

    def _start_save(self, trial: Any) -> TrainerCheckpointer:
        args, step = self.args, self.state.global_step
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        run = _compat.run_folder(self, trial)
        checkpointer = self._checkpointer_for(str(run))
        if best_step := self.state.best_global_step:
            checkpointer.wait()
            if best_step == step or folder_of(run, best_step).is_dir():
                self.state.best_model_checkpoint = str(folder_of(run, best_step))

        state = weights_of(self, self.model_wrapped)
        if not args.save_only_model:
            state |= training_state_of(self) | {"position": self._replay}
            if self._has_begun:
                state["unlogged"] = _compat.unlogged_loss(self)
        best = self.state.best_model_checkpoint
        protected = Path(best).absolute() if best else None
        checkpointer.save_step(step, state, metrics_of(self), self._files.gather, protected)
        self._saved_step = step
        return checkpointer

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._checkpointer:
            self._checkpointer.wait()
        limit = self.args.save_total_limit
        try:
            if not self.args.load_best_model_at_end:
                self._drop_all_but_best()
            return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self.args.save_total_limit = limit

    def _drop_all_but_best(self) -> None:
        """Deletes the other checkpoints atomically, before the stock code does so file by file."""
        best = self.state.best_model_checkpoint
        if not (self._checkpointer and best and self.args.save_total_limit == 1):
            return
        if self._checkpointer.keep_only(Path(best)):
            # The stock code would delete the pinned ones. `_finalize_training` sets the limit back.
            self.args.save_total_limit = None

    def _close_checkpointer(self) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer:
            checkpointer.close()

    # Resuming

    def _load_weights(self, folder: str, model: Any, load_as_stock: Callable[[], None]) -> None:
        saved = SavedCheckpoint.found_in(folder)
        if saved is None:
            return load_as_stock()
        if not weights_of(self, model).keys() <= saved.entries:
            held = "a whole model" if "model" in saved.entries else "adapters"
            raise MismatchError(f"{saved.folder} holds {held}, unlike this Trainer")
        together = self._training and self.args.world_size > 1
        if _support.is_peft_model(self.model):
            # PEFT's files also have what is not trained, such as buffers and other adapters.
            saved.restore({}, together=together)  # This verifies them, which PEFT would not.
            load_as_stock()
        return saved.restore(weights_of(self, model), together=together)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        stock = functools.partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._load_weights(resume_from_checkpoint, self.model if model is None else model, stock)

    def _load_best_model(self) -> None:
        if self._checkpointer:
            self._checkpointer.wait()
        best = str(self.state.best_model_checkpoint)
        self._load_weights(best, self.model, super()._load_best_model)
        self._drop_all_but_best()

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        if resume_from_checkpoint and (step := self.state.best_global_step):
            # The recorded path is out of date if the run was moved or copied.
            best = folder_of(Path(resume_from_checkpoint).parent, step)
            if is_finished(best):
                self.state.best_model_checkpoint = str(best)
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)  # type: ignore[no-untyped-call]

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        saved = SavedCheckpoint.found_in(checkpoint)
        if saved is None:
            return super()._load_optimizer_and_scheduler(checkpoint)
        if "optimizer" not in saved.entries:
            warnings.warn(f"{checkpoint} has only a model: the optimizer is new", stacklevel=1)
            return None
        # The state includes the model again, because it names the optimizer's parameters.
        state = weights_of(self, self.model) | training_state_of(self)
        if saved.ranks == self.args.world_size:
            state |= {"position": self._replay, "unlogged": self._unlogged}
        state = {name: each for name, each in state.items() if name in saved.entries}
        saved.restore(state, together=self.args.world_size > 1)
        self._unlogged = state.get("unlogged", {})
        self._resumed_rng = Rng().state_dict()
        return None

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        self._has_begun = True
        if self._unlogged:
            _compat.add_unlogged_loss(self, self._unlogged)
            self._unlogged = {}
        if self._resumed_rng and not self._replay.has_ended_epoch:
            epoch = _compat.epoch_arguments(self, *args, **kwargs)
            if self._end_saved_epoch(epoch):
                return None
        try:
            return super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._replay.end_epoch()

    def _end_saved_epoch(self, epoch: dict[str, Any]) -> bool:
        """Logs, evaluates and saves by epoch, if the save came just before that was due.

        The stock code skips this after a resume, but an evaluation draws random numbers, and may
        step a scheduler. `epoch` has the arguments of `_run_epoch`. Returns whether to stop.
        """
        step = self.state.global_step
        if step % epoch["num_update_steps_per_epoch"]:
            return False
        self._apply_resumed_rng()
        self._replay.reach(step)
        self._saved_step = step
        transformers.DefaultFlowCallback().on_epoch_end(self.args, self.state, self.control)
        _compat.log_save_evaluate_last_epoch(self, epoch)
        return self.control.should_training_stop

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return super().get_resumed_dataloader(dataloader, self._replay.plan_replay(num_batches))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._replay.replay(epoch_iterator):
            self._apply_resumed_rng()
        return super().get_batch_samples(self._replay.watch(epoch_iterator), *args, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None and is_checkpoint(Path(checkpoint)):
            self._apply_resumed_rng()
        else:
            super()._load_rng_state(checkpoint)

    def _apply_resumed_rng(self) -> None:
        """Sets the generators to their restored state, on the first call only.

        The stock code asks for this after it has fetched the first step's batches, which is too
        late if the loader has been replayed.
        """
        state, self._resumed_rng = self._resumed_rng, None
        if state:
            Rng().load_state_dict(state)
