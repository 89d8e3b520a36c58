"""Collects the files that a subclass writes into `checkpoint-N` before that is committed."""

import shutil
from pathlib import Path


class Draft:
    """The folder `checkpoint-N` as a subclass sees it.

    A subclass makes the folder's path by itself, so it has to find a folder there. That holds only
    its own files, and so never passes for a finished checkpoint. The files move out as soon as the
    subclass has returned, and come back with the commit.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._existed = folder.exists()
        self._before = {name: _version(path) for name, path in files_in(folder).items()}

    def take(self, into: Path) -> dict[str, Path]:
        """Moves the files that have been written to a new folder, and returns them by name."""
        if not self._existed and self._folder.is_dir() and not into.exists():
            into.parent.mkdir(parents=True, exist_ok=True)
            self._folder.rename(into)
        # An earlier save of the step keeps its files until the commit replaces it.
        for name, path in files_in(self._folder).items():
            if self._before.get(name) != _version(path):
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                if name in self._before:
                    shutil.copyfile(path, into / name)
                else:
                    path.rename(into / name)
        return files_in(into)


def files_in(folder: Path) -> dict[str, Path]:
    """Returns the files under a folder, which need not exist, by their relative paths."""
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
