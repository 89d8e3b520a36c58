"""Describes a parsed state to C++, which then reads it as it reads one of our checkpoints."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import Error
from headrace._base._paths import is_url
from headrace._foreign._files import READS_AT_ONCE, File, Location, Piece, map_reads
from headrace._foreign._trees import EMBEDDED, Shared, TreeBuilder
from headrace._state._flatten import entry_name, to_json


class Manifest:
    """Collects the entries of one checkpoint, whose files are in or below `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shared = Shared()
        self._files: dict[File, int] = {}
        self._piece_ids: dict[tuple[str, Piece], int] = {}  # Tied tensors get the same ones.
        self._entries: dict[str, tuple[str, str, list[Any]]] = {}

    def add(self, state: Mapping[Any, Any]) -> None:
        for key, value in state.items():
            builder = TreeBuilder(self._shared)
            tree = to_json(builder.node(value, ""))
            tensors = [
                (name, each.dtype, each.shape, [self._row(each.dtype, p) for p in each.pieces])
                for name, each in builder.tensors.items()
            ]
            self._entries[entry_name(key)] = entry_name(key), tree, tensors

    def unchecked_files(self) -> list[str]:
        """Returns the names of the files that have elements with no checksum."""
        files = {
            piece.file
            for _, piece in self._piece_ids
            if isinstance(piece.location, Location) and not piece.location.checksum
        }
        return sorted(self._name_of(each) for each in files - {EMBEDDED})

    def open(self, step: int | None) -> _native.Checkpoint:
        embedded = bytes(self._shared.embedded)
        files = [
            ("", len(embedded)) if each is EMBEDDED else (self._name_of(each), each.size)
            for each in self._files
        ]
        locations = [piece.location for _, piece in self._piece_ids]
        entries = list(self._entries.values())
        return _native.open_foreign(
            self._folder, step or 0, files, entries, embedded, _locator(self._folder, locations)
        )

    def _name_of(self, file: File) -> str:
        return str(file.path.relative_to(self._folder))

    def _row(self, dtype: str, piece: Piece) -> tuple[Any, ...]:
        file = self._files.setdefault(piece.file, len(self._files))
        number = self._piece_ids.setdefault((dtype, piece), len(self._piece_ids))
        return file, number, piece.origin, piece.shape


def _locator(
    folder: Path, locations: list[Location | Callable[[], Location]]
) -> Callable[[int], Location]:
    def locate(number: int) -> Location:
        if not isinstance(location := locations[number], Location):
            location = locations[number] = location()
        return location

    def locate_if_possible(number: int) -> None:
        with contextlib.suppress(Error):  # It is raised again if the piece is needed.
            locate(number)

    def locate_with_next(number: int) -> Location:
        """Also finds the pieces that follow, since each takes requests to an object store."""
        if not isinstance(locations[number], Location):
            following = range(number, min(number + READS_AT_ONCE, len(locations)))
            map_reads(folder, locate_if_possible, following)
        return locate(number)

    return locate_with_next if is_url(folder) else locate
