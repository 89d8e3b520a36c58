"""Runs Paddle's operations in a program on the host."""

from collections.abc import Callable
from typing import TypeVar

import paddle

T = TypeVar("T")


def under_present_modes(fn: Callable[[], T]) -> Callable[[], T]:
    """Wraps `fn` to run, on any thread, with gradients enabled or disabled as they are now."""
    grad = paddle.is_grad_enabled()

    def call() -> T:
        with paddle.set_grad_enabled(grad):
            return fn()

    return call
