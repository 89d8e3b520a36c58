"""Handles Lightning's checkpoint names, which are symbolic links to step folders."""

import importlib.util
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import UsageError
from headrace._base._paths import as_path, is_url
from headrace._checkpoint._step_folder import is_checkpoint


def absolute(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute path of a name, without following the name if it is a link."""
    path = as_path("path", path)
    return path.parent.resolve() / path.name


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path) or is_url(path)


def is_reachable(path: str | os.PathLike[str]) -> bool:
    """Whether the path is local, or in an object store whose client is installed."""
    return not is_remote(path) or (is_url(path) and bool(importlib.util.find_spec("obstore")))


def is_stock_folder(path: Path) -> bool:
    """Whether a stock strategy has written a sharded checkpoint there."""
    return not is_url(path) and (path / "meta.pt").is_file() and not is_checkpoint(path)


def names_file(run: Path, names: Iterable[Path]) -> dict[str, str]:
    """Returns the attached file that records the names under which a step is saved."""
    return {"lightning.json": json.dumps({"names": [os.path.relpath(each, run) for each in names]})}


def refuse_dangling(name: Path) -> None:
    if name.is_symlink() and not name.exists():
        raise UsageError(
            f"{name} is a link to {name.readlink()}, which is not there; "
            "copy a run as a whole, or one checkpoint with `cp -rL`"
        )


def choose_last(run: Path, names: set[str], last: str) -> set[Any]:
    """Narrows Lightning's candidates for "last" to the newest of ours that is not abandoned.

    Lightning would choose by modification time, which a copy changes. Stock files stay candidates.
    In an object store, each candidate is returned as a `Url`.
    """
    listed = {each.folder: each for each in _native.list_steps(run, _native.DirectoryFormat.steps)}
    paths = {name: as_path("path", name) for name in names}
    if not any(each.exists() for each in paths.values()):
        _refuse_broken_copy(run, paths.values(), last, [each.step for each in listed.values()])
    whole = [folder for folder, each in listed.items() if not each.problem]
    ours = {name: folder for name in names if (folder := paths[name].resolve()) in whole}
    live = [name for name, folder in ours.items() if not listed[folder].abandoned]
    if ours and not live:
        raise UsageError(
            f"{max(ours)} was abandoned when a job resumed from an older checkpoint; pass {run} "
            "as ckpt_path for that job's newest checkpoint, or pass the one that you want"
        )
    newest = sorted(live, key=lambda name: whole.index(ours[name]))[-1:]
    return {paths[name] if is_url(run) else name for name in names - ours.keys() | set(newest)}


def _refuse_broken_copy(run: Path, dangling: Iterable[Path], last: str, steps: list[int]) -> None:
    """Raises if a copy has lost the links, since Lightning would then start afresh."""
    for name in dangling:
        refuse_dangling(name)
    aliases = _native.Aliases(run)
    saved_as_last = [
        step
        for step in set(steps) - set(aliases.marked())
        if any(name.name.startswith(last) for name in aliases.first_aliases(step) or [])
    ]
    if saved_as_last:
        raise UsageError(
            f"{run}/step-{max(saved_as_last)} was saved as the last checkpoint, but that link is "
            "gone, as after a copy that leaves links out. Pass the step as ckpt_path, or delete "
            "the steps to start afresh"
        )
