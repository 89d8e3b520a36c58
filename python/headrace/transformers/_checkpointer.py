"""Saves to the Trainer's output folder."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._checkpoint._checkpointer import Checkpointer
from headrace._checkpoint._save_arguments import SaveFiles
from headrace.transformers._folders import FORMAT
from headrace.transformers._ranks import from_each_rank
from headrace.transformers._resume_blockers import resume_blockers


class TrainerCheckpointer(Checkpointer):
    """A checkpointer for `checkpoint-N` folders.

    Every rank makes one, and all ranks call each of its methods together, except `close`.
    """

    _FORMAT = FORMAT

    def __init__(self, run: Path, args: Any, options: Mapping[str, Any]) -> None:
        limit = max(args.save_total_limit or 0, 0) or None
        super().__init__(run, limit, distributed=args.world_size > 1, overwrite=True, **options)
        self.run = run
        self._is_main = args.process_index == 0
        self._world_size = args.world_size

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
        describe: Callable[[Path], dict[str, bytes]],
        best: Path | None,
    ) -> None:
        """Saves a step. Rank 0 calls `describe` with an empty folder to get the sidecar files."""

        def gather() -> SaveFiles:
            if not self._is_main:
                return SaveFiles()
            with tempfile.TemporaryDirectory() as scratch:
                files = describe(Path(scratch))
            # A manifest has no names for files in subfolders.
            unlisted = {name: files.pop(name) for name in list(files) if "/" in name}
            if "optimizer" in state:
                unlisted |= resume_blockers()  # These are unlisted so that users may delete them.
            return SaveFiles(files, unlisted, self._step_of(best))

        self._save(step, state, metrics, gather)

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
                elif not each.folder.is_symlink() and not each.folder.samefile(folder):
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
