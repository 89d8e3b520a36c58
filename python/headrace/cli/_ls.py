"""List the checkpoints in a folder, and up to two levels below it."""

import argparse
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import Error
from headrace._base._paths import is_url
from headrace.cli import _arguments
from headrace.cli._command_result import CommandResult, message_of, state_after, worst_of
from headrace.cli._discovery import (
    ATTEMPTS,
    CheckpointInfo,
    deleted_too_fast,
    find_with_foreign,
    metadata_report,
    notes_beside,
)
from headrace.cli._foreign_formats import foreign_report
from headrace.cli._terminal import metrics_text, size_text, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=_arguments.path, nargs="?", default=".", help="where to look (default: here)"
    )


def run(arguments: argparse.Namespace) -> CommandResult:
    for _ in range(ATTEMPTS):
        warnings: list[str] = []
        found, foreign = find_with_foreign(arguments.path, None, warnings)
        ours = list(filter(None, map(_describe, found)))
        listed = [*map(foreign_report, foreign), *ours]
        if listed:
            break
    else:
        raise deleted_too_fast(arguments.path)
    warnings += [each["problem"] for each in listed if "problem" in each]
    warnings += notes_beside(found, arguments.path)
    lines = list(table(map(_row, listed), ["step", "size", "ranks", "saved", "folder", "metrics"]))
    total = sum(each.get("bytes", 0) for each in listed)
    stored = total - _count_shared(ours)
    if stored < total:
        lines.append(f"The steps share files, so together they take {size_text(stored)}.")
    status = worst_of(each["state"] for each in listed)
    return CommandResult({"checkpoints": listed, "stored_bytes": stored}, lines, status, warnings)


def _describe(found: CheckpointInfo) -> dict[str, Any] | None:
    """Returns the checkpoint's report, or None if it has just been deleted."""
    place = {"path": str(found.folder), "links": [str(each) for each in found.links]}
    if isinstance(found.summary, Error):
        return place | {"state": state_after(found.summary), "problem": message_of(found.summary)}
    try:
        size, linked = _sizes_in(found.folder)
        saved = datetime.fromtimestamp((found.folder / "manifest.json").stat().st_mtime)
    except FileNotFoundError:
        _native.CachedLookups.renew()
        return None
    return {
        **place,
        "state": "committed",
        **metadata_report(found.summary),
        "abandoned": found.abandoned,
        "pinned": _native.has_pin(found.folder),
        "nan": found.summary.nan or None,
        "bytes": size,
        "shared_bytes": linked,  # `_count_shared` makes a number of it.
        "saved": saved.astimezone().isoformat(timespec="seconds"),
    }


def _sizes_in(folder: Path) -> tuple[int, dict[tuple[int, int], int]]:
    """Returns the size of all files, and that of each file with several names, by its inode."""
    if is_url(folder):
        return sum(each.stat().st_size for each in folder.rglob("*")), {}
    # Strings take half the time of `Path` objects.
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    files = list(map(os.stat, filter(os.path.isfile, paths)))
    linked = {(each.st_dev, each.st_ino): each.st_size for each in files if each.st_nlink > 1}
    return sum(each.st_size for each in files), linked


def _count_shared(reports: list[dict[str, Any]]) -> int:
    """Sums each step's shared files, and returns the bytes that the steps' sizes count again."""
    seen: dict[tuple[int, int], int] = {}
    total = 0
    for report in reports:
        if (linked := report.get("shared_bytes")) is not None:
            seen |= linked
            report["shared_bytes"] = sum(linked.values())
            total += report["shared_bytes"]
    return total - sum(seen.values())


def _row(report: dict[str, Any]) -> list[object]:
    folder = report["path"]
    if links := [os.path.relpath(each, Path(folder).parent) for each in report["links"]]:
        folder += f" ({', '.join(links)})"
    if "problem" in report:
        return [report["state"], "", "", "", folder, ""]
    if report["pinned"]:
        folder += " [pinned]"
    if report["abandoned"]:
        folder += " [abandoned]"
    if report["state"] == "foreign":
        folder += " [foreign]"
    if report["nan"]:
        folder += f" [NaN in {report['nan']}]"
    return [
        "" if report["step"] is None else report["step"],
        size_text(report["bytes"]),
        report["ranks"] or "",
        f"{datetime.fromisoformat(report['saved']):%Y-%m-%d %H:%M}",
        folder,
        metrics_text(report["metrics"]),
    ]
