"""The writer's side of an output folder. Checkpoints enter and leave it by one rename each."""

import errno
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from headrace._errors import StorageError
from headrace._history import Resume
from headrace._native import DirectoryLock, remove_tree, sync
from headrace.transformers._folders import commits_in, folder_of, folders_in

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

    def __init__(self, run: Path, resume: Resume | None) -> None:
        """`resume` is what the job knows of the folder, if it has read or written there."""
        self._run = run
        self._workshop = run / WORKSHOP
        self._has_published = False
        self._lock = DirectoryLock(run, self._workshop)
        try:
            with _storage_errors():
                self._clear_workshop()
                self.newest = commits_in(run).newest
            if resume and self.newest > resume.newest:
                raise StorageError(
                    errno.EBUSY,
                    f"another job has saved a checkpoint to {run} since this one resumed; stop "
                    "one of the two and resume again, or use another output_dir",
                )
        except BaseException:
            self._lock.release()
            raise

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder, for code that can only write to one."""
        self._lock.renew()
        folder = self._unused_path("scratch")
        with _storage_errors():
            folder.mkdir()
            try:
                yield folder
            finally:
                remove_tree(folder)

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
            if not self._has_published:  # only a job's first commit can begin a rollback
                commits_in(self._run).record_rollback(self._workshop)
        self._has_published = True

    def rotate(self, limit: int, protected: set[Path]) -> None:
        """Deletes the oldest checkpoints over `limit`, but none of `protected`.

        Unfinished and abandoned ones go first. Unless the limit is 0, the last checkpoint whose
        parameters have no NaN stays too.
        """
        with _storage_errors():
            folders = folders_in(self._run)
            if len(folders) <= limit:
                return
            commits = commits_in(self._run)
            ages = {folder: age for age, folder in enumerate(commits.summaries)}
            folders.sort(
                key=lambda each: (each in ages, each not in commits.abandoned, ages.get(each, -1))
            )
            last_good = commits.last_good() if limit else None
            kept = {each.resolve() for each in (*protected, last_good) if each}
            expendable = [each for each in folders if each.resolve() not in kept]
            for folder in expendable[: len(folders) - limit]:
                if not folder.is_symlink():  # which leads to another run's checkpoint
                    self._delete(folder)

    def close(self) -> None:
        try:
            if self._lock.is_held():  # or what is there now may be another job's
                with _storage_errors():
                    self._clear_workshop()
        finally:
            self._lock.release()

    def _unused_path(self, purpose: str) -> Path:
        """A network mount may keep an earlier folder for a while, so no name is used twice."""
        return self._workshop / f"{purpose}-{uuid.uuid4().hex}"

    def _clear_workshop(self) -> None:
        undo_broken_replacements(self._run)
        for path in list(self._workshop.iterdir()):
            if path.is_dir():
                self._delete(path)

    def _replace(self, staged: Path, target: Path) -> None:
        aside = self._workshop / "replaced"
        aside.mkdir(exist_ok=True)
        sync(self._workshop)
        target.rename(aside / target.name)
        sync(aside)
        staged.rename(target)
        sync(self._run)
        self._delete(aside)

    def _delete(self, folder: Path) -> None:
        """What is in use on a network mount stays until the next rotation, or the close."""
        try:
            doomed = folder.rename(self._unused_path("removing"))
        except OSError as error:
            if error.errno == errno.EBUSY:
                return
            raise
        sync(folder.parent)  # or a power cut could bring the folder back without its files
        remove_tree(doomed)


@contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, StorageError) or error.errno is None:
            raise
        raise StorageError(error.errno, error.strerror, error.filename) from error
