"""`open`, which reads one checkpoint without a `Checkpointer`, and without other ranks."""

import os
import threading
from collections.abc import Callable, Iterable, MutableMapping
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._checks import whole_number
from headrace._base._errors import DamageError, UsageError, warn_caller
from headrace._base._paths import as_path, is_url
from headrace._checkpoint._step_folder import is_checkpoint
from headrace._foreign import _layouts, _runs
from headrace._framework import _frameworks
from headrace._runtime import _active_runs
from headrace._runtime._stream import load_kernels
from headrace._state._renaming import Rename
from headrace._state._restore import (
    PerRank,
    check_arguments,
    plan_load,
    plan_restore,
    plan_tensor,
)
from headrace._state._restore_plan import RestorePlan


class Checkpoint:
    """One checkpoint, open for reading. `hr.open` makes it.

    Attributes:
        path: Its folder or file.
        step: Its step, or None if another tool wrote it and recorded none.
        metrics: The metrics that were saved with it.
    """

    def __init__(
        self,
        native: _native.Checkpoint,
        path: Path,
        step: int | None,
        metrics: dict[str, float],
        unchecked: Iterable[Path] = (),
    ) -> None:
        self.path = path
        self.step = step
        self.metrics = metrics
        self._native = native
        self._lock = threading.RLock()  # The native checkpoint serves one thread at a time.
        # No checksum would tell if another tool saved over one of these files.
        # An object store compares each object's ETag itself.
        self._versions = {file: _version_of(file) for file in unchecked if not is_url(file)}

    def __repr__(self) -> str:
        return f"<headrace.Checkpoint {str(self.path)!r}, step {self.step}>"

    def load(self, only: Iterable[Any] | None = None, rank: int = 0) -> dict[Any, Any]:
        """Returns the saved state on the host. Modules and the like come as their state dicts.

        `only` lists the top-level entries to read, and `rank` says whose per-rank values.
        """
        rank = whole_number("rank", rank, most=2**31 - 1)
        keys = None if only is None else [only] if isinstance(only, str) else list(only)
        tree: dict[Any, Any] = {}
        self._read(lambda found: plan_load(found, tree, keys, rank))
        return tree

    def tensor(self, entry: Any, name: str) -> Any:
        """Reads one whole tensor to the host. `name` is its dotted path within the entry."""
        result: list[Any] = []
        self._read(lambda found: plan_tensor(found, result, entry, name))
        return result[0]

    def restore(
        self,
        state: MutableMapping[Any, Any],
        *,
        strict: bool = True,
        per_rank: PerRank = None,
        rename: Rename | None = None,
        cast: bool = False,
    ) -> int | None:
        """Fills `state` in place as `Checkpointer.restore` does, and returns the step.

        A rank of a job reads its own shards and values, and does not wait for the other ranks.
        """
        check_arguments(state, per_rank, rename)
        _active_runs.settle("restore")
        load_kernels()
        rank, ranks = _frameworks.rank_and_size()
        self._read(
            lambda found: plan_restore(found, state, per_rank, rank, ranks, rename, cast, strict),
            strict,
        )
        return self.step

    def _read(
        self, make_plan: Callable[[_native.Checkpoint], RestorePlan], strict: bool = True
    ) -> None:
        with self._lock:
            self._check_versions("open it again")
            _native.restore_opened(self._native, make_plan(self._native), bool(strict), self.path)
            self._check_versions("what was read may be wrong, so open and read it again")

    def _check_versions(self, remedy: str) -> None:
        for file, version in self._versions.items():
            if _version_of(file) not in {None, version}:
                raise DamageError(f"{file} has been written since it was opened; {remedy}")


