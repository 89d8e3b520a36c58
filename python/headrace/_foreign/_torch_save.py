"""Parses what `torch.save` writes: a zip archive, or the plain sequence of its older format."""

import contextlib
import math
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace._base._errors import UsageError
from headrace._base._paths import is_url
from headrace._foreign._files import (
    DTYPES,
    WIDTHS,
    File,
    Location,
    ReadAt,
    StoredTensor,
    map_reads,
    parsing,
    read_exactly,
    row_major_strides,
    shape_of,
    whole_numbers,
)
from headrace._foreign._layouts import ZIP_START
from headrace._foreign._pickles import MAX_PICKLE_BYTES, StandIn, name_of, unpickle

# An expanded tensor comes back dense, so a small file could otherwise ask for any amount of memory.
_MOST_REPEATED_ELEMENTS = 1 << 26
_MOST_OLD_PICKLE_BYTES = 64 << 20  # in an object store, where the file cannot be mapped
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STORAGE_DTYPES = {
    "UntypedStorage": "U8",
    "BoolStorage": "BOOL",
    "ByteStorage": "U8",
    "CharStorage": "I8",
    "ShortStorage": "I16",
    "IntStorage": "I32",
    "LongStorage": "I64",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "FloatStorage": "F32",
    "DoubleStorage": "F64",
    "ComplexFloatStorage": "C64",
    "ComplexDoubleStorage": "C128",
    "QUInt8Storage": "U8",
    "QInt8Storage": "I8",
    "QInt32Storage": "I32",
    "QUInt4x2Storage": "U8",
    "QUInt2x4Storage": "U8",
}


class _Extent(NamedTuple):
    offset: int
    size: int
    crc: int | None


@dataclass(frozen=True, slots=True)
class _Storage:
    """Stands for a storage in the pickle. `extents` has its place once the whole file is parsed."""

    file: File
    extents: dict[str, _Extent]
    key: str
    dtype: str
    device: str

    def __setstate__(self, _state: Any) -> None:
        raise ValueError("its pickle changes a storage")


def load(file: File, start: int = 0, size: int | None = None) -> Any:
    """Returns the saved value, with stand-ins for its objects. It may be in a range of the file."""
    with parsing(file.path), file.opened() as read_at:
        window = _Window(read_at, start, file.size if size is None else start + size)
        if size is None and window.read(len(ZIP_START)) != ZIP_START:
            return _load_old(file, read_at)
        return _load_zip(file, window)


def tensor_of(value: Any) -> StoredTensor | None:
    """Returns the dense tensor that a stand-in would build, or None if it builds something else."""
    if not isinstance(value, StandIn):
        return None
    name, arguments = value.name.removeprefix("torch._utils."), value.arguments
    if name == "torch._tensor._rebuild_from_type_v2":  # This is a tensor that has attributes.
        build, kind, inner, _ = arguments
        return tensor_of(build(*inner)) if name_of(kind) == "torch.Tensor" else None
    if name in {"_rebuild_parameter", "_rebuild_parameter_with_state"}:
        if (data := tensor_of(arguments[0])) is None:
            return None
        members = {**data.members, "parameter": bool(arguments[1])}
        return StoredTensor(data.dtype, data.shape, data.pieces, members)
    if name in {"_rebuild_tensor", "_rebuild_tensor_v2"}:
        dtype, flags = arguments[0].dtype, arguments[6:]
    elif name == "_rebuild_tensor_v3":
        dtype, flags = dtype_of(arguments[6]), arguments[7:]
    else:
        return None
    # The flags say that the stored elements are still to be negated or conjugated.
    view = None if dtype is None or any(flags) else _view_of(dtype, *arguments[:4])
    if view and any(arguments[4:5]):
        view.members = {**view.members, "requires_grad": True}
    return view


def dtype_of(value: Any) -> str | None:
    """Returns the manifest's name for the stand-in of one of PyTorch's dtypes."""
    return DTYPES.get((name_of(value) or "").removeprefix("torch."), (None,))[0]


def _view_of(
    dtype: str, storage: _Storage, first: int, sizes: Any, steps: Any
) -> StoredTensor | None:
    shape, strides, width = shape_of(sizes), whole_numbers(steps), WIDTHS[dtype]
    offset, size, crc = storage.extents[storage.key]
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if 0 not in shape and (whole_numbers([first])[0] + span) * width > size:
        raise ValueError(f"a tensor of shape {list(shape)} exceeds its storage of {size} bytes")
    if math.prod(shape) > span + _MOST_REPEATED_ELEMENTS:
        return None
    members: dict[str, Any] = {"device": "cuda"} if storage.device.startswith("cuda") else {}
    dense = row_major_strides(shape, 1)
    if strides != dense and any(n > 1 and a != b for n, a, b in zip(shape, strides, dense)):  # noqa: B905
        members["strides"] = list(strides)
    in_bytes = tuple(stride * width for stride in strides)
    location = Location(offset + first * width, in_bytes, (offset, size, crc) if crc else None)
    return StoredTensor.whole(storage.file, dtype, shape, location, **members)


