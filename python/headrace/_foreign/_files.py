"""Another tool's files, and the tensors in them."""

import contextlib
import errno
import functools
import json
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from headrace import _native
from headrace._base._errors import DamageError, Error, StorageError
from headrace._base._paths import is_url

Index = tuple[int, ...]
# Takes an offset and a count, and returns fewer bytes only at the end of the file.
ReadAt = Callable[[int, int], bytes]

MAX_JSON_BYTES = 100_000_000  # This is also the limit that safetensors sets for a header.
READS_AT_ONCE = 32
_MAX_AXES = 64
# PyTorch's name for each dtype, the manifest's name, and the size of an element.
DTYPES = {
    "bool": ("BOOL", 1),
    **{f"uint{8 * n}": (f"U{8 * n}", n) for n in (1, 2, 4, 8)},
    **{f"int{8 * n}": (f"I{8 * n}", n) for n in (1, 2, 4, 8)},
    **{f"float{8 * n}": (f"F{8 * n}", n) for n in (2, 4, 8)},
    **{f"complex{8 * n}": (f"C{8 * n}", n) for n in (4, 8, 16)},
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float4_e2m1fn_x2": ("F4X2", 1),
}
WIDTHS = dict(DTYPES.values())


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Reports any failure to make sense of a file as damage to it.

    A parser may thus take the file's form for granted wherever another form raises.
    """
    try:
        yield
    except Error:
        raise
    except OSError as error:
        kind = DamageError if error.errno in {errno.ENOENT, errno.EIO} else StorageError
        raise kind(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise DamageError(f"{path} is damaged: {cause[:500]}") from None


class File(NamedTuple):
    path: Path
    size: int
    inode: int = 0  # In an object store, this differs for each version of the file.

    @classmethod
    def at(cls, path: Path) -> "File":
        with parsing(path):
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("it is not a regular file")
        return cls(path, status.st_size, status.st_ino)

    @classmethod
    def named_by(cls, index: Path, name: str) -> "File":
        """Returns a file that an index lists, which has to be in the index's own folder."""
        if "/" in name or name in {"", ".", ".."}:
            raise ValueError(f"it lists {name!r}, which is not a plain file name")
        return cls.at(index.parent / name)

    @contextlib.contextmanager
    def opened(self) -> Iterator[ReadAt]:
        if is_url(self.path):
            yield _open_object(self).read
            return
        with self.path.open("rb", buffering=0) as stream:
            yield lambda offset, count: os.pread(stream.fileno(), count, offset)

    def read(self, offset: int, count: int) -> bytes:
        with self.opened() as read_at:
            return read_exactly(read_at, offset, count, self.size)

    def json(self) -> Any:
        with parsing(self.path):
            if self.size > MAX_JSON_BYTES:
                raise ValueError(f"it has {self.size} bytes, and the limit is {MAX_JSON_BYTES}")
            return json.loads(self.read(0, self.size))


@functools.lru_cache(maxsize=1024)
def _open_object(file: File) -> _native.StoredFile:
    """Opens an object once, since that takes requests, and holds no descriptor."""
    return _native.open_file(file.path)


def map_reads(path: Path, read: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Calls `read` with each item. Where each call waits for an object store, many run at once."""
    if not is_url(path):
        return list(map(read, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(READS_AT_ONCE) as pool:
        return list(pool.map(read, items))


def read_exactly(read_at: ReadAt, offset: int, count: int, end: int) -> bytes:
    """Reads a range, which must lie before the offset `end`."""
    is_inside = 0 <= offset <= offset + count <= end
    if not is_inside or len(data := read_at(offset, count)) < count:
        raise ValueError(f"it is cut short, and lacks the {count} bytes from offset {offset}")
    return data


class Location(NamedTuple):
    """Where the elements of a piece are, in its file."""

    offset: int
    strides: Index  # in bytes
    # The offset, size and CRC-32 of a range that has the elements, if the format has one.
    checksum: tuple[int, int, int] | None = None


class Piece(NamedTuple):
    """A box of a tensor. Equal pieces are the same elements."""

    file: File
    origin: Index
    shape: Index
    # This is a function if finding the location takes a read of its own.
    location: Location | Callable[[], Location]


@dataclass(slots=True)
class StoredTensor:
    """Stands for a tensor in a parsed state."""

    dtype: str
    shape: Index
    pieces: tuple[Piece, ...]
    members: Mapping[str, Any] = field(default_factory=dict)  # for its node in the tree

    @classmethod
    def whole(
        cls, file: File, dtype: str, shape: Index, location: Location, /, **members: Any
    ) -> "StoredTensor":
        pieces = () if 0 in shape else (Piece(file, (0,) * len(shape), shape, location),)
        return cls(dtype, shape, pieces, members)


def whole_numbers(values: Any) -> Index:
    """Returns a shape, strides or offsets, after checking that C++ can take them."""
    numbers = tuple(values)
    for each in numbers:
        if type(each) is not int or not 0 <= each < 2**56 or len(numbers) > _MAX_AXES:
            raise ValueError("a tensor has an impossible shape, stride or offset")
    return numbers


def shape_of(values: Any) -> Index:
    shape = whole_numbers(values)
    if math.prod(filter(None, shape)) >= 2**56:
        raise ValueError(f"a tensor has the impossible shape {list(shape)}")
    return shape


def row_major_strides(shape: Index, width: int) -> Index:
    strides = [width] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)
