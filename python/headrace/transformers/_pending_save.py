"""One save, from the call of the trainer's `_save_checkpoint` until it has all of its files."""

import contextlib
import functools
import warnings
from collections import ChainMap
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn

from headrace import _native
from headrace._base._errors import UsageError
from headrace._base._paths import is_url
from headrace.transformers import _compat, _subclasses, _support
from headrace.transformers._checkpointer import TrainerCheckpointer
from headrace.transformers._draft import Draft, files_in
from headrace.transformers._folders import folder_of
from headrace.transformers._object_store import location_of, refuse_in_store
from headrace.transformers._progress import Progress
from headrace.transformers._ranks import from_each_rank
from headrace.transformers._read_watch import watch_for_reads
from headrace.transformers._sidecar_files import SidecarFiles, resume_blockers
from headrace.transformers._state import gathered_adapters, metrics_of, weights_of


class PendingSave:
    """Takes the state where a subclass calls `super()`, and commits once the subclass has returned.

    All ranks use it together. They exchange messages only if a subclass takes part in the save.
    """

    def __init__(
        self,
        trainer: Any,
        checkpointer: TrainerCheckpointer,
        progress: Progress,
        sidecars: SidecarFiles,
        trial: Any,
    ) -> None:
        self.is_gathering = False
        self._trainer, self._checkpointer = trainer, checkpointer
        self._progress, self._sidecars, self._trial = progress, sidecars, trial
        self._is_main = trainer.args.process_index == 0
        self._folder = folder_of(checkpointer.local_run, trainer.state.global_step)
        self._has_own_weights = _support.writes_own_weights(trainer)
        self._continuation = _subclasses.continuation(trainer)
        self._has_started = False
        self._all_have_failed = False
        self._files: dict[str, bytes | Path] = {}
        self._blockers: dict[str, bytes] = {}
        self._late: _native.LateFiles | None = None  # It is set while the commit waits for it.
        self._watch = contextlib.ExitStack()
        self._draft: Draft | None = None
        if self._has_own_weights or _subclasses.takes_part_in_saves(trainer):
            scratch = checkpointer.new_scratch(self._open_draft)
            # Methods that take a folder are given the first, and the draft moves to the second.
            self._given, self._taken = scratch / "given", scratch / "taken"

    def _open_draft(self) -> None:
        self._draft = Draft(self._folder)

    def run(self, subclass: Callable[[], None]) -> bool:
        """Calls `subclass`, which normally calls `start`, and returns whether it did."""
        try:
            try:
                with self._watch:
                    subclass()
            except Exception as error:
                if not self._all_have_failed:
                    self._on_all_ranks(functools.partial(_raise, error))
                raise
            self._meet("has returned")
            self._supply()
        except BaseException as error:
            self._abandon(error)
            raise
        if not self._has_started and self._folder.is_dir():
            reason = f"{type(self._trainer).__name__}'s own _save_checkpoint"
            refuse_in_store(self._trainer.args, reason)
            warnings.warn(f"with {reason}, the stock code writes the checkpoints", stacklevel=1)
        return self._has_started

    def start(self) -> None:
        """Does the work of the stock `_save_checkpoint`, but writes in the background."""
        trainer, checkpointer = self._trainer, self._checkpointer
        self._watch.close()  # A subclass may call `super()` twice.
        self._meet("calls super()")
        self._supply()
        self._has_started = True
        if self._continuation == "reads":
            self._warn_of_wait()
        if trainer.hp_search_backend is None and self._trial is None:
            trainer.store_flos()
        self._record_best()

        state = weights_of(trainer, trainer.model_wrapped)
        if not trainer.args.save_only_model:
            state |= self._progress.entries()
            self._blockers = resume_blockers()
        elif self._has_own_weights and not _support.has_adapters(_compat.bare_model(trainer)):
            state = {}
        best = trainer.state.best_model_checkpoint
        protected = location_of(best).absolute() if best else None
        step = trainer.state.global_step
        checkpointer.save_step(step, state, metrics_of(trainer), self._gather, protected)
        if self._continuation == "reads":
            checkpointer.wait()
        elif self._continuation:
            self._folder.mkdir(parents=True, exist_ok=True)
        if self._continuation == "may read":
            self._watch.enter_context(watch_for_reads(self._folder, self._files, self._commit_now))

    def _record_best(self) -> None:
        state = self._trainer.state
        if best_step := state.best_global_step:
            self._checkpointer.wait()
            best = folder_of(self._checkpointer.run, best_step)
            if best_step == state.global_step or best.is_dir():
                state.best_model_checkpoint = str(best)

    def _gather(self) -> _native.LateFiles:
        """Makes the files that go beside the tensors. Only those that rank 0 supplies count."""
        self._on_all_ranks(self._make_files)
        if self._draft and self._is_main:  # Only now have all ranks written theirs.
            self._files = files_in(self._given) | self._files
        late = self._late = _native.LateFiles()
        if self._continuation in {None, "reads"}:
            self._supply(is_complete=self._continuation is None)
        return late

    def _make_files(self) -> None:
        trainer = self._trainer
        if self._draft and (self._has_own_weights or _subclasses.extends_state_saving(trainer)):
            self._given.mkdir(parents=True, exist_ok=True)
            self.is_gathering = True
            try:
                if self._has_own_weights:
                    trainer.save_model(str(self._given), _internal_call=True)
                if not trainer.args.save_only_model:
                    _compat.save_training_state(trainer, self._given)
            finally:
                self.is_gathering = False
        adapters = gathered_adapters(trainer)
        if self._is_main:
            self._files = {**self._sidecars.gather(adapters, of_model=not self._has_own_weights)}

    def _supply(self, *, is_complete: bool = True) -> dict[str, Path]:
        """Lets the commit go ahead, and returns the files that it took from `checkpoint-N`."""
        if self._late is None:
            return {}
        files, taken = self._files, {}
        if self._draft and self._is_main:
            taken = self._draft.take(self._taken)
            files = taken | files
        if self._draft and is_url(self._checkpointer.run):
            files = self._from_other_machines(self._draft, files.keys()) | files
        # Users may delete the blockers, and a subclass that is still running may change its files.
        unlisted = self._blockers.keys() | (
            () if is_complete else taken.keys() - self._files.keys()
        )
        files = self._blockers | files
        self._late.supply({name: (each, name not in unlisted) for name, each in files.items()})
        self._late = None
        return taken

    def _from_other_machines(self, draft: Draft, known: Collection[str]) -> dict[str, bytes]:
        """Returns the subclass's files from machines that share no folder with rank 0."""
        args = self._trainer.args
        seen = from_each_rank(args.world_size, lambda: set(known))[0]

        def read() -> dict[str, bytes]:
            if self._is_main or args.local_process_index != 0:
                return {}
            files = draft.take(self._taken) | files_in(self._given)
            return {name: path.read_bytes() for name, path in files.items() if name not in seen}

        return dict(ChainMap(*from_each_rank(args.world_size, read)))

    def _commit_now(self) -> None:
        """Completes `checkpoint-N`, because the subclass is about to look into it."""
        self._warn_of_wait()
        taken = self._supply(is_complete=False)
        self._checkpointer.wait()
        # The subclass may still have its files open, so the originals replace the copies.
        for name in taken.keys() - self._files.keys():
            taken[name].replace(self._folder / name)

    def _abandon(self, error: BaseException) -> None:
        """Fails the save if it still waits for files, since they may be incomplete."""
        late, self._late = self._late, None
        if late is None:
            return
        late.abandon(f"the trainer's _save_checkpoint raised {error!r}")
        if self._draft and self._is_main:
            with contextlib.suppress(OSError):
                self._draft.take(self._taken)
        self._checkpointer.forget_failure()
        if isinstance(error, FileNotFoundError):
            error.add_note(
                f"{self._folder} is written in the background. If _save_checkpoint reads it after "
                "super(), set reads_checkpoints = True on the trainer."
            )

    def _meet(self, stage: str) -> None:
        """Waits for the other ranks' subclasses, and raises if one has failed or is elsewhere."""
        stages = self._on_all_ranks(lambda: stage)
        if len(set(stages)) > 1:
            self._all_have_failed = True
            raise UsageError(
                f"{type(self._trainer).__name__}._save_checkpoint calls super() on only some "
                "ranks; call it on all of them, since each writes a part of the checkpoint"
            )

    def _on_all_ranks(self, work: Callable[[], Any]) -> list[Any]:
        """Calls `work`, and shares its result or failure if a subclass takes part."""
        try:
            return from_each_rank(self._trainer.args.world_size if self._draft else 1, work)
        except Exception:
            self._all_have_failed = True
            raise

    def _warn_of_wait(self) -> None:
        reader = f"{type(self._trainer).__name__}._save_checkpoint"
        refuse_in_store(self._trainer.args, f"{reader} (unless reads_checkpoints is False)")
        warnings.warn(f"training waits for each checkpoint, for {reader}", stacklevel=1)


def _raise(error: Exception) -> NoReturn:
    raise error
