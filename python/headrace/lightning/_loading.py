"""Reads Lightning's checkpoints without a Trainer."""

import io
import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from headrace._base._errors import UsageError
from headrace._base._paths import as_path
from headrace._checkpoint._checkpointer import Checkpointer
from headrace._checkpoint._step_folder import is_checkpoint, reader_of
from headrace._state._user_types._class_names import classes_required
from headrace.lightning import _links, _stock_saves
from headrace.lightning._package import pl
from headrace.lightning._state import as_checkpoint

Loadable = TypeVar("Loadable", bound=pl.LightningModule | pl.LightningDataModule)


def load(path: str | os.PathLike[str], weights_only: bool | None = None) -> dict[str, Any]:
    """Returns Lightning's checkpoint dict, with its tensors on the host.

    `path` is a checkpoint's name or folder, or a run's folder for its newest whole checkpoint.
    Lightning itself reads a stock file, and only then does `weights_only` apply.
    """
    return load_with_folder(path, weights_only)[0]


def load_with_folder(
    path: str | os.PathLike[str], weights_only: bool | None
) -> tuple[dict[str, Any], Path | None]:
    """Returns what `load` does, and the step's folder, which is None for a stock file."""
    if (folder := folder_at(path)) is None:
        options: dict[str, Any] = {} if weights_only is None else {"weights_only": weights_only}
        return pl.plugins.TorchCheckpointIO().load_checkpoint(os.fspath(path), **options), None
    with classes_required():
        folder, state = _read(folder)
    check_is_lightnings(path, state)
    return as_checkpoint(state), folder


def check_is_lightnings(path: str | os.PathLike[str], entries: Container[str]) -> None:
    if "trainer" not in entries:
        raise UsageError(f"{path} was not saved through Lightning; open it with hr.Checkpointer")


def load_from_checkpoint(
    kind: type[Loadable], path: str | os.PathLike[str], **arguments: Any
) -> Loadable:
    """Calls `kind.load_from_checkpoint`. Using this name imports the patch that reads folders."""
    return cast(Loadable, kind.load_from_checkpoint(os.fspath(path), **arguments))


def load_file_or_folder(
    load_file: Callable[..., Any], path: Any, *args: Any, **options: Any
) -> Any:
    """Reads for Lightning's `load_from_checkpoint`, whose own `load_file` fails on a folder."""
    if isinstance(path, str | os.PathLike) and folder_at(path):
        # Going through `load_file` applies `map_location`. We made this pickle, so it is safe.
        content = io.BytesIO()
        torch.save(load(path), content)
        content.seek(0)
        return load_file(content, *args, **options | {"weights_only": False})
    return load_file(path, *args, **options)


def folder_at(path: str | os.PathLike[str]) -> Path | None:
    """Returns the folder that a path leads to, or None for what may be a stock file."""
    if not _links.is_reachable(path):
        return None
    name = as_path("path", path)
    _links.refuse_dangling(name)
    _stock_saves.refuse_lost_save(name)
    return name.resolve() if name.is_dir() else None


def _read(folder: Path) -> tuple[Path, dict[str, Any]]:
    if not is_checkpoint(folder):
        run = Checkpointer(folder, distributed=False)
        step, state = run._load(None, None, 0)
        return run.path(step), state
    with reader_of(folder, distributed=False) as reader:
        return folder, reader.load()
