"""Lightning's file names, as symbolic links to the folders of steps."""

import itertools
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from headrace._errors import StorageError, UsageError
from headrace._history import Commits, summaries_of
from headrace._native import remove_tree, sync
from headrace._renamed import is_checkpoint

# Attached to each step: the names that it was saved under, relative to its run.
NAMES_FILE = "lightning.json"


def absolute(path: str | os.PathLike[str]) -> Path:
    """The name itself, not what it may lead to."""
    path = Path(path).expanduser()
    return path.parent.resolve() / path.name


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def names_file(run: Path, names: Iterable[Path]) -> dict[str, str]:
    return {NAMES_FILE: json.dumps({"names": [os.path.relpath(name, run) for name in names]})}


def first_names(step: Path) -> list[Path]:
    """Those that it was saved under; none if that record is damaged."""
    try:
        return [step.parent / name for name in json.loads((step / NAMES_FILE).read_text())["names"]]
    except (ValueError, LookupError, TypeError):
        return []


def number_of(folder: Path) -> int | None:
    """Its step, if it is the folder of one that was saved through Lightning."""
    prefix, _, digits = folder.name.partition("-")
    is_step = prefix == "step" and digits.isdecimal() and (folder / NAMES_FILE).is_file()
    return int(digits) if is_step else None


def commits_in(run: Path) -> Commits:
    return Commits(run, summaries_of(filter(is_checkpoint, run.glob("step-*"))))


def step_behind(name: Path) -> Path | None:
    """The step's folder, if `name` is a link to one."""
    folder = Path(os.path.realpath(name))
    return folder if name.is_symlink() and number_of(folder) is not None else None


def is_named(step: Path) -> bool:
    """Whether one of its first names, or any link beside it, still leads to a step's folder."""
    names = itertools.chain(first_names(step), step.parent.iterdir())
    return any(step_behind(name) == step for name in names if name.is_symlink())


def is_copy(name: Path) -> bool:
    """Whether it is a step's folder in its link's place, as `scp -r` and `cp -L` leave them."""
    has_files = all((name / each).is_file() for each in (NAMES_FILE, "manifest.json"))
    return has_files and not name.is_symlink() and number_of(name) is None


def refuse_folder(name: Path) -> None:
    if name.is_dir() and not name.is_symlink() and not is_copy(name):
        raise UsageError(f"{name} is a folder, and not a checkpoint's name; move it away")


def refuse_dangling(name: Path) -> None:
    if name.is_symlink() and not name.exists():
        raise UsageError(
            f"{name} is a link to {name.readlink()}, which is not there; "
            "copy a run as a whole, or one checkpoint with `cp -rL`"
        )


def point(name: Path, target: Path) -> None:
    """Makes or replaces a link, atomically and durably."""
    draft = name.with_name(".headrace-link")
    # A link cannot replace a folder at once, but Lightning takes this too for a "last".
    aside = name.with_stem(f"{name.stem}.replaced")
    try:
        name.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        draft.symlink_to(os.path.relpath(target, name.parent))
        if is_copy(name):
            name.rename(aside)
        draft.replace(name)
        sync(name.parent)
    except OSError as error:
        raise StorageError(
            error.errno, f"cannot make {name} a symbolic link to {target}: {error.strerror}"
        ) from error
    if os.path.lexists(aside) and is_copy(aside):
        delete_copy(aside)


def delete_copy(name: Path) -> None:
    """It loses its name first, so that a kill leaves no part of it there."""
    name.rename(name.with_name(f".headrace-removing-{uuid.uuid4().hex}"))
    sync(name.parent)
    for each in name.parent.glob(".headrace-removing*"):  # also what was in use, or a kill left
        remove_tree(each)
