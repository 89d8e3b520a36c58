"""Finds checkpoints by their contents, even while a job is saving and deleting them."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import DamageError, Error, StorageError, UsageError
from headrace._base._paths import is_url
from headrace._checkpoint._open import foreign_choice
from headrace._checkpoint._step_folder import is_checkpoint
from headrace.cli._command_result import CommandResult, NotFoundError, message_of
from headrace.cli._foreign_formats import foreign_in, is_stock, notes_on_stock

_DEPTH = 2
# A command starts again, up to this many times, if a job deletes the checkpoint that it reads.
ATTEMPTS = 10


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint that a search found."""

    folder: Path
    # The manifest's first line, or the error from reading it.
    summary: _native.StepMetadata | Error
    links: tuple[Path, ...] = ()
    abandoned: bool = False
    # Whether only remains of a step are there: an empty or half-copied folder, or a broken link.
    incomplete: bool = False

    @classmethod
    def at(cls, folder: Path, links: tuple[Path, ...] = ()) -> "CheckpointInfo":
        try:
            return cls(folder, _native.summary_of(folder), links)
        except Error as error:
            return cls(folder, error, links)

    @property
    def step(self) -> int | None:
        return None if isinstance(self.summary, Error) else self.summary.step

    @property
    def order(self) -> tuple[int, int]:
        """A key for the commit order in one directory. Unreadable checkpoints sort first."""
        summary = self.summary
        return (-1, -1) if isinstance(summary, Error) else (summary.sequence, summary.step)

    def is_gone(self) -> bool:
        """Whether it has been deleted or replaced since it was found."""
        _native.CachedLookups.renew()
        if self.incomplete:
            return not (self.folder.is_symlink() or self.folder.exists())
        return CheckpointInfo.at(self.folder).order != self.order or not is_checkpoint(self.folder)


def metadata_report(summary: _native.StepMetadata) -> dict[str, Any]:
    # JSON has no NaN or infinity, so those go as the manifest spells them.
    metrics = {k: v if math.isfinite(v) else str(v) for k, v in summary.metrics.items()}
    return {
        "step": summary.step,
        "ranks": summary.ranks,
        "version": summary.version,
        "metrics": metrics,
    }


def find(path: Path, step: int | None, warnings: list[str]) -> list[CheckpointInfo]:
    """Returns the checkpoints below `path` by directory, oldest first. Raises if there are none."""
    if path.name == "manifest.json" and path.is_file():
        path = path.parent
    if not path.is_dir():
        raise _not_found(path)

    for _ in range(ATTEMPTS):
        search = _Search()
        folders = _merge_links(path, list(search.below(path, _DEPTH)))
        seen = [CheckpointInfo.at(folder, links) for folder, links in folders.items()]
        found = [each for each in seen if each.step is not None or not each.is_gone()]
        # If a checkpoint was deleted meanwhile, the listing may have missed its successor.
        if len(found) == len(seen) and not search.saw_deletion:
            break
        _native.CachedLookups.renew()
    if not found and search.errors:
        raise StorageError(search.errors[0])
    warnings += search.errors
    found += _incomplete_beside(found, path)
    if not found:
        raise _not_found(path)
    found.sort(key=lambda each: (each.folder.parent, each.order, each.folder.name))
    found = list(_mark_abandoned(found))
    return found if step is None else _of_step(found, step, path)


def find_with_foreign(
    path: Path, step: int | None, warnings: list[str]
) -> tuple[list[CheckpointInfo], list[Path]]:
    """Returns what `find` does, and other tools' checkpoints. Raises if there are neither."""
    try:
        found = find(path, step, warnings)
    except NotFoundError:
        if foreign := foreign_in(path, [], step):
            return [], foreign
        raise
    return found, foreign_in(path, _runs_of(found, path), step)


def notes_beside(found: list[CheckpointInfo], path: Path) -> list[str]:
    """Returns warnings about the stock and renamed checkpoints in the runs below `path`."""
    runs = _runs_of(found, path)
    # The command opens a step under any name, but `restore` would pass over it.
    renamed = [
        f"restore skips a checkpoint: {problem}"
        for run in runs
        if (run / ".headrace").is_dir()
        for kind, folder, step, problem in _native.unlisted(run)
        if kind == "renamed" and step is not None and folder.name.startswith("step")
    ]
    return notes_on_stock(sorted({path, *runs})) + renamed


def _runs_of(found: list[CheckpointInfo], path: Path) -> list[Path]:
    parents = {each.folder.parent for each in found if each.folder != path}
    return sorted(each for each in parents if each.is_relative_to(path))


def _incomplete_beside(found: list[CheckpointInfo], path: Path) -> list[CheckpointInfo]:
    """Returns the remains of steps in the same runs, which `restore` also reports."""
    known = {each.folder for each in found}
    remains = []
    for run in _runs_of(found, path) if found else [path]:
        highest = max((each.step or 0 for each in found if each.folder.parent == run), default=-1)
        remains += [
            CheckpointInfo(folder, DamageError(problem), incomplete=True)
            for kind, folder, step, problem in _native.unlisted(run)
            if folder not in known
            and (kind == "incomplete" or (kind == "leftover" and (step or 0) > highest))
        ]
    return remains


def _mark_abandoned(found: list[CheckpointInfo]) -> Iterator[CheckpointInfo]:
    for run, group in itertools.groupby(found, lambda each: each.folder.parent):
        members = list(group)
        whole = {
            each.folder: each.summary for each in members if not isinstance(each.summary, Error)
        }
        abandoned = set(itertools.compress(whole, _native.abandoned(run, list(whole.values()))))
        yield from (replace(each, abandoned=each.folder in abandoned) for each in members)


