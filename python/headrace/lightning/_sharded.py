"""Takes over the saves and loads of `ModelParallelStrategy`, which ignores `CheckpointIO`.

Each rank saves its own shards where they are, and a resume fills the live module and optimizers.
"""

import collections
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace._base._errors import UsageError
from headrace._checkpoint import _open
from headrace._checkpoint._checkpointer import Checkpointer
from headrace._checkpoint._step_folder import is_checkpoint, reader_of
from headrace._state._user_types._class_names import classes_required
from headrace.lightning._links import is_remote, is_stock_folder
from headrace.lightning._loading import check_is_lightnings, folder_at
from headrace.lightning._package import pl
from headrace.lightning._stand_ins import rebuild
from headrace.lightning._state import optimizer_entry
from headrace.torch._state._module_names import plain_names

STRATEGY = pl.strategies.ModelParallelStrategy
METHODS = ("lightning_module_state_dict", "optimizer_state")


def take_over(trainer: pl.Trainer, plugin: Any) -> None:
    """Makes the strategy call `plugin`, a `HeadraceCheckpointIO`, on every rank."""
    strategy = trainer.strategy

    def save_checkpoint(checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        plugin.save_checkpoint(checkpoint, strategy.broadcast(filepath), storage_options)

    def load_checkpoint(checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        plugin.pool.wait()
        path = strategy.broadcast(checkpoint_path)
        if (folder := folder_at(path)) is None or is_stock_folder(folder):
            return STRATEGY.load_checkpoint(strategy, path, weights_only)  # type: ignore[arg-type]
        checkpoint, source = _restore(folder, trainer)
        plugin.note_loaded(source)
        return checkpoint

    def teardown(stock: Callable[[], None] = strategy.teardown) -> None:
        try:
            plugin.teardown()
        finally:
            stock()

    vars(strategy).update(
        lightning_module_state_dict=lambda: _shards_of(trainer.lightning_module),
        optimizer_state=lambda optimizer: optimizer.state_dict(),
        save_checkpoint=save_checkpoint,
        load_checkpoint=load_checkpoint,
        remove_checkpoint=plugin.remove_checkpoint,
        teardown=teardown,
    )


def save_as_stock(trainer: pl.Trainer, checkpoint: dict[str, Any], path: str | Path) -> None:
    """Saves in the stock format, which needs the stock strategy's forms of the state dicts."""
    if is_remote(path):
        raise UsageError(f"the stock strategy would take {path} for a local path; save to a disk")
    strategy: Any = trainer.strategy
    stock = {"state_dict": STRATEGY.lightning_module_state_dict(strategy)}
    if "optimizer_states" in checkpoint:
        states = [STRATEGY.optimizer_state(strategy, each) for each in trainer.optimizers]
        stock["optimizer_states"] = states  # type: ignore[assignment]
    STRATEGY.save_checkpoint(strategy, checkpoint | stock, path)


def _shards_of(module: pl.LightningModule) -> dict[str, Any]:
    """Returns the state dict with no gather and no copy. Like the stock one, it omits wrappers."""
    weights = module.state_dict()
    names = plain_names(module, list(weights))
    if names == list(weights):
        return weights
    return collections.OrderedDict(zip(names, weights.values(), strict=True))


def _restore(folder: Path, trainer: pl.Trainer) -> tuple[dict[str, Any], Path]:
    """Fills the module and optimizers, and returns the rest of the dict and the step's folder."""
    module = trainer.lightning_module
    optimizers = trainer.optimizers if trainer.state.fn == "fit" else []
    entries = _open.open(folder)._native.entry_names()
    check_is_lightnings(folder, entries)
    state: dict[str, Any] = {"model": module, "trainer": None}
    if optimizer_entry(0) in entries:
        state |= {optimizer_entry(index): each for index, each in enumerate(optimizers)}
    elif optimizers:  # An unsharded job saved it.
        state["trainer"] = {"optimizer_states": list(optimizers)}

    is_step = is_checkpoint(folder)
    reader = reader_of(folder, distributed=None) if is_step else Checkpointer(folder)
    with reader, classes_required():
        step = reader.restore(state, strict=module.strict_loading, per_rank={"trainer": "first"})
    assert step is not None
    state["trainer"].pop("optimizer_states", None)
    return rebuild(state["trainer"]), folder if is_step else reader.path(step)
