"""List the checkpoints in a folder, and up to two levels below it."""

import argparse
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from headrace._base._errors import Error
from headrace.cli import _arguments
from headrace.cli._command_result import Outcome, message_of, state_after, worst_of
from headrace.cli._discovery import ATTEMPTS, Found, facts_of, find, notes_beside, overtaken
from headrace.cli._terminal import metrics_text, size_text, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=_arguments.path, nargs="?", default=".", help="where to look (default: here)"
    )


def run(arguments: argparse.Namespace) -> Outcome:
    for _ in range(ATTEMPTS):
        warnings: list[str] = []
        found = find(arguments.path, None, warnings)
        if listed := [facts for each in found if (facts := _describe(each))]:
            break
    else:
        raise overtaken(arguments.path)
    warnings += [each["problem"] for each in listed if "problem" in each]
    warnings += notes_beside(found, arguments.path)
    lines = table(map(_row, listed), ["step", "size", "ranks", "saved", "folder", "metrics"])
    status = worst_of(each["state"] for each in listed)
    return Outcome({"checkpoints": listed}, lines, status, warnings)


def _describe(found: Found) -> dict[str, Any] | None:
    """None if it has just been deleted."""
    place = {"path": str(found.folder), "links": [str(each) for each in found.links]}
    if isinstance(found.summary, Error):
        return place | {"state": state_after(found.summary), "problem": message_of(found.summary)}
    try:
        size = _bytes_in(found.folder)
        saved = datetime.fromtimestamp((found.folder / "manifest.json").stat().st_mtime)
    except FileNotFoundError:
        return None
    return {
        **place,
        "state": "committed",
        **facts_of(found.summary),
        "abandoned": found.abandoned,
        "nan": found.summary.nan or None,
        "bytes": size,
        "saved": saved.astimezone().isoformat(timespec="seconds"),
    }


def _bytes_in(folder: Path) -> int:
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


def _row(facts: dict[str, Any]) -> list[object]:
    folder = facts["path"]
    if links := [os.path.relpath(each, Path(folder).parent) for each in facts["links"]]:
        folder += f" ({', '.join(links)})"
    if "problem" in facts:
        return [facts["state"], "", "", "", folder, ""]
    if facts["abandoned"]:
        folder += " [abandoned]"
    if facts["nan"]:
        folder += f" [NaN in {facts['nan']}]"
    return [
        facts["step"],
        size_text(facts["bytes"]),
        facts["ranks"],
        f"{datetime.fromisoformat(facts['saved']):%Y-%m-%d %H:%M}",
        folder,
        metrics_text(facts["metrics"]),
    ]
