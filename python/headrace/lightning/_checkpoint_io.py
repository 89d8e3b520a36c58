"""The `CheckpointIO` that every save, load and removal of a Trainer goes through."""

import os
from pathlib import Path
from typing import Any

from headrace._base import _signals
from headrace._base._errors import UsageError
from headrace._base._paths import Url, as_path, is_url
from headrace.lightning import _links, _sharded
from headrace.lightning._checkpointer_pool import CheckpointerPool, SaveRequest
from headrace.lightning._loading import load_with_folder
from headrace.lightning._package import pl
from headrace.lightning._state import as_state

# Lightning's temporary files stay in the stock format. A process with no plug-in reads the first.
_SCRATCH = (".temp.ckpt", ".lr_find_", ".scale_batch_size_")


class HeadraceCheckpointIO(pl.plugins.CheckpointIO):
    def __init__(self, trainer: pl.Trainer, *, is_sharded: bool) -> None:
        self.is_sharded = is_sharded  # Whether every rank saves, and not only rank 0.
        self.in_background = False  # Whether `trainer.save_checkpoint` returns before the commit.
        self._trainer = trainer
        self._stock = pl.plugins.TorchCheckpointIO()
        self.pool = CheckpointerPool(self._remove_other, trainer.strategy if is_sharded else None)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if isinstance(storage_options, SaveRequest):
            self._save(checkpoint, storage_options)
        elif storage_options is not None:
            raise UsageError(f"headrace takes no storage_options, and got {storage_options!r}")
        elif self._is_left_to_stock(path) and self.is_sharded:
            _sharded.save_as_stock(self._trainer, checkpoint, path)
        elif self._is_left_to_stock(path):
            self._stock.save_checkpoint(checkpoint, path)
        else:
            name = _links.absolute(path)
            self._save(checkpoint, SaveRequest(name.parent, [name]))
            if not self.in_background:
                self.pool.close()

    def load_checkpoint(
        self,
        path: str | Path,
        map_location: Any = None,  # noqa: ARG002 (a Trainer never passes it)
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        self.pool.wait()
        checkpoint, source = load_with_folder(path, weights_only)
        if source:
            self.note_loaded(source)
        return checkpoint

    def note_loaded(self, folder: Path) -> None:
        if self._trainer.state.fn == "fit":
            self.pool.resume(folder)

    def remove_checkpoint(self, path: str | Path) -> None:
        self.pool.wait()
        if self._is_elsewhere(path):
            self._remove_other(path)
            return
        self.pool.remove(_links.absolute(path))
        if not self.in_background:
            self.pool.close()

    def teardown(self) -> None:
        self.in_background = False
        self.pool.end_run()

    def _is_elsewhere(self, path: str | Path) -> bool:
        """Whether it is a URL that is left to fsspec. The stock code cannot put shards there."""
        if is_url(path):
            in_runs = (os.fspath(path).startswith(f"{run}/") for run in self.pool.options)
            return not (self.is_sharded or any(in_runs))
        return _links.is_remote(path)

    def _is_left_to_stock(self, path: str | Path) -> bool:
        # SLURM's requeue saves in a signal handler, which a checkpointer refuses.
        is_special = Path(path).name.startswith(_SCRATCH) or _signals.in_handler()
        return self._is_elsewhere(path) or (is_special and not as_path("path", path).is_dir())

    def _remove_other(self, path: str | Path) -> None:
        if not self._trainer.is_global_zero:
            return
        if isinstance(path, Url):
            path.unlink(missing_ok=True)
        else:
            self._stock.remove_checkpoint(path)

    def _save(self, checkpoint: dict[str, Any], request: SaveRequest) -> None:
        trainer = self._trainer
        request.metrics |= {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
        with as_state(checkpoint, trainer, is_sharded=self.is_sharded) as state:
            self.pool.save(request, trainer.global_step, state)


def install(trainer: pl.Trainer) -> HeadraceCheckpointIO:
    """Returns the Trainer's `HeadraceCheckpointIO`, and installs it on the first call."""
    strategy = trainer.strategy
    is_sharded = isinstance(strategy, _sharded.STRATEGY)
    stock, more = (
        (_sharded.STRATEGY, _sharded.METHODS) if is_sharded else (pl.strategies.Strategy, ())
    )
    for method in ("save_checkpoint", "load_checkpoint", "remove_checkpoint", *more):
        if getattr(type(strategy), method) is not getattr(stock, method):
            raise UsageError(
                f"{type(strategy).__name__} has its own {method}, which headrace cannot take "
                "over; use Lightning's ModelCheckpoint with it"
            )
    if type(strategy.checkpoint_io) is pl.plugins.TorchCheckpointIO:
        strategy.checkpoint_io = HeadraceCheckpointIO(trainer, is_sharded=is_sharded)
        if is_sharded:
            _sharded.take_over(trainer, strategy.checkpoint_io)
    if not isinstance(strategy.checkpoint_io, HeadraceCheckpointIO):
        raise UsageError(
            f"headrace would replace the plug-in {type(strategy.checkpoint_io).__name__}; "
            "give the Trainer only one of the two"
        )
    return strategy.checkpoint_io
