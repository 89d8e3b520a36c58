"""The writer's side of an output folder. Checkpoints enter and leave it by one rename each."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from headrace._errors import StorageError
from headrace._sync import sync
from headrace.transformers._folders import folder_of, folders_in, is_finished

# The Trainer pushes all of its output folder to the Hub, but for names that start like this.
WORKSHOP = "_headrace"


def staging_in(run: Path) -> Path:
    """Where a checkpointer commits a step, before that gets its name in the output folder."""
    return run / WORKSHOP / "saving"


def undo_broken_replacements(run: Path) -> None:
    """A kill between the two renames of a replacement leaves the old checkpoint aside."""
    for folder in folders_in(run / WORKSHOP / "replaced"):
        if not (run / folder.name).exists():
            folder.rename(run / folder.name)
            sync(run)


class Output:
    """Holds the folder's lock until it is closed. Every call blocks."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._workshop = run / WORKSHOP
        self._published: list[Path] = []
        with _storage_errors():
            self._workshop.mkdir(parents=True, exist_ok=True)
            sync(run.parent)
            self._lock = (self._workshop / "lock").open("wb")
            try:
                self._take_lock()
                self._clear_workshop()
            except BaseException:
                self._lock.close()
                raise

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder, for code that can only write to one."""
        folder = self._workshop / "scratch"
        with _storage_errors():
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder)

    def publish(self, staged: Path, step: int, files: Mapping[str, bytes]) -> None:
        """Adds `files` to a committed step, and makes it `checkpoint-N`, durably."""
        target = folder_of(self._run, step)
        with _storage_errors():
            for name, content in files.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(content)
            for path in {each for name in files for each in (Path(name), *Path(name).parents)}:
                sync(staged / path)
            if os.path.lexists(target):
                self._replace(staged, target)
            else:
                staged.rename(target)
                sync(self._run)
        self._published = [*(each for each in self._published if each != target), target]

    def rotate(self, limit: int, protected: set[Path]) -> None:
        """Deletes the oldest checkpoints over `limit`, but none of `protected`."""
        with _storage_errors():
            folders = folders_in(self._run)
            if len(folders) <= limit:
                return
            # After a rollback, what this run wrote is newer than the higher steps of the last.
            ages = {folder: age for age, folder in enumerate(self._published)}
            folders.sort(key=lambda each: (each in ages or is_finished(each), ages.get(each, -1)))
            kept = {each.resolve() for each in protected}
            expendable = [each for each in folders if each.resolve() not in kept]
            for folder in expendable[: len(folders) - limit]:
                if not folder.is_symlink():  # which leads to another run's checkpoint
                    self._delete(folder)

    def close(self) -> None:
        with self._lock, _storage_errors():
            self._clear_workshop()

    def _take_lock(self) -> None:
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forked workers do not get it
        except OSError as error:
            if error.errno in {errno.EACCES, errno.EAGAIN}:
                raise StorageError(errno.EBUSY, f"another Trainer holds {self._run}") from None
            if error.errno not in {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}:
                raise

    def _clear_workshop(self) -> None:
        undo_broken_replacements(self._run)
        for path in self._workshop.iterdir():
            if path.is_dir():
                shutil.rmtree(path)

    def _replace(self, staged: Path, target: Path) -> None:
        aside = self._workshop / "replaced"
        aside.mkdir()
        sync(self._workshop)
        target.rename(aside / target.name)
        sync(aside)
        staged.rename(target)
        sync(self._run)
        self._delete(aside)

    def _delete(self, folder: Path) -> None:
        doomed = folder.rename(self._workshop / "removing")
        sync(folder.parent)  # or a power cut could bring the folder back without its files
        shutil.rmtree(doomed)


@contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, StorageError) or error.errno is None:
            raise
        raise StorageError(error.errno, error.strerror, error.filename) from error