def _storage_of(file: File, extents: dict[str, _Extent], identifier: Any) -> Any:
    if identifier[0] == "module":  # The older format has the source of each module's class.
        return identifier[1]
    _, kind, key, device, _, *view = identifier
    if any(view):
        raise ValueError("it has a view of a storage, as PyTorch wrote before version 0.4")
    dtype = _STORAGE_DTYPES[kind.name.rpartition(".")[2]]
    return _Storage(file, extents, key, dtype, device)


class _Window:
    """Shows a range of a file to `zipfile` as a whole file."""

    def __init__(self, read_at: ReadAt, start: int, end: int) -> None:
        self.read_at, self.start, self.end = read_at, start, end
        self._at = start

    def tell(self) -> int:
        return self._at - self.start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (self.start, self._at, self.end)[whence]
        if self._at < self.start:
            raise OSError("the offset is before the start")
        return self.tell()

    def read(self, count: int = -1) -> bytes:
        left = max(self.end - self._at, 0)
        count = left if count < 0 else min(count, left)
        if count > MAX_PICKLE_BYTES:
            raise ValueError(f"its list of members takes {count} bytes")
        data = self.read_at(self._at, count)
        self._at += len(data)
        return data

    def extent_of(self, member: zipfile.ZipInfo) -> _Extent:
        """Finds a member's data. Only its local header tells how much padding comes first."""
        at = self.start + member.header_offset
        header = read_exactly(self.read_at, at, _LOCAL_HEADER.size, self.end)
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        offset = at + _LOCAL_HEADER.size + name_bytes + extra_bytes
        if signature != ZIP_START or offset + member.file_size > self.end:
            raise ValueError(f"its member {member.filename} is not where its directory says")
        # torch.save writes 0 if it was told to compute no checksums.
        return _Extent(offset, member.file_size, member.CRC or None)

    def content_of(self, member: zipfile.ZipInfo) -> bytes:
        offset, size, crc = self.extent_of(member)
        if size > MAX_PICKLE_BYTES:
            raise ValueError(f"{member.filename} has {size} bytes, of at most {MAX_PICKLE_BYTES}")
        content = read_exactly(self.read_at, offset, size, self.end)
        if crc not in {None, zlib.crc32(content)}:
            raise ValueError(f"its member {member.filename} does not match its CRC-32")
        return content


def _load_zip(file: File, window: _Window) -> Any:
    try:
        with zipfile.ZipFile(window) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    except zipfile.BadZipFile as error:
        raise ValueError(f"its zip archive is cut short or malformed ({error})") from None
    advice = "load it with PyTorch, and save its state dict with torch.save"
    if "constants.pkl" in members:
        raise UsageError(f"{file.path} is a TorchScript program; {advice}")
    if any(each.compress_type != zipfile.ZIP_STORED for each in members.values()):
        raise UsageError(f"{file.path} has been compressed; {advice}")
    if "byteorder" in members and window.content_of(members["byteorder"]) != b"little":
        raise UsageError(f"{file.path} is big-endian; {advice}")
    data = {k.removeprefix("data/"): v for k, v in members.items() if k.startswith("data/")}
    extents = dict(zip(data, map_reads(file.path, window.extent_of, data.values()), strict=True))
    pickled = window.content_of(members["data.pkl"])
    return unpickle(pickled, 0, lambda identifier: _storage_of(file, extents, identifier))[0]


def _load_old(file: File, read_at: ReadAt) -> Any:
    """Reads five pickles, which the storages follow, each after its number of elements."""
    extents: dict[str, _Extent] = {}
    widths: dict[str, int] = {}

    def persistent_load(identifier: Any) -> Any:
        storage = _storage_of(file, extents, identifier)
        if isinstance(storage, _Storage):
            widths.setdefault(storage.key, WIDTHS[storage.dtype])
        return storage

    with _start_of(file) as data:
        at, values = 0, []
        for _ in range(5):
            value, at = unpickle(data, at, persistent_load)
            values.append(value)
    _magic, _version, _machine, saved, keys = values
    for key in keys:
        count = int.from_bytes(read_exactly(read_at, at, 8, file.size), "little")
        extents[key] = _Extent(at + 8, count * widths[key], None)
        at += 8 + extents[key].size
    if at > file.size:
        raise ValueError(f"it is cut short, and has {file.size} bytes instead of {at}")
    return saved


@contextlib.contextmanager
def _start_of(file: File) -> Iterator[Any]:
    """Yields enough of a file for its pickles, whose length nothing states."""
    if is_url(file.path):
        yield file.read(0, min(file.size, _MOST_OLD_PICKLE_BYTES))
        return
    with file.path.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data
