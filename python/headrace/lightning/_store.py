"""Shows Lightning a run in an object store, whose names are links that fsspec does not see."""

import contextlib
import datetime as dt
import io
from collections.abc import Callable, Iterator
from typing import Any

from headrace._base._paths import Url, as_path, is_url


class StoreFiles:
    """The calls that Lightning makes to the fsspec file system of a checkpoint's folder."""

    def exists(self, path: Any) -> bool:
        return as_path("path", path).exists()

    def isdir(self, path: Any) -> bool:
        return as_path("path", path).is_dir()

    def ls(self, path: Any, detail: bool = False) -> list[str]:  # noqa: ARG002 (never true)
        return list(map(str, as_path("path", path).iterdir()))

    def modified(self, path: Any) -> dt.datetime:
        name = as_path("path", path)
        file = name / "manifest.json" if name.is_dir() else name
        return dt.datetime.fromtimestamp(file.stat().st_mtime, dt.UTC)

    @contextlib.contextmanager
    def open(self, path: Any, _mode: str) -> Iterator[io.StringIO]:
        """Opens a text file for writing, as `to_yaml` does."""
        yield (text := io.StringIO())
        as_path("path", path).write_text(text.getvalue())


def files_of_run(stock: Callable[..., Any], path: Any, **options: Any) -> Any:
    """Stands in for Lightning's `get_filesystem` while our callback asks for that of its folder."""
    return StoreFiles() if is_url(path) else stock(path, **options)


def files_of_candidate(stock: Callable[..., Any], path: Any, **options: Any) -> Any:
    """Stands in for it as Lightning chooses "last". Only our callback gives it a `Url`."""
    return StoreFiles() if isinstance(path, Url) else stock(path, **options)
