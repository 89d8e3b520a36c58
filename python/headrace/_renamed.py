"""A checkpoint whose folder may have any name, as trainers and people give them."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from headrace import _native
from headrace._checkpointer import Checkpointer
from headrace._errors import Error


def is_checkpoint(folder: Path) -> bool:
    """Whether it is one of ours, whole or not."""
    return folder.is_dir() and (
        _native.has_our_manifest(folder) or _native.looks_like_checkpoint(folder)
    )


@contextlib.contextmanager
def reader_of(folder: Path, *, distributed: bool) -> Iterator[tuple[Checkpointer, int]]:
    """A checkpointer that has `folder` as its only step, and the number of that."""
    folder = folder.absolute()
    step = _native.summary_of(folder).step
    # It finds only folders named step-N, and this one may be on a read-only disk.
    with (
        tempfile.TemporaryDirectory() as directory,
        Checkpointer(directory, distributed=distributed) as checkpointer,
    ):
        link = checkpointer.path(step)
        link.symlink_to(folder)
        try:
            yield checkpointer, step
        except Error as error:
            error.args = (str(error).replace(str(link), str(folder)),)
            if isinstance(error, OSError) and error.strerror:
                error.strerror = error.strerror.replace(str(link), str(folder))
            raise
