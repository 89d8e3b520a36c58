"""Show one checkpoint's metrics, files and tree, with shapes and layouts."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._paths import as_path
from headrace._state._collector import collector_paused
from headrace.cli import _arguments
from headrace.cli._command_result import CommandResult
from headrace.cli._discovery import metadata_report, on_newest
from headrace.cli._entries import EntryMetadata, entries_of
from headrace.cli._foreign_formats import imported_at
from headrace.cli._terminal import metrics_text, size_text, table
from headrace.cli._tree_view import tree_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_checkpoint(parser, "the newest")
    parser.add_argument("--entry", help="only this top-level entry")
    _arguments.add_rank(parser)
    parser.add_argument("--depth", type=_arguments.count, help="levels to show below each entry")


def run(arguments: argparse.Namespace) -> CommandResult:
    return on_newest(arguments.path, arguments.step, lambda folder: _show(folder, arguments))


@collector_paused()
def _show(folder: Path, arguments: argparse.Namespace) -> CommandResult:
    imported = imported_at(folder)
    source = imported.native.source if imported else _native.CheckpointSource(folder)
    entries = entries_of(source, arguments.entry, arguments.rank)
    report = {
        "path": str(folder),
        **metadata_report(source.summary),
        **({"step": imported.step, "ranks": None, "version": None} if imported else {}),
        "files": [
            {"name": name, "bytes": size, "attached": is_attached}
            for name, size, is_attached in source.files()
        ],
        "entries": {
            name: {
                "rank": entry.rank,
                "per_rank": entry.per_rank,
                "tree": json.loads(entry.text),
                "tensors": {k: vars(v) for k, v in entry.tensors.items()},
            }
            for name, entry in entries.items()
        },
    }
    return CommandResult(report, _lines(report, entries, arguments.depth))


def _lines(
    report: dict[str, Any], entries: dict[str, EntryMetadata], depth: int | None
) -> Iterator[str]:
    files = report["files"]
    heading = {
        "folder" if as_path("path", report["path"]).is_dir() else "file": report["path"],
        "step": report["step"],
        "ranks": report["ranks"],
        "size": size_text(sum(each["bytes"] for each in files)),
        "metrics": metrics_text(report["metrics"]),
        "attached": ", ".join(each["name"] for each in files if each["attached"]),
    }
    yield from table(row for row in heading.items() if row[1] not in {"", None})
    yield ""
    yield from table(
        row for name, entry in entries.items() for row in tree_rows(name, entry, depth)
    )
