"""`follow`, which reads the checkpoints of a run while a job writes them."""

import math
import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path

from headrace import _native
from headrace._base._checks import seconds
from headrace._base._errors import DamageError, Error, UsageError, warn_caller
from headrace._base._paths import as_path, is_url
from headrace._checkpoint import _open
from headrace._checkpoint._open import Checkpoint
from headrace._foreign import _runs

# The directory is polled, because a network mount sends no notice of another machine's changes. A
# pause is a hundredth of the wait so far, within these bounds in seconds.
_PAUSES = 0.002, 0.1
_STORE_PAUSES = 0.05, 2.0  # An object store charges for each request.
# A pause is also long enough that polling takes no more than this share of a core.
_POLLING_SHARE = 0.05
# Each file is open twice, and a loop holds one checkpoint while it opens the next.
_DESCRIPTORS_FOR_A_FILE = 4
_SPARE_DESCRIPTORS = 512


def follow(path: str | os.PathLike[str], timeout: float | None = None) -> Iterator[Checkpoint]:
    """Yields a run's newest checkpoint, and then each newer one as it is committed.

    It skips those that were superseded while the caller was busy, and ends once it has waited
    `timeout` seconds in vain. The directory need not exist yet.

    On a local disk, a yielded checkpoint stays readable after retention has deleted it. Its space
    is freed when the last reference to it goes. On NFS or in an object store, reading it then
    raises a `DamageError` that says so.
    """
    run = as_path("path", path).absolute()
    if run.is_file() or _native.has_our_manifest(run):
        raise UsageError(f"{run} is not a run's directory; pass the one that holds the steps")
    limit = math.inf if timeout is None else seconds("timeout", timeout, may_be_zero=True)
    follower = _Follower(run)
    # Unlike a generator's variables, this keeps no reference to the last checkpoint.
    return iter(lambda: follower.await_newer(limit), None)


class _Follower:
    def __init__(self, run: Path) -> None:
        formats = _native.DirectoryFormat.steps, _native.DirectoryFormat.hugging_face
        self._catalogs = [_native.Catalog(run, each) for each in formats]
        self._run = run
        self._shortest_pause, self._longest_pause = _STORE_PAUSES if is_url(run) else _PAUSES
        self._settled_names: object = None  # What an object store held when it had nothing new.
        self._last = (-1, -1)  # The order of the checkpoint that was last yielded.
        self._warned: set[Path] = set()
        if not self._list() and (foreign := _runs.checkpoints_in(run)):
            warn_caller(
                f"follow waits for steps of headrace or of a Hugging Face Trainer in {run}, and "
                f"will not yield others such as {foreign[-1].name}; read those with hr.open"
            )

    def await_newer(self, timeout: float) -> Checkpoint | None:
        start = time.monotonic()
        while True:
            before = time.thread_time()
            if opened := self._poll():
                return opened
            waited = time.monotonic() - start
            if waited >= timeout:
                return None
            pause = min(max(waited / 100, self._shortest_pause), self._longest_pause)
            pause = max(pause, (time.thread_time() - before) / _POLLING_SHARE)
            time.sleep(min(pause, timeout - waited))

    def _poll(self) -> Checkpoint | None:
        if not is_url(self._run):
            return self._open_newer()
        # A listing reads every manifest, so it waits until a name or the run's head has changed.
        with _native.CachedLookups():
            names = list(self._run.iterdir()), _native.status(self._run / ".headrace/head")
            if names == self._settled_names:
                return None
            opened = self._open_newer()
            # A step that another tool is uploading becomes whole with no change to either.
            listed = {each.folder for each in self._list() if not each.problem} - self._warned
            steps = [each for each in names[0] if each.name.startswith(("step-", "checkpoint-"))]
        self._settled_names = names if not opened and listed.issuperset(steps) else None
        return opened

    def _open_newer(self) -> Checkpoint | None:
        """Opens the newest whole checkpoint that is newer than the last one, if there is any."""
        listed = self._list()
        for each in listed:
            if each.problem and not each.is_stock:
                self._warn(each.folder, each.problem)
        for each in reversed(listed):
            if each.problem or _order_of(each) <= self._last:
                break
            if each.abandoned:
                continue
            try:
                return self._take(each)
            except Error as error:
                _native.CachedLookups.renew()
                if _order_of(each) not in map(_order_of, self._list()):
                    return self._open_newer()  # The writer has just deleted or replaced it.
                if not isinstance(error, DamageError):
                    raise
                # The next poll tries it again, since a copy of it may still be under way.
                self._warn(each.folder, str(error))
        return None

    def _list(self) -> list[_native.StepInfo]:
        return self._catalogs[0].list() or self._catalogs[1].list()

    def _take(self, listed: _native.StepInfo) -> Checkpoint:
        opened = _open.open(listed.folder) if listed.is_stock else _open.open_step(listed.folder)
        source = opened._native.source
        _allow_descriptors(_DESCRIPTORS_FOR_A_FILE * len(source.files()) + _SPARE_DESCRIPTORS)
        source.hold_files()
        # The step may have been replaced since it was listed.
        sequence = listed.sequence if listed.is_stock else source.summary.sequence
        self._last = (max(sequence, listed.sequence), listed.step)
        self._warned.discard(listed.folder)
        return opened

    def _warn(self, folder: Path, problem: str) -> None:
        if folder not in self._warned:
            self._warned.add(folder)
            warn_caller(f"follow skips {folder} for as long as it is not whole: {problem}")


def _order_of(listed: _native.StepInfo) -> tuple[int, int]:
    return listed.sequence, listed.step


def _allow_descriptors(count: int) -> None:
    """Raises the process's soft limit on open files, which is often only 1,024, if it is lower."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
