"""Parses the metadata of a `torch.distributed.checkpoint` (DCP) folder.

It lists the leaves of a flattened state. Each plain value, and each chunk of a tensor, is a whole
`torch.save` archive in a range of a data file, unless the file keeps its chunks as safetensors.
"""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace._base._errors import UsageError
from headrace._foreign import _safetensors, _torch_save
from headrace._foreign._files import (
    WIDTHS,
    File,
    Index,
    Location,
    Piece,
    StoredTensor,
    parsing,
    shape_of,
    whole_numbers,
)
from headrace._foreign._pickles import MAX_PICKLE_BYTES, name_of, unpickle
from headrace._foreign._trees import Flattened

# In a zip archive of torch.save, this follows each member, and repeats its CRC.
_DATA_DESCRIPTOR = struct.Struct("<4sI")


def load(metadata: Sequence[Path]) -> Any:
    """Returns the saved state, nested as it was before DCP flattened it."""
    leaves: dict[tuple[Any, ...], Any] = {}
    for path in metadata:
        with parsing(path):
            _Metadata(File.at(path)).add_to(leaves)
    with parsing(metadata[0]):
        root = Flattened()
        for keys, leaf in leaves.items():
            parent = root
            for key in keys[:-1]:
                parent = parent.setdefault(key, Flattened())
            parent[keys[-1]] = leaf
        return _rebuilt(root)


class _Metadata:
    def __init__(self, file: File) -> None:
        if file.size > MAX_PICKLE_BYTES:
            raise ValueError(f"it has {file.size} bytes, and the limit is {MAX_PICKLE_BYTES}")
        self._members = unpickle(file.read(0, file.size))[0].state
        self._file_named = functools.cache(functools.partial(File.named_by, file.path))
        self._finder = _ChunkFinder()
        self._ranges: dict[tuple[str, Index | None], dict[str, Any]] = {}
        for index, stored in self._members["storage_data"].items():
            offset = index.state.get("offset")
            origin = None if offset is None else whole_numbers(offset.arguments[0])
            self._ranges[index.state["fqn"], origin] = stored.state

    def add_to(self, leaves: dict[tuple[Any, ...], Any]) -> None:
        paths = self._members.get("planner_data")
        for name, item in self._members["state_dict_metadata"].items():
            keys = tuple(paths.get(name, [name]) if type(paths) is dict else [name])
            if (name_of(item) or "").endswith(".BytesStorageMetadata"):
                if keys not in leaves:
                    leaves[keys] = _torch_save.load(*self._range_of(name, None))
            else:
                leaves[keys] = self._tensor(name, item.state, leaves.get(keys))

    def _range_of(self, name: str, origin: Index | None) -> tuple[File, int, int]:
        stored = self._ranges[name, origin]
        file = self._file_named(stored["relative_path"])
        if transforms := stored.get("transform_descriptors"):
            raise UsageError(
                f"{file.path} was written through {', '.join(transforms)}; load it with "
                "torch.distributed.checkpoint, and save it without extensions"
            )
        start, size = whole_numbers([stored["offset"], stored["length"]])
        if start + size > file.size:
            with parsing(file.path):
                raise ValueError(f"it is cut short, and has {file.size} of {start + size} bytes")
        return file, start, size

    def _tensor(self, name: str, item: dict[str, Any], earlier: Any) -> StoredTensor:
        """Describes a tensor, with the chunks that an `earlier` rank's metadata has listed."""
        dtype = _torch_save.dtype_of(item["properties"].state[0])
        if dtype is None:
            raise ValueError(f"{name} has an unknown dtype")
        pieces = {each.origin: each for each in earlier.pieces} if earlier else {}
        for chunk in item["chunks"]:
            origin, shape = (shape_of(chunk.state[k].arguments[0]) for k in ("offsets", "sizes"))
            if 0 in shape or origin in pieces:
                continue
            file, start, size = self._range_of(name, origin)
            if math.prod(shape) * WIDTHS[dtype] > size:
                raise ValueError(f"a chunk of {name} of shape {list(shape)} has only {size} bytes")
            locate = functools.partial(self._finder.locate, file, start, size, name, dtype, shape)
            pieces[origin] = Piece(file, origin, shape, locate)
        members = {"sharded": True} if len(item["chunks"]) > 1 or len(pieces) > 1 else {}
        whole = shape_of(item["size"].arguments[0])
        return StoredTensor(dtype, whole, tuple(pieces.values()), members)


class _ChunkFinder:
    """Finds the elements within the range that the metadata gives for a chunk."""

    def __init__(self) -> None:
        self._safetensors_at = functools.lru_cache(16)(_safetensors.load)
        # By size, dtype and shape: an archive's bytes up to its storage, and its location in those.
        self._known: dict[tuple[int, str, Index], tuple[bytes, Location]] = {}

    def locate(
        self, file: File, start: int, size: int, name: str, dtype: str, shape: Index
    ) -> Location:
        with parsing(file.path):
            if location := self._like_known(file, start, (size, dtype, shape)):
                return location
            if size == math.prod(shape) * WIDTHS[dtype]:
                found: StoredTensor | None = self._safetensors_at(file, start)[name]
            else:
                found = _torch_save.tensor_of(_torch_save.load(file, start, size))
            if found is None:
                raise UsageError(
                    f"in {file.path}, {name} is a subclass of Tensor, which only its own code can "
                    "rebuild; load it with torch.distributed.checkpoint"
                )
            stored = found.pieces[0].location
            if (found.dtype, found.shape) != (dtype, shape) or not isinstance(stored, Location):
                raise ValueError(f"its chunk of {name} is not the one that the metadata describes")
            if stored.checksum:
                first, count, crc = stored.checksum
                within = Location(
                    stored.offset - start, stored.strides, (first - start, count, crc)
                )
                self._known[size, dtype, shape] = file.read(start, first - start), within
            return stored

    def _like_known(self, file: File, start: int, key: tuple[int, str, Index]) -> Location | None:
        """Locates a chunk without parsing it, if it has the same pickle as a known one."""
        if key not in self._known:
            return None
        head, (offset, strides, checksum) = self._known[key]
        assert checksum is not None
        first, count = start + checksum[0], checksum[1]
        if file.read(start, len(head)) != head:
            return None
        signature, crc = _DATA_DESCRIPTOR.unpack(file.read(first + count, _DATA_DESCRIPTOR.size))
        is_whole = signature == b"PK\x07\x08" and crc != 0
        return Location(start + offset, strides, (first, count, crc)) if is_whole else None


def _rebuilt(value: Any) -> Any:
    """Makes lists again of the mappings whose keys are positions, and mends optimizers."""
    if type(value) is not Flattened:
        return value
    members = Flattened((key, _rebuilt(each)) for key, each in value.items())
    if members and all(type(key) is int for key in members):
        # DCP stores nothing of an empty dict, so that is what a gap was.
        if max(members) > len(members) + 1000:
            raise ValueError(f"a list of {len(members)} items has one at {max(members)}")
        return [members.get(index, Flattened()) for index in range(max(members) + 1)]
    if type(members.get("param_groups")) is list:
        state = members.get("state", {})
        members["state"] = {int(key) if key.isdecimal() else key: state[key] for key in state}
    return members
