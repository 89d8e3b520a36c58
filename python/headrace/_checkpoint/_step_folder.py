"""Reads a checkpoint from a folder of any name, such as a trainer or a user may give it."""

import os
from pathlib import Path

from headrace import _native
from headrace._checkpoint._checkpointer import Checkpointer


def is_checkpoint(folder: Path) -> bool:
    """Says whether the folder is one of our checkpoints, whole or not."""
    return folder.is_dir() and (
        _native.has_our_manifest(folder) or _native.looks_like_checkpoint(folder)
    )


def reader_of(folder: Path, *, distributed: bool | None) -> Checkpointer:
    """Returns a checkpointer whose `restore` and `load` read the checkpoint in `folder`."""
    folder = folder.resolve()
    reader = Checkpointer(folder.parent, distributed=distributed)
    reader._only_folder = os.fsencode(folder.name)
    return reader
