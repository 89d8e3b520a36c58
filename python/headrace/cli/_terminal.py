"""Formats tables, sizes and progress bars for the terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from humanfriendly import format_size
from tabulate import tabulate
from tqdm import tqdm


def escaped(text: str) -> str:
    """Escapes the characters that a terminal would obey or hide, which any stored name may have."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> list[str]:
    cells = [[escaped(str(cell)) for cell in row] for row in rows]
    if not cells:
        return []
    text = tabulate(cells, headers, "plain", disable_numparse=True, preserve_whitespace=True)
    return text.splitlines()


def size_text(size: float) -> str:
    return format_size(round(size))


def metrics_text(metrics: Mapping[str, float | str]) -> str:
    return " ".join(f"{name}={float(value):.6g}" for name, value in metrics.items())


def progress(description: str, total_bytes: int) -> "tqdm[NoReturn]":
    """Returns a progress bar that appears only on a terminal, and only after half a second."""
    return tqdm(
        desc=escaped(description),
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=0.5,
        leave=False,
        disable=None,
        file=sys.stderr,
    )
