"""Finds the end of a backward pass, by wrapping the function that every `backward` calls.

Paddle's own final hooks do not serve. They also run at the end of the passes that `recompute`
nests, and they garble exceptions.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from headrace.paddle._compat import core


class _BackwardState(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.callbacks: list[Callable[[], None]] = []
        self.failure: BaseException | None = None


_state = _BackwardState()


def is_running() -> bool:
    """Whether `backward` is running. `paddle.grad` does not count, since it fills no gradients."""
    return _state.depth > 0


def call_at_end(callback: Callable[[], None]) -> None:
    _state.callbacks.append(callback)


def in_hook(work: Callable[..., None], *arguments: Any) -> None:
    """Calls `work`, and makes `backward` raise any exception from it unchanged."""
    try:
        work(*arguments)
    except BaseException as error:
        _state.failure = error
        raise


@functools.cache
def watch() -> None:
    run_backward = core.eager.run_backward

    @functools.wraps(run_backward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        is_outermost = _state.depth == 0
        if is_outermost:
            _state.callbacks, _state.failure = [], None
        _state.depth += 1
        try:
            result = run_backward(*args, **kwargs)
        except Exception:
            if _state.failure is None:
                raise
            raise _state.failure from None
        finally:
            _state.depth -= 1
        while is_outermost and _state.callbacks:
            _state.callbacks.pop(0)()
        return result

    core.eager.run_backward = watched