def on_newest(path: Path, step: int | None, work: Callable[[Path], CommandResult]) -> CommandResult:
    """Runs `work` on the chosen checkpoint's folder, and chooses again if a job deletes it.

    If another tool wrote the checkpoint, its path may be that of a file.
    """
    if not is_checkpoint(path) and (foreign := foreign_choice(path, step)):
        return work(foreign)
    for _ in range(ATTEMPTS):
        warnings: list[str] = []
        found = find(path, step, warnings)
        if step is None and path in found[0].folder.parents:
            found = _without_abandoned(found, path)
        chosen = _newest(found, path, warnings)
        if not isinstance(chosen.summary, Error) and chosen.summary.nan:
            nan = chosen.summary.nan
            warnings.append(f"in {chosen.folder}, {nan} holds NaN; `headrace ls` shows other steps")
        if step is None:
            warnings += notes_beside(found, path)
        try:
            result = work(chosen.folder)
        except DamageError:
            if chosen.is_gone():
                continue
            raise
        result.warnings[:0] = warnings
        return result
    raise deleted_too_fast(path)


def deleted_too_fast(path: Path) -> Error:
    return Error(f"a job deletes the checkpoints in {path} faster than they can be read")


class _Search:
    def __init__(self) -> None:
        self.errors: list[str] = []
        self.saw_deletion = False

    def below(self, folder: Path, depth: int) -> Iterator[Path]:
        if _native.has_our_manifest(folder):
            yield folder
            return
        try:
            children = _subfolders(folder) if depth else []
            deeper = [each for child in children for each in self.below(child, depth - 1)]
            if not deeper and is_checkpoint(folder):
                deeper = [folder]
            self.saw_deletion |= not folder.exists()
        except FileNotFoundError:
            self.saw_deletion = True
        except OSError as error:
            self.errors.append(message_of(error))
        else:
            yield from deeper


def _not_found(path: Path) -> NotFoundError:
    if notes := notes_on_stock([path]):
        return NotFoundError(notes[0])
    if is_stock(path):
        return NotFoundError(f"{path} is from a stock trainer, and this command cannot read it")
    if path.is_dir():
        return NotFoundError(f"there is no checkpoint in {path}, or up to {_DEPTH} levels below it")
    if path.exists():
        return NotFoundError(f"{path} is not a folder, a file of torch.save or safetensors")
    link = f" is a link to {path.readlink()}, which" if path.is_symlink() else ""
    return NotFoundError(f"{path}{link} does not exist")


def _subfolders(folder: Path) -> list[Path]:
    """Lists the subfolders to search, without hidden ones and steps that have been replaced."""
    names = _folder_names_in_store(folder) if is_url(folder) else _folder_names_on_disk(folder)
    passed_over = {f"{name}.replaced" for name in names} | {"lost+found"}
    return [folder / name for name in sorted(names - passed_over) if not name.startswith(".")]


def _folder_names_in_store(folder: Path) -> set[str]:
    # The Trainer's private folder has no dot, and its unfinished steps already have manifests.
    found = [each for each in folder.iterdir() if each.name != "_headrace" and each.is_dir()]
    _native.prefetch([f"{each}/{name}" for each in found for name in ("", "manifest.json")])
    return {each.name for each in found}


def _folder_names_on_disk(folder: Path) -> set[str]:
    with os.scandir(folder) as entries:
        return {
            each.name
            for each in entries
            # Unlike the entry's own test, this one takes a loop of links for no folder.
            if each.is_dir(follow_symlinks=False) or (each.is_symlink() and os.path.isdir(each))  # noqa: PTH112
        }


def _merge_links(root: Path, folders: list[Path]) -> dict[Path, tuple[Path, ...]]:
    """Maps each checkpoint's own folder to the links that also lead to it."""
    real_root = root.resolve()
    by_target: dict[Path, list[Path]] = {}
    for folder in folders:
        target = folder.resolve()
        names = by_target.setdefault(target, [])
        is_own = target == real_root / folder.relative_to(root)
        names.insert(0 if is_own else len(names), folder)
    return {
        own: tuple(each for each in others if each.is_symlink())
        for own, *others in by_target.values()
    }


def _of_step(found: list[CheckpointInfo], step: int, path: Path) -> list[CheckpointInfo]:
    # Only its name can tell the step of one whose manifest is lost.
    chosen = [
        each
        for each in found
        if each.step == step or (each.step is None and each.folder.name.endswith(f"-{step}"))
    ]
    if not chosen:
        raise NotFoundError(f"{path} has no checkpoint of step {step}; `headrace ls` lists them")
    return chosen


def _without_abandoned(found: list[CheckpointInfo], path: Path) -> list[CheckpointInfo]:
    if live := [each for each in found if not each.abandoned]:
        return live
    raise NotFoundError(
        f"a rollback has abandoned every checkpoint in {path}; name one with --step"
    )


def _newest(found: list[CheckpointInfo], path: Path, warnings: list[str]) -> CheckpointInfo:
    runs = sorted({str(each.folder.parent) for each in found})
    if len(runs) > 1:
        raise UsageError(f"{path} has checkpoints in several folders; name one: {', '.join(runs)}")
    for each in found:
        if not isinstance(each.summary, Error):
            continue
        # A checkpoint that is unreadable but not damaged may be the newest, so it is not skipped.
        if each is found[-1] or not isinstance(each.summary, DamageError):
            raise each.summary
        warnings.append(f"skipped a checkpoint: {message_of(each.summary)}")
    return found[-1]