def _version_of(file: Path) -> tuple[int, int] | None:
    """Returns None for a file that has been deleted, and so can no longer change."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def open(path: str | os.PathLike[str], step: int | None = None) -> Checkpoint:  # noqa: A001
    """Opens a checkpoint for reading. It writes nothing, and needs no other rank.

    `path` is one checkpoint, or a run. Of a run it takes `step`, or else the newest checkpoint
    that no rollback has abandoned. A checkpoint may also be a file of `torch.save`, a folder of
    `torch.distributed.checkpoint`, a safetensors file or a Hugging Face folder. None runs any code.
    """
    where = as_path("path", path).absolute()
    with _native.CachedLookups():
        return _open_at(where, None if step is None else whole_number("step", step))


def _open_at(where: Path, step: int | None) -> Checkpoint:
    if where.name == "manifest.json" or _layouts.is_part_of_step(where):
        where = where.parent
    if is_checkpoint(where):
        opened = open_step(where)
    elif foreign := foreign_choice(where, step):
        from headrace._foreign import _reading  # Importing the parsers is slow.

        native, saved_step, unchecked = _reading.read(foreign)
        folder = foreign if foreign.is_dir() else foreign.parent
        opened = Checkpoint(native, foreign, saved_step, {}, map(folder.joinpath, unchecked))
    else:
        _layouts.refuse_unfinished(where)
        opened = _open_in_run(where, step)
    if step not in {None, opened.step}:
        raise UsageError(f"{where} is a checkpoint of step {opened.step}, not of step {step}")
    return opened


def open_step(folder: Path) -> Checkpoint:
    """Opens one of our steps, in a folder of any name."""
    native = _native.Checkpoint(folder)
    summary = native.source.summary
    if summary.nan:
        warn_caller(f"in {folder}, {summary.nan} holds NaN; `headrace ls` shows other steps")
    return Checkpoint(native, folder, summary.step, summary.metrics)


def foreign_choice(path: Path, step: int | None) -> Path | None:
    """Returns the checkpoint that `open` takes at a path, if that is one of another tool."""
    if not path.is_dir():
        return path if _layouts.is_foreign(path) else None
    if steps := _steps_of(path, step):
        newest = steps[-1]
        if not newest.is_stock:
            return None
        if not newest.problem and _layouts.is_foreign(newest.folder):
            return newest.folder
    if step is None and _layouts.is_foreign(path):
        return path
    return _runs.choose_in(path, step) or (path if _layouts.is_foreign(path) else None)


def _open_in_run(run: Path, step: int | None) -> Checkpoint:
    """Opens the newest of a run's steps that can be opened, even while a job deletes older ones."""
    if not run.is_dir():
        unknown = (
            "is not a whole file of torch.save or safetensors; for a part of a folder, open that"
        )
        raise UsageError(f"{run} {unknown if run.exists() else 'does not exist'}")
    damage: dict[Path, str] = {}
    while choices := [each for each in _steps_of(run, step) if each.folder not in damage]:
        chosen = choices[-1]
        try:
            if chosen.problem:
                raise DamageError(chosen.problem)
            opened = open_step(chosen.folder)
        except DamageError as error:
            _native.CachedLookups.renew()
            if chosen.problem or chosen.folder.exists():
                damage[chosen.folder] = str(error)
            continue
        if step is None:
            damage |= {each.folder: each.problem for each in choices if each.problem}
        if damage:
            warn_caller("\n  ".join([f"took {opened.path}, and skipped:", *damage.values()]))
        return opened
    if damage:
        raise DamageError("\n  ".join([f"cannot open a checkpoint in {run}:", *damage.values()]))
    which = "" if step is None else f" of step {step}"
    raise UsageError(f"{run} has no checkpoint{which}; `headrace ls` lists those below a folder")


def _steps_of(run: Path, step: int | None) -> list[_native.StepInfo]:
    """Returns the steps that `open` may take, first choice last."""
    listed = _native.list_steps(run, _native.DirectoryFormat.steps) or _native.list_steps(
        run, _native.DirectoryFormat.hugging_face
    )
    return [each for each in listed if (not each.abandoned if step is None else each.step == step)]
