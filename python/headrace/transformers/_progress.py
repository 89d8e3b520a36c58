"""Follows the training loop, and puts a resumed run where the saved one was."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device

from headrace.torch._state._rng import Rng
from headrace.transformers import _compat, _subclasses
from headrace.transformers._folders import SavedCheckpoint, folder_of, is_finished
from headrace.transformers._loader_replay_state import LoaderReplayState
from headrace.transformers._object_store import location_of
from headrace.transformers._state import trained_state_of, training_state_of


class _EarlierRng(Rng):
    """The generators as they were when this was made."""

    def __init__(self) -> None:
        self._state = super().state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self._state


class Progress:
    """The state of one run of the loop, but for the weights. It resumes from `checkpoint`."""

    def __init__(
        self,
        trainer: Any,
        checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> None:
        self.position = LoaderReplayState()
        self.steps_per_epoch = 1
        self.saved_step: int | None = None
        self.has_begun = False
        self._trainer, self._checkpoint = trainer, checkpoint
        self._trial, self._ignore_keys_for_eval = trial, ignore_keys_for_eval
        self._is_ours = False
        self._has_stopped = False
        self._running_loss: torch.Tensor | None = None
        self._before_step: tuple[int, dict[str, Any]] | None = None
        # These hold what was restored, until the loop takes it.
        self._rng: dict[str, Any] | None = None
        self._unlogged: dict[str, Any] = {}
        self._carried_loss: torch.Tensor | None = None

    # Saving

    def entries(self) -> dict[str, Any]:
        """Returns what a save stores beside the weights."""
        entries = training_state_of(self._trainer)
        if self._before_step and self._before_step[0] == self._trainer.state.global_step:
            return entries | self._before_step[1]
        return entries | self._loop_entries()

    def _loop_entries(self) -> dict[str, Any]:
        entries: dict[str, Any] = {"position": self.position.state_dict()}
        loss = self._carried_loss
        if loss is None and self.has_begun:
            loss = _compat.running_loss(self._trainer, self._running_loss)
        if loss is not None:
            entries["unlogged"] = {"loss": loss.clone(), "since": _compat.last_log(self._trainer)}
        if rollouts := _compat.rollouts_of(self._trainer):
            entries["rollouts"] = rollouts
        return entries

    # Resuming

    def restore(self, checkpoint: str | None) -> bool:
        """Restores all but the weights, and returns False if the stock code has to."""
        trainer, saved = self._trainer, SavedCheckpoint.found_in(checkpoint)
        if saved is None:
            return False
        self._is_ours = True
        if "optimizer" not in saved.entries:
            warnings.warn(f"{checkpoint} has only a model: the optimizer is new", stacklevel=1)
            return True
        # The state includes the weights again, because they name the optimizer's parameters.
        state = {"model": trainer.model} if "model" in saved.entries else trained_state_of(trainer)
        state |= training_state_of(trainer)
        if saved.ranks == trainer.args.world_size:
            state |= {"position": self.position, "unlogged": {}, "rollouts": {}}
        state = {name: each for name, each in state.items() if name in saved.entries}
        saved.restore(state, together=trainer.args.world_size > 1)
        self._rng, self._unlogged = Rng().state_dict(), state.get("unlogged", {})
        if rollouts := state.get("rollouts"):
            _compat.set_rollouts(trainer, send_to_device(rollouts, trainer.args.device))
        return True

    def find_best(self) -> None:
        """Corrects the path of the best checkpoint, for a run that was moved or copied."""
        state = self._trainer.state
        if self._checkpoint and state.best_global_step:
            best = folder_of(location_of(self._checkpoint).parent, state.best_global_step)
            if is_finished(best):
                state.best_model_checkpoint = str(best)

    def resume_generators(self) -> bool:
        """Takes the place of the stock `_load_rng_state`, and returns False if that has to run.

        The stock code calls it before it starts an epoch, or else after the first step's batches.
        """
        is_between_epochs = not self.has_begun
        self._begin()
        self._set_generators()
        if is_between_epochs and not self.position.has_ended_epoch:
            self._end_saved_epoch()
        return self._is_ours

    def _begin(self) -> None:
        if not self.has_begun and self._unlogged:
            self._carried_loss = self._unlogged["loss"].to(self._trainer.args.device)
            _compat.continue_log(self._trainer, self._unlogged["since"], self._carried_loss.item())
        self.has_begun = True

    def _set_generators(self) -> None:
        state, self._rng = self._rng, None
        if state:
            Rng().load_state_dict(state)

    def _end_saved_epoch(self) -> None:
        """Logs, evaluates and saves by epoch, if the save came just before that was due.

        The stock code skips this after a resume, but an evaluation draws random numbers, and may
        step a scheduler.
        """
        trainer = self._trainer
        epochs, rest = divmod(step := trainer.state.global_step, self.steps_per_epoch)
        if rest or not step:
            return
        self.position.reach(step)
        self.saved_step = step
        if self._carried_loss is None:
            self._carried_loss = torch.zeros((), device=trainer.args.device)
        transformers.DefaultFlowCallback().on_epoch_end(
            trainer.args, trainer.state, trainer.control
        )
        arguments = (self._trial, epochs - 1, self._ignore_keys_for_eval, time.time())
        _compat.log_save_evaluate(trainer, self._carried_loss, *arguments)
        self._has_stopped = trainer.control.should_training_stop

    # Following the loop

    def batches_of(self, epoch: Iterator[Any]) -> Iterator[Any]:
        """Returns the iterator that a step takes its batches from, in place of `epoch`."""
        trainer = self._trainer
        if self._has_stopped:
            return iter(())
        if not self.has_begun:
            self._begin()
            if self._replay(epoch):
                self._set_generators()
        if getattr(trainer.args, "enable_jit_checkpoint", False):
            # SIGTERM can cause a save in the middle of the step, which a resume then repeats.
            entries = self._loop_entries() | {"rng": _EarlierRng()}
            self._before_step = (trainer.state.global_step, entries)
        return self.position.watch(epoch, trainer.callback_handler.train_dataloader)

    def _replay(self, epoch: Iterator[Any]) -> bool:
        """Moves to the saved place in the data, and returns whether it could."""
        trainer, args = self._trainer, self._trainer.args
        if args.ignore_data_skip or _subclasses.replaced_by(trainer, "get_resumed_dataloader"):
            return False
        epochs, steps = divmod(trainer.state.global_step, self.steps_per_epoch)
        batches = steps * args.gradient_accumulation_steps
        loader = trainer.callback_handler.train_dataloader
        return self.position.replay(epoch, loader, epochs, batches, _compat.batch_skipper(trainer))

    def with_unlogged(self, loss: torch.Tensor) -> torch.Tensor:
        """Adds to a resumed run's first loss those that the saved run had not yet logged."""
        carried, self._carried_loss = self._carried_loss, None
        return loss if carried is None else carried.to(loss.device) + loss

    def reach(self, running_loss: torch.Tensor) -> bool:
        """Records a chance to log, evaluate and save, and returns whether to take it."""
        self._running_loss = running_loss
        self.position.reach(self._trainer.state.global_step)
        return not self._has_stopped
