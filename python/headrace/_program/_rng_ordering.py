"""Keeps the draws from random generators in program order."""

import contextlib
import functools
import random
from collections.abc import Iterable, Iterator
from typing import Any

from headrace import _native
from headrace._framework import _frameworks

# One resource stands for the default generators of Python, NumPy and the framework's host.
DEFAULTS = id(random)

_PYTHON = random.random.__self__  # type: ignore[attr-defined]
_SMALL_STATE, _END_BYTES = 1024, 64


def resource_of(item: Any) -> int | None:
    """Returns the resource id of a generator or of a module such as `random`, or else None."""
    import numpy as np

    if isinstance(item, np.random.Generator):
        item = item.bit_generator
    if any(item is each for each in (random, np.random, _numpy_default())):
        return DEFAULTS
    if isinstance(item, random.Random | np.random.RandomState | np.random.BitGenerator):
        return id(item)
    adapter = _frameworks.executor()
    if adapter is None or not adapter.is_generator(item):
        return None
    return DEFAULTS if adapter.is_default_generator(item) else id(item)


def follow_defaults() -> None:
    """Points `WATCH` at the default generators. Call it before each run, since they can change."""
    current = (_numpy_default(), _frameworks.executor())
    if _watched != current:
        _follow(*current)


def _follow(bit_generator: Any, adapter: _frameworks.Executor | None) -> None:
    import numpy as np

    global _watched  # noqa: PLW0603
    # Each of these keeps its state inside itself, after the header that every object has.
    owners = (_PYTHON, bit_generator, np.random.rand.__self__)  # type: ignore[attr-defined]
    header = object.__basicsize__
    states = [(id(each) + header, type(each).__basicsize__ - header) for each in owners]
    ranges = [each for state in states for each in _ends(*state)]
    WATCH.ranges = ranges + (adapter.default_generator_memory() if adapter else [])
    _watched = (bit_generator, adapter)  # This keeps the memory alive.


def _ends(address: int, size: int) -> list[tuple[int, int]]:
    """Returns the addresses and sizes of the parts of a state that any draw changes.

    A Mersenne twister has its position before or after its table, and refills all of that at once.
    """
    if size <= _SMALL_STATE:
        return [(address, size)]
    return [(address, _END_BYTES), (address + size - _END_BYTES, _END_BYTES)]


def _report_draw() -> None:
    _native.note_use(
        DEFAULTS,
        "a default random generator, unless only one does or another thread drew meanwhile",
        "list the generator, such as torch.default_generator, in the writes of each operation that "
        "draws from it",
    )


# This reports an operation's undeclared draw from a default generator, which is an error unless the
# stream assignment happens to order it. A generator's state does not say which thread changed it,
# so a watched operation never runs beside one that declares its draws.
# `random.gauss` keeps every other sample in an attribute.
WATCH = _native.DrawWatch([], functools.partial(getattr, _PYTHON, "gauss_next"), _report_draw)
_watched: tuple[Any, ...] = ()


@contextlib.contextmanager
def undone(generators: Iterable[Any]) -> Iterator[None]:
    """Restores these generators, and the default ones, when the block ends."""
    import numpy as np

    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        for each in generators:
            source = getattr(each, "bit_generator", each)
            if isinstance(source, random.Random):
                stack.callback(source.setstate, source.getstate())
            elif isinstance(source, np.random.BitGenerator):
                stack.callback(setattr, source, "state", source.state)
            elif hasattr(source, "set_state"):
                stack.callback(source.set_state, source.get_state())
        if adapter := _frameworks.executor():
            stack.enter_context(adapter.default_draws_undone())
        yield


def _numpy_default() -> Any:
    import numpy as np

    return np.random.get_bit_generator()  # type: ignore[attr-defined]
