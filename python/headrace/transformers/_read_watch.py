"""Notices that code is about to read a checkpoint which is still being written.

After `super()._save_checkpoint`, one subclass only adds files, and another uploads the folder. The
second has to find it whole, and the first should not wait. Python's audit events tell them apart.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from headrace import _native

# The first argument of these events is a file, and that of the next ones a folder.
_ON_FILE = {"open", "os.remove", "os.rename", "os.link", "os.symlink", "os.stat"}
_ON_FOLDER = {"os.listdir", "os.scandir", "os.rename", "shutil.copytree", "shutil.rmtree"}
# What another process or thread reads cannot be seen.
_UNSEEN = {
    "subprocess.Popen",
    "os.system",
    "os.fork",
    "os.posix_spawn",
    "_thread.start_new_thread",
    "_thread.start_joinable_thread",
}
_EVENTS = _ON_FILE | _ON_FOLDER | _UNSEEN
_TENSOR_FILES = (".safetensors", ".safetensors.index.json", "manifest.json")

_watchers: dict[int, Callable[[str, tuple[Any, ...]], None]] = {}  # by thread
# The threads that watch share one wrapper of `os.stat`, and the last of them removes it.
_threads: set[int] = set()
_unwrap, _lock = contextlib.ExitStack(), threading.Lock()


@contextlib.contextmanager
def watch_for_reads(
    folder: Path, names: Collection[str], complete: Callable[[], None]
) -> Iterator[None]:
    """Calls `complete` before this thread first lists `folder` or touches a file that is due there.

    Those files are the tensors' and the ones in `names`.
    """
    thread, real = threading.get_ident(), Path(os.path.realpath(folder))

    def is_read(event: str, arguments: tuple[Any, ...]) -> bool:
        if event in _UNSEEN:
            return True
        if not isinstance(arguments[0], str | bytes | os.PathLike):
            return False
        path = Path(os.path.realpath(os.fsdecode(arguments[0])))
        if event in _ON_FOLDER and path in {real, real.parent}:
            return True
        is_written = event == "open" and arguments[2] & os.O_TRUNC
        is_due = path.name in names or (path.name.endswith(_TENSOR_FILES) and not is_written)
        return event in _ON_FILE and path.parent == real and is_due

    def watcher(event: str, arguments: tuple[Any, ...]) -> None:
        del _watchers[thread]  # The calls below raise events too.
        if is_read(event, arguments):
            complete()
        else:
            _watchers[thread] = watcher

    with _lock:
        if not _threads:
            _unwrap.enter_context(_reporting_stat())
        _threads.add(thread)
    _watchers[thread] = watcher
    try:
        _native.set_audit_hook(_audit)
        yield
    finally:
        _native.set_audit_hook(None)
        _watchers.pop(thread, None)
        with _lock:
            _threads.remove(thread)
            if not _threads:
                _unwrap.close()


@contextlib.contextmanager
def _reporting_stat() -> Iterator[None]:
    """Wraps `os.stat`, which raises no event, though `exists` and `isfile` call it."""

    @functools.wraps(stat := os.stat)
    def watched_stat(path: Any, *args: Any, **kwargs: Any) -> Any:
        _audit("os.stat", (path,))
        return stat(path, *args, **kwargs)

    # `shutil` looks the function up in these sets.
    sets = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)
    for each in sets:
        if stat in each:
            each.add(watched_stat)
    os.stat = watched_stat
    try:
        yield
    finally:
        os.stat = stat
        for each in sets:
            each.discard(watched_stat)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (watcher := _watchers.get(threading.get_ident())):
        watcher(event, arguments)
