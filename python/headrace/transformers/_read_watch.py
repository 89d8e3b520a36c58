"""Notices that code is about to read a checkpoint which is still being written.

After `super()._save_checkpoint`, one subclass only adds files, and another uploads the folder. The
second has to find it whole, and the first should not wait. Python's audit events tell them apart.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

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

    @functools.wraps(stat := os.stat)
    def watched_stat(path: Any, *args: Any, **kwargs: Any) -> Any:
        _audit("os.stat", (path,))
        return stat(path, *args, **kwargs)

    _install_hook()
    # `os.stat` raises no event, but `exists` and `isfile` call it.
    _watchers[thread], os.stat = watcher, watched_stat
    try:
        yield
    finally:
        os.stat = stat
        _watchers.pop(thread, None)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _watchers and event in _EVENTS and (watcher := _watchers.get(threading.get_ident())):
        watcher(event, arguments)
