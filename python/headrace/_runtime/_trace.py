"""`trace`, which records a timeline of a block of code."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from headrace import _native
from headrace._base._checks import expanded_path, int32, printable
from headrace._base._errors import UsageError
from headrace._framework import _frameworks


class Span:
    """Marks a `with` block on the calling thread's track, if a trace is open."""

    __slots__ = ("_begins", "_name")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise UsageError(f"a span's name must be text, not {name!r}")
        self._name = printable(name)
        self._begins: list[int] = []

    def __enter__(self) -> None:
        self._begins.append(_native.begin_span())

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        _native.end_span(self._name, self._begins.pop(), isinstance(error, Exception))


class Trace:
    """An open trace, as `trace` yields it. `path` is the file that this process writes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def span(self, name: str) -> Span:
        """Returns a context manager that shows its block on the calling thread's track."""
        return Span(name)


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], rank: int | None = None) -> Iterator[Trace]:
    """Writes a timeline of the block, for https://ui.perfetto.dev.

    Work that has not ended with the block is left out.

    Args:
        path: The file, which is replaced. Missing folders are made.
        rank: By default this process's, if the job has several. Rank 3 turns "trace.json" into
            "trace.rank3.json", and `merge_traces` joins such files.
    """
    adapters = _frameworks.training()
    if rank is not None:
        rank = int32("rank", rank, least=0)
    else:
        ranks = (adapter.rank_among_several() for adapter in adapters)
        rank = next((each for each in ranks if each is not None), None)
    recorder = _native.Trace(expanded_path("path", path), rank)
    try:
        with contextlib.ExitStack() as stack:
            for adapter in adapters:
                stack.enter_context(adapter.steps_as_spans())
            yield Trace(recorder.path)
    finally:
        if dropped := recorder.close():
            warnings.warn(
                f"{recorder.path} lacks {dropped:,} slices, which came faster than they could be "
                "written",
                stacklevel=3,
            )
