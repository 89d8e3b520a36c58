"""Keeps a stock save to one of our names from being lost.

A name leads to a folder, so the stock code would put its files inside that step, with no error.
"""

import functools
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from headrace._base._errors import UsageError
from headrace._base._paths import as_path, is_url
from headrace._checkpoint._step_folder import is_checkpoint
from headrace.lightning import _links
from headrace.lightning._package import pl

# Lightning writes its file under such a name, and then moves it to the name that it was given.
_TEMPORARY_NAME = re.compile(r"tmp\w{8}")
# The runs in object stores that this process's callbacks have had.
runs_in_stores: set[Path] = set()


def guard() -> None:
    """Makes this process's stock saves replace our links, or raise where they cannot."""
    plugin: Any = pl.plugins.TorchCheckpointIO
    save_file = plugin.save_checkpoint

    @functools.wraps(save_file)
    def replacing(io: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        name = Path(path)
        if not (name.is_symlink() and is_checkpoint(name)):
            _refuse_ours(path)
            save_file(io, checkpoint, path, *args, **kwargs)
            return
        draft = name.with_name(f".{name.name}.{os.getpid()}.draft")
        try:
            save_file(io, checkpoint, draft, *args, **kwargs)
            draft.replace(name)
        finally:
            draft.unlink(missing_ok=True)

    plugin.save_checkpoint = replacing
    for strategy in (pl.strategies.FSDPStrategy, pl.strategies.ModelParallelStrategy):
        _guard_strategy(strategy)


def _guard_strategy(strategy: Any) -> None:
    save_folder = strategy.save_checkpoint

    @functools.wraps(save_folder)
    def refusing(owner: Any, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        _refuse_ours(filepath)
        save_folder(owner, checkpoint, filepath, *args, **kwargs)

    strategy.save_checkpoint = refusing


def _refuse_ours(path: Any) -> None:
    # Other URLs are left alone, since only fsspec may have their credentials.
    is_known = not _links.is_remote(path) or any(
        f"{path}".startswith(f"{run}/") for run in runs_in_stores
    )
    if is_known and is_checkpoint(as_path("path", path)):
        raise UsageError(
            f"{path} is a checkpoint of headrace, which this stock save cannot replace; save under "
            "another name, or give the Trainer hr.lightning.ModelCheckpoint"
        )


def refuse_lost_save(name: Path) -> None:
    """Raises if a process without `guard` has saved into the step behind a name."""
    if is_url(name) or not (name.is_symlink() and is_checkpoint(name)):
        return
    for file in name.resolve().iterdir():
        is_file = _TEMPORARY_NAME.fullmatch(file.name) and zipfile.is_zipfile(file)
        if is_file or file.name == "meta.pt":
            remedy = (
                f"`mv -T {file} NAME` gives it the name that it was meant for"
                if is_file
                else "move meta.pt, .metadata and the .distcp files to a folder of their own"
            )
            raise UsageError(
                f"stock Lightning has saved to a name of {file.parent}, and its checkpoint landed "
                f"inside that step as {file.name}, so {name} may be out of date; {remedy}"
            )
