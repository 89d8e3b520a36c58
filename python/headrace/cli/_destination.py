"""Creates an output folder atomically."""

import contextlib
import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from headrace._base._errors import StorageError, UsageError
from headrace._base._paths import is_url
from headrace._native import CachedLookups, copy_file, create_file, sync
from headrace.cli._command_result import message_of

# An export to a URL holds this object while it uploads, so that two never mix their files.
_LOCK = ".headrace-export"


def check_unused(target: Path) -> None:
    if not (target.exists() if is_url(target) else os.path.lexists(target)):
        return
    if is_url(target) and (target / _LOCK).exists():
        raise _locked(target)
    if not target.is_dir() or any(target.iterdir()):
        raise _already_exists(target)
    if not is_url(target) and (target.samefile(".") or target.resolve().is_mount()):
        raise UsageError(f"{target} cannot be replaced; name a new folder in it")


@contextlib.contextmanager
def building(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, which is synced and renamed to `target` if the block succeeds."""
    if is_url(target):
        with tempfile.TemporaryDirectory(prefix="headrace-export-") as local:
            yield Path(local)
            _upload(Path(local), target)
        return
    final = target.resolve()
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".headrace-export-", dir=final.parent) as hidden:
            # The result is a subfolder, because only its owner can open a temporary folder.
            folder = Path(hidden, "result")
            folder.mkdir()
            yield folder
            for each in [*folder.rglob("*"), folder]:
                sync(each)
            _move(folder, final)
        sync(final.parent)
    except StorageError:
        raise  # it names its file
    except OSError as error:
        raise StorageError(error.errno, f"cannot make {target}: {message_of(error)}") from None


def _upload(folder: Path, target: Path) -> None:
    """Uploads the files in an order in which no loader can take a part of them for the whole.

    After a failure it leaves the files and the lock, since the failed upload may yet arrive.
    """
    lock = target / _LOCK
    try:
        create_file(lock, uuid.uuid4().hex)  # The token tells a repeated request from a rival's.
    except StorageError as error:
        if error.errno == errno.EEXIST:
            raise _locked(target) from None
        raise
    CachedLookups.renew()
    if any(each != lock for each in target.iterdir()):
        lock.unlink(missing_ok=True)
        raise _already_exists(target)
    files = [each.relative_to(folder) for each in folder.rglob("*") if each.is_file()]
    for file in sorted(files, key=_upload_order):
        copy_file(folder / file, target / file)
    lock.unlink(missing_ok=True)


def _upload_order(file: Path) -> tuple[bool, bool, int, Path]:
    """Sorts the index first, so that a loader knows which weights it lacks, and the weights last.

    Those of the default adapter follow those in subfolders.
    """
    is_index = file.name.endswith(".index.json")
    return not is_index, file.suffix == ".safetensors", -len(file.parts), file


def _move(folder: Path, final: Path) -> None:
    try:
        folder.rename(final)  # the system lets this replace only an empty folder
    except OSError as error:
        if error.errno in {errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR}:
            raise _already_exists(final) from None
        raise


def _locked(target: Path) -> UsageError:
    return UsageError(
        f"another export is writing to {target}, or did not finish; if none is running, "
        f"delete everything there, including the object {_LOCK}"
    )


def _already_exists(target: Path) -> UsageError:
    return UsageError(f"{target} exists and is not an empty folder; export overwrites nothing")
