"""Keeps the draws from random generators in program order."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from headrace import _native
from headrace._framework import _frameworks

T = TypeVar("T")

# One resource stands for the default generators of Python, NumPy and the framework's host.
DEFAULTS = id(random)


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


def watched(perform: Callable[[int], T]) -> Callable[[int], T]:
    """Wraps an operation to report an undeclared draw from a default generator.

    The draw is an error unless the stream assignment happens to order it. A generator's state does
    not say which thread changed it, so a wrapped operation never runs beside one that declares its
    draws.
    """

    def perform_watched(stream: int) -> T:
        before = _default_states()
        result = perform(stream)
        if _default_states() != before:
            _native.note_use(
                DEFAULTS,
                "a default random generator, unless only one does or another thread drew meanwhile",
                "list the generator, such as torch.default_generator, in the writes of each "
                "operation that draws from it",
            )
        return result

    return perform_watched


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


def _default_states() -> tuple[object, ...]:
    adapter = _frameworks.executor()
    state: Any = _numpy_default().state["state"]
    return (
        random.getstate(),
        [each if isinstance(each, int) else each.tobytes() for each in state.values()],
        adapter.default_generator_state() if adapter else None,
    )
