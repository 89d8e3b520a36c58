"""Gives the stock code local files for a run whose output directory is in an object store.

The stock code and subclasses open paths by themselves. They take "s3://bucket/run" for a relative
path, so that local folder has the logs, and whatever a subclass writes until it is committed.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import UsageError
from headrace._base._paths import as_path, is_url
from headrace._checkpoint._step_folder import is_checkpoint

# In a local copy, this file has the URL of the checkpoint.
_SOURCE = "headrace-source.txt"


def location_of(folder: str) -> Path:
    """Returns a folder's path or URL, or for a local copy the URL of its checkpoint."""
    if is_url(folder):
        return as_path("checkpoint", folder)
    source = Path(folder, _SOURCE)
    return as_path("checkpoint", source.read_text()) if source.is_file() else Path(folder)


@contextlib.contextmanager
def local_copy(folder: str | None) -> Iterator[str | None]:
    """Yields a local folder with the checkpoint's files, but for those that we read in place."""
    if folder is None or not is_url(folder):
        yield folder
        return
    remote = location_of(folder)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, remote.name)
        copy.mkdir()
        listed = set()
        if is_checkpoint(remote):
            source = _native.CheckpointSource(remote)
            for index, (name, _, is_attached) in enumerate(source.files()):
                listed.add(name)
                if is_attached:
                    with (copy / name).open("wb") as file:
                        source.read_file(index, file.write)
            listed.add("manifest.json")
            (copy / _SOURCE).write_text(str(remote))
        elif not remote.is_dir():
            raise UsageError(f"{remote} is no checkpoint; `headrace ls` lists those of a run")
        for path in remote.rglob("*"):
            if (name := str(path.relative_to(remote))) not in listed and path.is_file():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                with path.open("rb") as stored, (copy / name).open("wb") as file:
                    shutil.copyfileobj(stored, file, 8 << 20)
        yield str(copy)


def refuse_in_store(args: Any, reason: str) -> None:
    """Raises if the output directory is a URL, where `reason` would use a local folder instead."""
    if is_url(args.output_dir):
        raise UsageError(
            f"checkpoints cannot go to {args.output_dir} with {reason}, which needs them on a file "
            "system; give the trainer a local output_dir"
        )
