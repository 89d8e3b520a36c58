"""Check every byte against its checksum, and name each damaged file and tensor."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import Error
from headrace.cli import _arguments
from headrace.cli._command_result import CommandResult, message_of, state_after, worst_of
from headrace.cli._discovery import (
    ATTEMPTS,
    CheckpointInfo,
    deleted_too_fast,
    find_with_foreign,
    notes_beside,
)
from headrace.cli._foreign_formats import read_foreign
from headrace.cli._terminal import listed, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_checkpoint(parser, "all")


def run(arguments: argparse.Namespace) -> CommandResult:
    for _ in range(ATTEMPTS):
        warnings: list[str] = []
        found, foreign = find_with_foreign(arguments.path, arguments.step, warnings)
        reports = [_verify(each, f"{i}/{len(found)}") for i, each in enumerate(found, 1)]
        notes: list[str] = []
        reports[:0] = [_verify_foreign(each, notes) for each in foreign]
        states = [each["state"] for each in reports]
        if set(states) != {"deleted"}:
            # A folder that could not be searched may hold more.
            status = worst_of(states + ["unreadable"] * len(warnings))
            if arguments.step is None:
                warnings += notes_beside(found, arguments.path)
            warnings += notes
            return CommandResult({"checkpoints": reports}, _lines(reports), status, warnings)
    raise deleted_too_fast(arguments.path)


def _verify(found: CheckpointInfo, position: str) -> dict[str, Any]:
    try:
        if found.incomplete and isinstance(found.summary, Error):
            raise found.summary
        source = _native.CheckpointSource(found.folder)
    except Error as error:
        errors = [_file_error("manifest.json", state_after(error), [message_of(error)], [])]
    else:
        errors = _errors_in(source, f"{position} {found.folder.name}")
    if errors and found.is_gone():
        return _report(found.folder, found.step, []) | {"state": "deleted"}
    return _report(found.folder, found.step, errors)


def _verify_foreign(path: Path, notes: list[str]) -> dict[str, Any]:
    try:
        native, step, unchecked = read_foreign(path)
    except Error as error:
        return _report(
            path, None, [_file_error(path.name, state_after(error), [message_of(error)], [])]
        )
    if unchecked:
        notes.append(
            f"in {path}, only sizes were checked where there is no checksum: {listed(unchecked)}"
        )
    return _report(path, step, _errors_in(native.source, path.name))


def _errors_in(source: _native.CheckpointSource, label: str) -> list[dict[str, Any]]:
    with progress(label, sum(size for _, size, _ in source.files())) as advance:
        return [
            _file_error(file, "damaged" if is_damage else "unreadable", problems, tensors)
            for file, is_damage, problems, tensors in source.verify(advance)
        ]


def _report(path: Path, step: int | None, errors: list[dict[str, Any]]) -> dict[str, Any]:
    if any(each["state"] == "damaged" for each in errors):
        state = "damaged"
    else:
        state = "unreadable" if errors else "whole"
    return {"path": str(path), "step": step, "state": state, "files": errors}


def _file_error(
    file: str, state: str, problems: list[str], tensors: list[tuple[str, str]]
) -> dict[str, Any]:
    named = [{"entry": entry, "name": name} for entry, name in tensors]
    return {"name": file, "state": state, "problems": problems, "tensors": named}


def _lines(reports: list[dict[str, Any]]) -> Iterator[str]:
    for report in reports:
        yield f"{report['path']}: {report['state']}"
        for file in report["files"]:
            yield f"  {file['name']}"
            yield from (f"    {problem}" for problem in file["problems"])
            for tensor in file["tensors"]:
                yield f"    tensor {'.'.join(filter(None, tensor.values()))}"
