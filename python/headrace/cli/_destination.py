"""Creates an output folder atomically."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from headrace._base._errors import StorageError, UsageError
from headrace._base._paths import is_url
from headrace._native import CachedLookups, copy_file, sync
from headrace.cli._command_result import message_of


def check_unused(target: Path) -> None:
    if not (target.exists() if is_url(target) else os.path.lexists(target)):
        return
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
    """Uploads the files. The configuration goes last, so no loader takes a part for the whole."""
    CachedLookups.renew()
    check_unused(target)
    files = [each for each in folder.rglob("*") if each.is_file()]
    with contextlib.ExitStack() as undo:
        for file in sorted(files, key=lambda each: _upload_order(each.relative_to(folder))):
            copy_file(file, uploaded := target / file.relative_to(folder))
            undo.callback(uploaded.unlink, missing_ok=True)
        undo.pop_all()


def _upload_order(file: Path) -> tuple[bool, bool, Path]:
    """Sorts last the files by which a loader recognizes a model, and before them the indexes."""
    is_config = str(file) in {"config.json", "adapter_config.json"}
    return is_config, file.name.endswith(".index.json"), file


def _move(folder: Path, final: Path) -> None:
    try:
        folder.rename(final)  # the system lets this replace only an empty folder
    except OSError as error:
        if error.errno in {errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR}:
            raise _already_exists(final) from None
        raise


def _already_exists(target: Path) -> UsageError:
    return UsageError(f"{target} exists and is not an empty folder; export overwrites nothing")
