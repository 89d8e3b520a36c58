"""Merges traces line by line, as src/trace/trace_file.cpp writes them, in constant memory."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace._base._checks import expanded_path
from headrace._base._errors import StorageError, UsageError

_OPENING, _CLOSING = b'{"traceEvents":[\n', b"]}\n"

_PathLike = str | os.PathLike[str]


def merge_traces(path: _PathLike, files: Iterable[_PathLike] | None = None) -> Path:
    """Merges the ranks' traces into the file `path`, and returns that path.

    By default, `files` are those that the ranks wrote for `trace(path)`.
    """
    merged = Path(expanded_path("path", path)).absolute()
    if isinstance(files, str | os.PathLike):
        files = [files]
    try:
        parts = (
            _files_of_ranks(merged)
            if files is None
            else [Path(expanded_path("each of files", each)) for each in files]
        )
        if not parts:
            pattern = f"{merged.parent / merged.stem}.rank*{merged.suffix}"
            raise UsageError(f"there is no {pattern}" if files is None else "files is empty")
        _write(merged, _events_of_all(parts))
    except OSError as error:
        raise StorageError(error.errno, error.strerror, error.filename or str(merged)) from error
    return merged


def _files_of_ranks(merged: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(merged.stem)}\.rank(\d+){re.escape(merged.suffix)}")
    matches = filter(None, (pattern.fullmatch(each.name) for each in merged.parent.iterdir()))
    return [merged.with_name(each[0]) for each in sorted(matches, key=lambda each: int(each[1]))]


def _events_of_all(parts: list[Path]) -> Iterator[bytes]:
    holders: dict[str, Path] = {}
    for part in parts:
        for line in _events_in(part):
            # Within a name, these quotes would be escaped.
            if b'"name":"process_name","ph":"M"' in line:
                rank = json.loads(line)["args"]["name"]
                if rank in holders:
                    raise UsageError(f"{holders[rank]} and {part} are both traces of {rank}")
                holders[rank] = part
            yield line


def _events_in(part: Path) -> Iterator[bytes]:
    with part.open("rb") as file:
        if file.read(len(_OPENING)) != _OPENING:
            raise UsageError(f"{part} is not a trace that hr.trace wrote")
        for line in file:
            if line == _CLOSING or not line.endswith(b"\n"):  # its job was killed in a write
                return
            yield line.removeprefix(b",")


def _write(merged: Path, events: Iterator[bytes]) -> None:
    merged.parent.mkdir(parents=True, exist_ok=True)
    draft = merged.parent / f".{merged.name}.{os.urandom(4).hex()}"
    try:
        with draft.open("xb") as file:
            file.write(_OPENING + next(events, b""))
            file.writelines(b"," + line for line in events)
            file.write(_CLOSING)
        draft.replace(merged)
    finally:
        draft.unlink(missing_ok=True)
