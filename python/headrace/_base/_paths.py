"""Paths that may be URLs of object stores."""

import errno
import fnmatch
import io
import os
import stat
from collections.abc import Generator
from pathlib import Path, PosixPath
from typing import Any, Self

from headrace import _native
from headrace._base._checks import expanded_path
from headrace._base._errors import UsageError

_READ_AHEAD_BYTES = 64 << 10


def is_url(value: Any) -> bool:
    """Whether this is the URL of an object store that headrace supports."""
    return isinstance(value, str | bytes | os.PathLike) and _native.is_url(os.fsencode(value))


def as_path(name: str, value: Any) -> Path:
    """Checks the argument `name`, and returns it as a `Url` or a local path, with no request."""
    if not is_url(value):
        if not (text := expanded_path(name, value, takes_urls=True)):
            raise UsageError(f"the {name} is empty")
        return Path(text)
    if b"\0" in os.fsencode(value):
        raise UsageError(f"{name} cannot hold a null character")
    from headrace._base import _object_client

    url = _native.absolute_location(os.fsencode(value))
    _object_client.connect(str(Url(*url.parts[:2])))
    return url


class Url(PosixPath):
    """A path in an object store, such as `s3://bucket/run`.

    Its methods see what a `Checkpointer` does: committed steps under their names, and Lightning's
    links. Functions of `os` and `shutil` do not take it, and `Path(url)` loses one of its slashes.
    """

    __slots__ = ()

    def __str__(self) -> str:
        text = super().__str__()
        scheme, _, rest = text.partition("/")
        is_absolute = scheme.endswith(":") and rest and not rest.startswith("/")
        return f"{scheme}//{rest}" if is_absolute else text

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def relative_to(self, *other: Any, **options: Any) -> Any:
        return Path(*super().relative_to(*other, **options).parts)

    def is_absolute(self) -> bool:
        return True

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        if strict:
            self.stat()
        return type(self)(_native.resolve(self))

    def readlink(self) -> Self:
        return self.resolve()

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:  # noqa: ARG002
        if (found := _native.status(self)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        is_file, inode, size, nanoseconds = found
        mode, time = (stat.S_IFREG if is_file else stat.S_IFDIR) | 0o755, nanoseconds // 10**9
        times = {"st_mtime": float(time), "st_mtime_ns": nanoseconds}
        return os.stat_result((mode, inode, 0, 1, 0, 0, size, time, time, time), times)

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return _native.status(self) is not None or (not follow_symlinks and self.is_symlink())

    def is_dir(self, **_: bool) -> bool:
        return (found := _native.status(self)) is not None and not found[0]

    def is_file(self, **_: bool) -> bool:
        return (found := _native.status(self)) is not None and found[0]

    def is_symlink(self) -> bool:
        return _native.is_link(self)

    def iterdir(self) -> Generator[Self, None, None]:
        return (self / name for name in _native.names_in(self))

    def glob(self, pattern: Any, **_: Any) -> Generator[Self, None, None]:
        first, _slash, rest = str(pattern).partition("/")
        if first == "**":
            yield from self.glob(rest or "*")
        for each in self.iterdir():
            if not fnmatch.fnmatchcase(each.name, first):
                continue
            if not rest and first != "**":
                yield each
            elif each.is_dir():
                yield from each.glob(pattern if first == "**" else rest)

    def rglob(self, pattern: Any, **_: Any) -> Generator[Self, None, None]:
        return self.glob(f"**/{pattern}")

    def open(  # type: ignore[override]
        self, mode: str = "r", buffering: int = -1, encoding: str | None = None, **options: Any
    ) -> Any:
        if mode not in {"r", "rb", "rt"}:
            raise UsageError(f"{self} cannot be opened with mode {mode!r}; call write_bytes")
        with _native.CachedLookups():
            self.stat()
            raw = _ObjectReader(_native.open_file(self))
        stream = io.BufferedReader(raw, _READ_AHEAD_BYTES) if buffering else raw
        return stream if mode == "rb" else io.TextIOWrapper(stream, encoding, **options)

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8", errors or "strict")

    def write_bytes(self, data: Any) -> int:
        _native.replace_file(self, content := bytes(data))
        return len(content)

    def write_text(self, data: str, encoding: str | None = None, *_: Any, **__: Any) -> int:
        self.write_bytes(data.encode(encoding or "utf-8"))
        return len(data)

    def mkdir(self, *_: Any, **__: Any) -> None:
        """Does nothing, since a folder exists for as long as it has objects."""

    def unlink(self, missing_ok: bool = False) -> None:
        if self.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
        if not missing_ok:
            self.stat()
        _native.remove_tree(self)


class _ObjectReader(io.RawIOBase):
    def __init__(self, file: _native.StoredFile) -> None:
        self._file = file
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._file.size())[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._at, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self._file.size() - self._at, 0)) or b""
