"""Formats tables, sizes and progress bars for the terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from humanfriendly import format_size


def escaped(text: str) -> str:
    """Escapes the characters that a terminal would obey or hide, which any stored name may have."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> list[str]:
    cells = [[escaped(str(cell)) for cell in row] for row in rows]
    if not cells:
        return []
    cells = [list(headers), *cells] if headers else cells
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip(" ") for row in cells]


def listed(keys: Iterable[str]) -> str:
    names = list(keys)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def size_text(size: float) -> str:
    return format_size(round(size))


def metrics_text(metrics: Mapping[str, float | str]) -> str:
    return " ".join(f"{name}={float(value):.6g}" for name, value in metrics.items())


@contextlib.contextmanager
def progress(description: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances a bar, which appears on a terminal after half a second."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _bytes: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=escaped(description),
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=0.5,
        leave=False,
        file=sys.stderr,
    ) as bar:
        yield bar.update
