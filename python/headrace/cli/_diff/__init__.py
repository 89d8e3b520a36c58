"""List the tensors and values that differ between two checkpoints, and by how much."""

import argparse
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace._checkpoint import _open
from headrace.cli import _arguments
from headrace.cli._command_result import CommandResult, NotFoundError
from headrace.cli._diff._tensors import measure
from headrace.cli._diff._trees import Change, TreeComparison, TreeSide
from headrace.cli._entries import entries_of
from headrace.cli._terminal import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "a checkpoint, ours or another tool's; or a run, for its newest"
    parser.add_argument("a", type=_arguments.path, metavar="A", help=meaning)
    parser.add_argument("b", type=_arguments.path, metavar="B", help="likewise")
    parser.add_argument("--entry", help="only this top-level entry")
    _arguments.add_rank(parser)


def run(arguments: argparse.Namespace) -> CommandResult:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        a, b = _opened(arguments.a), _opened(arguments.b)
    notes = [str(each.message) for each in caught]
    old, new = (_sides(each, arguments.rank) for each in (a, b))
    names = [*old | new]
    if arguments.entry is not None:
        if arguments.entry not in names:
            raise NotFoundError(
                f"neither has an entry {arguments.entry!r}; the entries are: {', '.join(names)}"
            )
        names = [arguments.entry]

    comparison = TreeComparison()
    for name in names:
        comparison.compare_entry(name, old.get(name), new.get(name))
        sides = [each[name] for each in (old, new) if name in each]
        if arguments.rank is None and any(each.entry.per_rank for each in sides):
            notes.append(f"{name!r} differed between ranks; --rank compares other than the first")
    found = measure(a._native, b._native, [pair for _, pair in comparison.tensors])
    for (change, _), figures in zip(comparison.tensors, found, strict=True):
        change.update(figures)
    changes = [each for each in comparison.changes if _differs(each)]

    report = {
        "a": {"path": str(a.path), "step": a.step},
        "b": {"path": str(b.path), "step": b.step},
        "changes": [{key: _for_json(value) for key, value in each.items()} for each in changes],
        "equal": comparison.equal + len(comparison.changes) - len(changes),
    }
    return CommandResult(report, _lines(report, changes), warnings=notes)


def _opened(path: Path) -> _open.Checkpoint:
    if not path.exists():
        raise NotFoundError(f"{path} does not exist")
    return _open.open(path)


def _sides(checkpoint: _open.Checkpoint, rank: int | None) -> dict[str, TreeSide]:
    native = checkpoint._native
    sides = {}
    for name, entry in entries_of(native.source, None, rank).items():
        stored = native.entry(name, entry.rank, False)
        assert stored is not None
        sides[name] = TreeSide(entry, {key: row[0] for key, row in stored[1].items()}, native)
    return sides


def _differs(change: Change) -> bool:
    """Whether it stays a change, now that the elements of tensors have been compared."""
    return change.get("differing") != 0 or change["a"] != change["b"]


def _for_json(value: Any) -> Any:
    # JSON has no NaN or infinity, so those go as the manifest spells them.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _lines(report: dict[str, Any], changes: list[Change]) -> Iterator[str]:
    yield from (f"{side.upper()}: {report[side]['path']}" for side in "ab")
    yield from table(map(_row, changes))
    yield f"{len(changes)} differ, {report['equal']} are equal"


def _row(change: Change) -> list[str]:
    values = dict.fromkeys(str(change[side]) for side in "ab" if side in change)
    amounts = []
    if "differing" in change:
        amounts.append(f"{change['differing']} of {change['elements']} elements")
    for key, words in (("difference", "by"), ("largest", "largest"), ("relative", "relative")):
        if change.get(key) is not None:
            amounts.append(f"{words} {change[key]:.3g}")
    if change.get("not_finite"):
        amounts.append(f"{change['not_finite']} to or from NaN or infinity")
    return [change["change"], change["name"], " -> ".join(values), ", ".join(amounts)]
