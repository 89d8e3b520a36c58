"""Saves to the Trainer's output folder."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import Error
from headrace._base._paths import is_url
from headrace._checkpoint._checkpointer import Checkpointer
from headrace._checkpoint._save_arguments import SaveFiles
from headrace.transformers._folders import FORMAT
from headrace.transformers._ranks import from_each_rank

_SCRATCH = "_headrace/scratch-"


class TrainerCheckpointer(Checkpointer):
    """A checkpointer for `checkpoint-N` folders.

    Every rank makes one, and all ranks call each of its methods together, except `close`.
    """

    _FORMAT = FORMAT

    def __init__(self, run: Path, args: Any, options: Mapping[str, Any]) -> None:
        limit = max(args.save_total_limit or 0, 0) or None
        super().__init__(run, limit, distributed=args.world_size > 1, overwrite=True, **options)
        self.run = run
        self.local_run = Path(run).absolute()  # For a URL, this is where the stock code writes.
        self._is_main = args.process_index == 0
        self._world_size = args.world_size
        # With a URL, each machine has scratch folders of its own.
        self._owns_scratch = self._is_main or (is_url(run) and args.local_process_index == 0)
        self._scratch: Path | None = None

    def continue_from(self, folder: Path) -> None:
        """Makes the next checkpoint continue this one, and waits until this rank can see it."""

        def note() -> bool:
            if self._is_main and folder.exists():
                self._native.continue_from(folder)
            return folder.exists()

        if from_each_rank(self._world_size, note)[0]:
            _native.await_name(folder)

    def save_step(
        self,
        step: int,
        state: Mapping[str, Any],
        metrics: Mapping[str, float],
        gather: Callable[[], _native.LateFiles],
        best: Path | None,
    ) -> None:
        """Saves a step. Once the previous save has ended, it calls `gather` for the other files."""
        protected = self._step_of(best)
        self._save(step, state, metrics, lambda: SaveFiles(late=gather(), protected_step=protected))

    def new_scratch(self, when_idle: Callable[[], None]) -> Path:
        """Returns a path for the next save's local files, which stay until that save has ended.

        It waits for the save in flight, and then calls `when_idle` before any rank goes on.
        """

        def choose() -> str:
            Checkpointer.wait(self)
            if self._owns_scratch and self._last_step >= 0:
                # This job holds the directory, so no other is using a scratch folder.
                for folder in self.local_run.glob(f"{_SCRATCH}*"):
                    shutil.rmtree(folder, ignore_errors=True)
            when_idle()
            return secrets.token_hex(8)

        self._scratch = self.local_run / f"{_SCRATCH}{from_each_rank(self._world_size, choose)[0]}"
        return self._scratch

    def forget_failure(self) -> None:
        """Waits on this rank alone for a save that the caller has made fail."""
        with contextlib.suppress(Error):
            super().wait()

    def close(self) -> None:
        self._native.await_ready()
        if self._owns_scratch and self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        super().close()

    def wait(self) -> None:
        """Waits for the save in flight. Even a failure to delete is raised on every rank."""
        from_each_rank(self._world_size, super().wait)

    def keep_only(self, folder: Path) -> bool:
        """Deletes the other checkpoints unless they are pinned, and returns whether any is."""

        def delete_others() -> bool:
            if not (self._is_main and folder.is_dir()):
                return False
            has_spared = False
            for each in _native.list_steps(self.run, FORMAT):
                if _native.has_pin(each.folder):
                    has_spared = True
                # A link leads to another run's checkpoint.
                elif not each.folder.is_symlink() and each.folder.resolve() != folder.resolve():
                    self.remove(each.step)
            return has_spared

        self.wait()
        return from_each_rank(self._world_size, delete_others)[0]

    def _step_of(self, folder: Path | None) -> int | None:
        """Returns the step whose folder in this run is `folder`, or None."""
        number = folder.name.rpartition("-")[2] if folder else ""
        is_here = (
            folder and number.isdecimal() and folder.resolve() == self.path(int(number)).resolve()
        )
        return int(number) if is_here else None
