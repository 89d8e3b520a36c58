"""`Checkpointer`, which flattens a job's state and hands it to the C++ checkpointer."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat

from headrace import _native
from headrace._base import _preemption, _signals
from headrace._base._checks import one_of, printable, seconds, whole_number
from headrace._base._errors import UsageError
from headrace._base._loop_recording import recording
from headrace._base._paths import as_path
from headrace._checkpoint import _staging
from headrace._checkpoint._keep import Keep, native_keep
from headrace._checkpoint._ranks import Ranks
from headrace._checkpoint._save_arguments import SaveFiles, attachments_as_bytes, metrics_as_floats
from headrace._checkpoint._save_task import SaveTask
from headrace._checkpoint._snapshot import SnapshotOptions
from headrace._checkpoint._trained_objects import TrainedObjects
from headrace._framework import _frameworks
from headrace._framework._frameworks import TrainingFramework
from headrace._framework._memory_headroom import SnapshotBuffer
from headrace._framework._optimizer_step_tracker import between_steps
from headrace._runtime import _active_runs
from headrace._runtime._stream import load_kernels
from headrace._state._flatten import FlatState
from headrace._state._renaming import Rename
from headrace._state._restore import PerRank, check_arguments, check_state, plan_load, plan_restore


class Checkpointer:
    """Saves a job's state to a directory while training goes on, and restores it exactly.

    Args:
        directory: A folder, or a URL such as "s3://bucket/run". It is made at the first save. One
            writer holds it; any number may read.
        keep: Which checkpoints stay. `None` deletes nothing, and 3 is `Keep(last=3)`.
        memory_budget: Bytes of host memory for staging; by default the size of the state.
        distributed: `False` saves from this process alone. Otherwise the job's ranks save together,
            and each of them calls `save`, `restore`, `ready` and `stopping`.
        timeout: Seconds to wait for another rank, also while that is still writing.
        overwrite: Lets this job replace, and `keep` delete, the steps of a run that it did not
            resume. It also lets `restore` start afresh beside another tool's checkpoints.
        snapshot: How tensors on a device are captured. Both modes first copy what fits into spare
            device memory. With "auto", the current stream waits until the rest is on the host. With
            "fenced", only the next optimizer step waits, and the save fails if parameters or
            optimizer state change before that step.
        signals: What `stopping` reports, by number or name, caught from now on. By default it
            reports SIGTERM, which is caught from its first call on.
        local: A folder on each node's own disk. A save commits there, and is copied to `directory`
            in the background. `wait` and `close` finish that copy.
        incremental: Takes the files of tensors whose bytes have not changed from earlier steps, as
            hard links or as copies on the server, instead of writing them again.
    """

    _FORMAT = _native.DirectoryFormat.steps
    _only_folder = b""  # If set, reads take the folder of this name instead of choosing a step.

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: Keep | int | None = None,
        memory_budget: int | None = None,
        distributed: bool | None = None,
        timeout: float = 600,
        overwrite: bool = False,
        snapshot: Literal["auto", "fenced"] = "auto",
        signals: _preemption.Signals | None = None,
        *,
        local: str | os.PathLike[str] | None = None,
        incremental: bool = False,
    ) -> None:
        one_of("snapshot", snapshot, ("auto", "fenced"))
        one_of("distributed", distributed, (None, True, False))
        one_of("incremental", incremental, (True, False))
        timeout = seconds("timeout", timeout)
        if memory_budget is not None:
            memory_budget = whole_number("memory_budget", memory_budget)

        stop_signals = _preemption.signal_numbers(signals)

        self._snapshot = SnapshotOptions(memory_budget, snapshot == "fenced", bool(incremental))
        self._ranks = Ranks(timeout, may_join=distributed is None or bool(distributed))
        self._trained = TrainedObjects({})
        self._last_step = -1  # That of the latest save.
        self._native = _native.Checkpointer(
            as_path("directory", directory),
            None if keep is None else native_keep(keep),
            memory_budget,
            None if distributed is None else bool(distributed),
            bool(overwrite),
            self._snapshot.fenced,
            timeout,
            stop_signals,
            self._FORMAT,
            "" if local is None else _local_folder(local),
            self._snapshot.incremental,
        )
        self._listener = _preemption.SignalListener(stop_signals)
        if stop_signals:
            self._listener.arm()
        recording.has_checkpointer = True
        _watch_steps()
        load_kernels()

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        metrics: Mapping[str, SupportsFloat] | None = None,
        files: Mapping[str, str | bytes] | None = None,
    ) -> SaveTask:
        """Saves `state` as it is now. The task ends at the commit, and returns the step's folder.

        The call first waits for the previous save, and raises its failure if nobody has seen it.
        `files` maps names such as "config.json" to their contents.
        """
        return self._save(step, state, metrics or {}, lambda: SaveFiles(files or {}))

    def restore(
        self,
        state: MutableMapping[Any, Any],
        step: int | None = None,
        strict: bool = True,
        per_rank: PerRank = None,
        rename: Rename | None = None,
        cast: bool = False,
    ) -> int | None:
        """Fills `state` in place, and returns the step, or `None` on a first run.

        With no `step`, it takes the newest whole checkpoint that no rollback has abandoned, and
        warns of any that it skips. It lists all mismatches in one error before it writes anything.
        With `strict=False` it warns of them instead.

        `per_rank` applies when the number of ranks has changed, to the entries that differed
        between the ranks that saved them. It is "first" or "skip", or a dict of those by entry.

        `rename` takes a saved tensor's name within its entry, and returns its name in `state`, or
        None to skip it. With `cast`, a tensor may have another floating-point type than was saved.
        """
        check_arguments(state, per_rank, rename)
        _active_runs.settle("restore")
        self._join("restore")
        load_kernels()
        into_other_objects = self._trained.differs_from(state)
        taken = self._read(
            lambda found: plan_restore(
                found, state, per_rank, self._ranks.rank, self._ranks.size, rename, cast, strict
            ),
            step,
            strict,
            alone=self._ranks.not_a_rank is not None,
            into_other_objects=into_other_objects,
        )
        _staging.reserve_for(state, self._native, self._ranks.size)
        if not into_other_objects:
            self._trained = TrainedObjects(state)
        return taken

    def load(
        self, step: int | None = None, only: Iterable[Any] | None = None, rank: int = 0
    ) -> dict[Any, Any]:
        """Returns the saved state on the host. Modules and the like come as their state dicts.

        `only` lists the top-level entries to read, and `rank` says whose per-rank values. Sharded
        tensors come whole, and no other rank takes part. The job counts as resumed only if its
        next save is at or above the loaded step.
        """
        try:
            return self._load(step, only, rank)[1]
        except UsageError:
            directory = self.path(0).parent
            if self.steps() or not _native.list_steps(directory, _TrainerFolder._FORMAT):
                raise
        return _TrainerFolder(directory, distributed=False)._load(step, only, rank)[1]

    def ready(self) -> bool:
        """Whether a save could start now on every rank, without waiting for storage."""
        self._join("ready")
        return self._native.ready()

    def stopping(self) -> bool:
        """Whether any rank has received SIGTERM, or one of `signals`.

        From the first call on, the signal no longer ends the process. If no call reports it,
        `close` delivers it.
        """
        self._join("stopping")
        stopping = self._native.stopping()
        recording.stops += stopping
        self._listener.arm()
        return stopping

    def steps(self) -> list[int]:
        """Returns the committed steps, oldest commit first."""
        return self._native.steps()

    def metrics(self) -> dict[int, dict[str, float]]:
        """Returns the metrics that each committed step was saved with, by step."""
        return self._native.metrics()

    def pin(self, step: int) -> None:
        """Exempts a step from retention, for later jobs too. It is durable when this returns.

        Any rank may call it, and so may another process while the job runs. If that step's save is
        in flight, it waits for the commit.
        """
        self._native.pin(self._after_save_of(step))

    def unpin(self, step: int) -> None:
        """Removes a step's pin, if it has one. Retention may delete it after the next commit."""
        self._native.unpin(self._after_save_of(step))

    def path(self, step: int) -> Path:
        """Returns the folder of a step, whether or not the step exists."""
        return self._native.path(whole_number("step", step))

    def remove(self, step: int) -> None:
        """Deletes one checkpoint, after the save in flight. Only rank 0 acts on it."""
        self._native.await_ready()
        self._native.await_copy()
        self._native.remove(whole_number("step", step))

    def wait(self) -> None:
        """Blocks until the save in flight has ended, and raises a failure that nobody has seen.

        With `local`, it also waits until `directory` has the newest step and the pinned ones.
        """
        self._native.wait()

    def close(self) -> None:
        """Waits, and releases the directory, threads and memory. Reading still works afterwards."""
        self._native.await_ready()
        self._native.await_copy()
        try:
            with self._listener.closing():
                self._native.close()
        finally:
            _native.drop_released()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _after_save_of(self, step: int) -> int:
        """Checks and returns `step`, after a wait for its save that Ctrl-C can interrupt."""
        number = whole_number("step", step)
        if number == self._last_step:
            self._native.await_ready()
        return number

    def _save(
        self,
        step: int,
        state: Mapping[Any, Any],
        metrics: Mapping[str, Any],
        gather_files: Callable[[], SaveFiles],
    ) -> SaveTask:
        """Starts a save, and calls `gather_files` once the previous save has ended.

        If `gather_files` raises on one rank, the save fails on all.
        """
        if _signals.in_handler():
            raise UsageError(
                "a signal handler can run in the middle of a step, so it cannot save; "
                "check stopping(), or a flag that the handler sets, in the training loop"
            )
        stats = _native.SaveStats()
        with _signals.child_exits_deferred():
            task = self._start_save(step, state, metrics, gather_files, stats)
        self._trained = TrainedObjects(state)
        self._last_step = whole_number("step", step)
        return SaveTask(task, self._last_step, self._native.commit_path(self._last_step), stats)

    def _start_save(
        self,
        step: int,
        state: Mapping[Any, Any],
        metrics: Mapping[str, Any],
        gather_files: Callable[[], SaveFiles],
        stats: _native.SaveStats,
    ) -> _native.Task:
        _active_runs.settle("save")
        adapters = self._join(f"save of step {step}")
        if self._ranks.not_a_rank:
            raise UsageError(
                f"{self._ranks.not_a_rank}; to save from this process alone, give it a "
                "directory of its own and pass distributed=False"
            )
        self._native.await_ready()
        self._native.await_backlog()

        with between_steps(), contextlib.ExitStack() as stack:
            stack.callback(_native.drop_released)
            number = -1
            try:
                number = whole_number("step", step)
                check_state(state, Mapping)
                numbers, files = metrics_as_floats(metrics), gather_files()
                files = files._replace(attached=attachments_as_bytes(files.attached))
                flat = FlatState.of(state, self._ranks.size)
                stack.callback(flat.release)
                # Once the offload is queued, the framework's allocator keeps the buffers for it.
                buffers: list[SnapshotBuffer] = []
                stack.callback(buffers.clear)
                views, fenced, uses = self._snapshot.prepare(
                    flat, adapters, buffers, self._native, self._ranks.size
                )
            except Exception as error:
                self._native.decline(number, printable(str(error)))
                raise
            task = self._native.save(
                number,
                flat.outline(),
                views,
                fenced,
                flat.parameter_flags(),
                flat.parts(),
                numbers,
                files,
                uses,
                stats,
            )
        if not self._snapshot.fenced:  # the current stream then follows every read on a device
            task.release_device_memory()
        return task

    def _load(
        self, step: int | None, only: Iterable[Any] | None, rank: int
    ) -> tuple[int, dict[Any, Any]]:
        """Returns the step that was loaded, and its state."""
        rank = whole_number("rank", rank, most=2**31 - 1)
        keys = None if only is None else [only] if isinstance(only, str) else list(only)
        tree: dict[Any, Any] = {}
        taken = self._read(lambda found: plan_load(found, tree, keys, rank), step, True, alone=True)
        if taken is None:
            raise UsageError(
                f"{self._native.path(0).parent} has no checkpoint; check the path, or call "
                "restore(), which returns None on a first run"
            )
        return taken, tree

    def _read(
        self,
        make_plan: Any,
        step: int | None,
        strict: bool,
        *,
        alone: bool,
        into_other_objects: bool = False,
    ) -> int | None:
        chosen = None if step is None else whole_number("step", step)
        return self._native.restore(
            make_plan, chosen, bool(strict), alone, into_other_objects, self._only_folder
        )

    def _join(self, call: str) -> tuple[TrainingFramework, ...]:
        """Joins the job's other ranks if need be, and returns the frameworks in use.

        Every call does this, since the job may import its framework or create its process group
        after it creates the checkpointer.
        """
        self._ranks.join(self._native, call)
        return _watch_steps()


class _TrainerFolder(Checkpointer):
    """Lets `load` read the directory of a Hugging Face Trainer."""

    _FORMAT = _native.DirectoryFormat.hugging_face


def _watch_steps() -> tuple[TrainingFramework, ...]:
    adapters = _frameworks.training()
    for adapter in adapters:
        adapter.watch()
    return adapters


def _local_folder(local: object) -> str:
    path = os.fsdecode(local) if isinstance(local, str | os.PathLike) else ""
    if not path or "\0" in path:
        raise UsageError(f"local must be a folder on each node's own disk, or None, not {local!r}")
    return os.path.expanduser(path)  # noqa: PTH111 (Path would change a URL)
