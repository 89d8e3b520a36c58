"""The private members of Lightning that this package uses.

The private methods that our `ModelCheckpoint` overrides are in _callback.py.
tests/python/test_releases.py lists both kinds, and fails when a release drops or changes one.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from headrace.lightning._package import pl


def wrap_pl_load(wrapper: Callable[..., Any]) -> None:
    """Makes `load_from_checkpoint` read through `wrapper`, which gets the stock reader first.

    That method ignores `CheckpointIO` plug-ins, so there is no public way to extend it.
    """
    saving: Any = pl.core.saving
    saving.pl_load = functools.partial(wrapper, saving.pl_load)


def wrap_choice_of_last(wrapper: Callable[..., Any]) -> None:
    """Makes `ckpt_path="last"` find file systems through `wrapper`, as `wrap_pl_load` does."""
    module = sys.modules[f"{pl.__name__}.trainer.connectors.checkpoint_connector"]
    vars(module)["get_filesystem"] = functools.partial(wrapper, module.get_filesystem)


@contextlib.contextmanager
def callback_files_from(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Does the same for the stock `ModelCheckpoint`, during the block."""
    names = vars(sys.modules[pl.callbacks.ModelCheckpoint.__module__])
    stock = names["get_filesystem"]
    names["get_filesystem"] = functools.partial(wrapper, stock)
    try:
        yield
    finally:
        names["get_filesystem"] = stock


def record_save(callback: pl.callbacks.ModelCheckpoint, step: int, filepath: str) -> None:
    """Updates the callback as its stock `_save_checkpoint` does after a save."""
    callback._last_global_step_saved = step
    callback._last_checkpoint_saved = filepath


def uploads_checkpoints(logger: Any) -> bool:
    """Whether the logger was made with `log_model`."""
    return bool(getattr(logger, "_log_model", False))
