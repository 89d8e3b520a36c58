"""Reads and sets the modes of PyTorch under which a function is recorded and replayed."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headrace.torch._capture._recording import ACTIVE

_announcing = threading.Lock()


def present() -> tuple[Any, ...]:
    """Returns the grad mode, and the autocast of each kind of device."""
    kinds = ("cpu", "cuda")
    casts = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]
    return torch.is_grad_enabled(), *casts


def kept_for(call: Callable[[], object], outer: tuple[Any, ...]) -> Callable[[], object]:
    """Gives the call the grad mode and the autocast that the function has entered."""
    if (modes := present()) == outer:
        return call

    def run() -> object:
        with torch.set_grad_enabled(modes[0]), contextlib.ExitStack() as stack:
            for cast in set(modes[1:]) - set(outer[1:]):
                stack.enter_context(torch.autocast(*cast))
            return call()

    return run


@contextlib.contextmanager
def capture_announced() -> Iterator[None]:
    """Makes PyTorch say that a recorded function's stream is capturing, as in a CUDA graph."""
    with _announcing:
        original = torch.cuda.is_current_stream_capturing
        torch.cuda.is_current_stream_capturing = lambda: ACTIVE.recording is not None or original()
        try:
            yield
        finally:
            torch.cuda.is_current_stream_capturing = original


def without_compiling() -> contextlib.AbstractContextManager[Any]:
    """A compiled function's own kernels would bypass the dispatcher."""
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


def without_autocast() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        stack.enter_context(torch.autocast(kind, enabled=False))
    return stack
