"""Our `ModelCheckpoint`. Lightning's decides what to save and remove, and ours defers the work."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from headrace._base._errors import UsageError
from headrace._base._paths import as_path, is_url
from headrace._checkpoint._checkpointer import Checkpointer
from headrace.lightning import _compat, _links, _stock_saves, _store
from headrace.lightning._checkpoint_io import HeadraceCheckpointIO, install
from headrace.lightning._checkpointer_pool import SaveRequest
from headrace.lightning._package import VARIABLE, pl
from headrace.lightning._state import check_hyper_parameters


# A checkpoint stores a callback's state under its class name, so this class has Lightning's name.
class ModelCheckpoint(pl.callbacks.ModelCheckpoint):
    """Lightning's callback, saving in the background. It takes over all of its Trainer's saves.

    `memory_budget`, `snapshot` and `incremental` are those of `Checkpointer`. All other arguments
    are Lightning's.
    """

    def __init__(
        self,
        *args: Any,
        memory_budget: int | None = None,
        snapshot: Literal["auto", "fenced"] = "auto",
        incremental: bool = False,
        **kwargs: Any,
    ) -> None:
        with _compat.callback_files_from(_store.files_of_run):
            super().__init__(*args, **kwargs)
        self._options: dict[str, Any] = {
            "memory_budget": memory_budget,
            "snapshot": snapshot,
            "incremental": incremental,
        }
        self._request: SaveRequest | None = None
        self._last_saved_with: object = None  # the metrics of the latest top-k save

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not isinstance(trainer, pl.Trainer):
            package = type(trainer).__module__.partition(".")[0]
            raise UsageError(
                f"hr.lightning was set up for {pl.__name__}, but the Trainer is not from there; "
                f"import {package} first, or set {VARIABLE}={package}"
            )
        plugin = install(trainer)
        with _compat.callback_files_from(_store.files_of_run):
            super().setup(trainer, pl_module, stage)
        if is_url(self.dirpath):
            _stock_saves.runs_in_stores.add(self._run)
        elif _links.is_remote(str(self.dirpath)):
            raise UsageError(
                f"{self.dirpath} is neither on a mounted file system nor in S3, GCS or Azure; use "
                "Lightning's ModelCheckpoint"
            )
        Checkpointer(self._run, **self._options)  # This only checks the options.
        plugin.pool.options[self._run] = self._options
        if stage == "fit":
            _refuse_uploads(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        # Fail now rather than at the first save, unless the module's hook may remove bad values.
        if type(pl_module).on_save_checkpoint is pl.LightningModule.on_save_checkpoint:
            check_hyper_parameters(pl_module)
            if (datamodule := getattr(trainer, "datamodule", None)) is not None:
                check_hyper_parameters(datamodule)
        # A stock ModelCheckpoint reads its files right after it saves, so saves must then block.
        install(trainer).in_background = all(
            isinstance(each, ModelCheckpoint)
            for each in trainer.checkpoint_callbacks
            if isinstance(each, pl.callbacks.ModelCheckpoint)
        )
        if _takes_part(trainer) and (self.save_top_k != 0 or self.save_last):
            state = {"model": pl_module, "optimizers": trainer.optimizers}
            install(trainer).pool.reserve_staging(self._run, state)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        install(trainer).pool.poll()
        super().on_train_batch_end(trainer, *args, **kwargs)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        install(trainer).in_background = False
        wait(trainer)

    def file_exists(self, filepath: str | Path, trainer: pl.Trainer) -> bool:
        if self._request and _links.absolute(filepath) in self._request.names:
            return True
        install(trainer).pool.wait()
        return super().file_exists(filepath, trainer)

    def _find_last_checkpoints(self, trainer: pl.Trainer) -> set[str]:
        found = super()._find_last_checkpoints(trainer)
        if self.dirpath is None or not _links.is_reachable(self.dirpath):
            return found
        return _links.choose_last(self._run, found, self.CHECKPOINT_NAME_LAST)

    def _save_topk_checkpoint(
        self, trainer: pl.Trainer, monitor_candidates: dict[str, Tensor]
    ) -> None:
        with self._one_save(trainer) as request:
            super()._save_topk_checkpoint(trainer, monitor_candidates)
            if request.names:
                # Lightning asks for "last" next, and a second save would wait for the first.
                self._save_last_checkpoint(trainer, monitor_candidates)
                self._last_saved_with = monitor_candidates

    def _save_last_checkpoint(
        self, trainer: pl.Trainer, monitor_candidates: dict[str, Tensor]
    ) -> None:
        done, self._last_saved_with = self._last_saved_with is monitor_candidates, None
        if not done:
            with self._one_save(trainer):
                super()._save_last_checkpoint(trainer, monitor_candidates)

    def _save_checkpoint(self, trainer: pl.Trainer, filepath: str) -> None:
        with self._one_save(trainer) as request:
            request.names.append(_links.absolute(filepath))
        _compat.record_save(self, trainer.global_step, filepath)

    def _link_checkpoint(self, trainer: pl.Trainer, filepath: str, linkpath: str) -> None:  # type: ignore[override]
        existing, name = _links.absolute(filepath), _links.absolute(linkpath)
        if self._request and existing in self._request.names:
            self._request.names.append(name)
        elif _takes_part(trainer):
            install(trainer).pool.link(name, existing)

    def _remove_checkpoint(self, trainer: pl.Trainer, filepath: str) -> None:
        if self._request and self._request.names:
            self._request.obsolete.append(_links.absolute(filepath))
        else:
            super()._remove_checkpoint(trainer, filepath)

    @property
    def _run(self) -> Path:
        return as_path("dirpath", str(self.dirpath)).resolve()

    @contextlib.contextmanager
    def _one_save(self, trainer: pl.Trainer) -> Iterator[SaveRequest]:
        """Collects the names that the block saves and removes, and then makes one save for all."""
        if self._request:
            yield self._request
            return
        request = self._request = SaveRequest(self._run)
        try:
            yield request
        finally:
            self._request = None
        if not request.names:
            return
        if self.monitor and self.monitor in trainer.callback_metrics:
            request.metrics[self.monitor] = trainer.callback_metrics[self.monitor]
        # By the commit, this callback may have moved on to the next checkpoint.
        as_of_now = copy.copy(self)
        as_of_now.best_k_models = dict(self.best_k_models)
        request.on_commit = functools.partial(_notify_loggers, trainer, as_of_now)
        trainer.save_checkpoint(request.names[0], self.save_weights_only, storage_options=request)


def wait(trainer: pl.Trainer) -> None:
    """Blocks until every checkpoint so far exists under its name. Every rank must call this."""
    if isinstance(plugin := trainer.strategy.checkpoint_io, HeadraceCheckpointIO):
        plugin.pool.wait()
        trainer.strategy.barrier()


def _takes_part(trainer: pl.Trainer) -> bool:
    """Whether this rank saves."""
    return trainer.is_global_zero or install(trainer).is_sharded


def _notify_loggers(trainer: pl.Trainer, callback: ModelCheckpoint) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.after_save_checkpoint(callback)


def _refuse_uploads(trainer: pl.Trainer) -> None:
    for logger in trainer.loggers:
        if _compat.uploads_checkpoints(logger):
            raise UsageError(
                f"{type(logger).__name__} uploads only single files, and would skip every "
                "checkpoint; turn off log_model, or use Lightning's ModelCheckpoint"
            )
