"""The Trainer's methods that we override, in two classes that go on either side of a subclass.

`Outer` sees a call before the subclass does, and after it has returned. `Inner` takes the place of
the stock code that the subclass reaches through `super()`.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import transformers

from headrace._base._errors import UsageError
from headrace._base._paths import is_url
from headrace.transformers import _run
from headrace.transformers._checkpointer import TrainerCheckpointer
from headrace.transformers._saver import Saver

# The stock methods' signatures differ between releases, so they are not checked.
if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = transformers.Trainer


class Outer(_Stock):  # type: ignore[misc]
    _headrace: Saver

    @property
    def _checkpointer(self) -> TrainerCheckpointer | None:
        return self._headrace.checkpointer

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        values = super().set_initial_training_values(*args, **kwargs)
        self._headrace.progress.steps_per_epoch = values[1]
        return values

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        batches = self._headrace.progress.batches_of(epoch_iterator)
        return super().get_batch_samples(batches, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._headrace.progress.with_unlogged(super().training_step(*args, **kwargs))

    def _maybe_log_save_evaluate(self, tr_loss: Any, *args: Any, **kwargs: Any) -> None:
        if self._headrace.progress.reach(tr_loss):
            self._headrace.after_step()
            super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        inner = functools.partial(super()._save_checkpoint, model, trial, *args, **kwargs)
        self._headrace.save(trial, inner)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # The loop has ended.
            self._headrace.wait()
            if not self.args.load_best_model_at_end:
                self._headrace.drop_all_but_best()
        super().log(logs, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with self._headrace.weights.loading(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._headrace.wait()
        with self._headrace.weights.loading_best():
            super()._load_best_model()
        self._headrace.drop_all_but_best()

    def _load_callback_state(self) -> None:
        self._headrace.progress.find_best()
        super()._load_callback_state()


class Inner(_Stock):  # type: ignore[misc]
    _headrace: Saver

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains like the stock method. When it returns or raises, the last save has ended."""
        return _run.train(self._headrace, super().train, resume_from_checkpoint, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if pending := self._headrace.pending:
            pending.start()
        else:
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        folder = self.args.output_dir if output_dir is None else output_dir
        if is_url(folder):
            raise UsageError(
                f"save_model cannot write to {folder}; give it a local folder, or run "
                f"`headrace export {self.args.output_dir} FOLDER` for the last checkpoint's weights"
            )
        super().save_model(output_dir, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._headrace.is_gathering:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._headrace.is_gathering:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._headrace.is_gathering:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._headrace.weights.restore(resume_from_checkpoint, model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._headrace.weights.restore(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._headrace.progress.restore(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._headrace.progress.resume_generators():
            super()._load_rng_state(checkpoint)
