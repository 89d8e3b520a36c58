"""Check every byte against its checksum, and name each damaged file and tensor."""

import argparse
from collections.abc import Iterator
from typing import Any

from headrace import _native
from headrace._base._errors import Error
from headrace.cli import _arguments
from headrace.cli._command_result import Outcome, message_of, state_after, worst_of
from headrace.cli._discovery import ATTEMPTS, Found, find, notes_beside, overtaken
from headrace.cli._terminal import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_checkpoint(parser, "all")


def run(arguments: argparse.Namespace) -> Outcome:
    for _ in range(ATTEMPTS):
        warnings: list[str] = []
        found = find(arguments.path, arguments.step, warnings)
        verdicts = [_verify(each, f"{i}/{len(found)}") for i, each in enumerate(found, 1)]
        states = [each["state"] for each in verdicts]
        if set(states) != {"deleted"}:
            # A folder that could not be searched may hold more.
            status = worst_of(states + ["unreadable"] * len(warnings))
            if arguments.step is None:
                warnings += notes_beside(found, arguments.path)
            return Outcome({"checkpoints": verdicts}, _lines(verdicts), status, warnings)
    raise overtaken(arguments.path)


def _verify(found: Found, position: str) -> dict[str, Any]:
    try:
        if found.incomplete and isinstance(found.summary, Error):
            raise found.summary
        source = _native.CheckpointSource(found.folder)
    except Error as error:
        faults = [_fault("manifest.json", state_after(error), [message_of(error)], [])]
    else:
        total = sum(size for _, size, _ in source.files())
        with progress(f"{position} {found.folder.name}", total) as bar:
            faults = [
                _fault(file, "damaged" if is_damage else "unreadable", problems, tensors)
                for file, is_damage, problems, tensors in source.verify(bar.update)
            ]
    if faults and found.is_gone():
        state, faults = "deleted", []
    elif any(each["state"] == "damaged" for each in faults):
        state = "damaged"
    else:
        state = "unreadable" if faults else "whole"
    return {"path": str(found.folder), "step": found.step, "state": state, "files": faults}


def _fault(
    file: str, state: str, problems: list[str], tensors: list[tuple[str, str]]
) -> dict[str, Any]:
    named = [{"entry": entry, "name": name} for entry, name in tensors]
    return {"name": file, "state": state, "problems": problems, "tensors": named}


def _lines(verdicts: list[dict[str, Any]]) -> Iterator[str]:
    for verdict in verdicts:
        yield f"{verdict['path']}: {verdict['state']}"
        for file in verdict["files"]:
            yield f"  {file['name']}"
            yield from (f"    {problem}" for problem in file["problems"])
            for tensor in file["tensors"]:
                yield f"    tensor {'.'.join(filter(None, tensor.values()))}"
