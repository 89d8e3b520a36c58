"""Runs Paddle's operations in a program on the host."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import paddle


class Modes(NamedTuple):
    """Implements the `Modes` protocol."""

    grad: bool

    def probes(self) -> list[tuple[Callable[[], bool], bool]]:
        return [(paddle.is_grad_enabled, self.grad)]

    def enter(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(paddle.set_grad_enabled(self.grad))

    def thread_set_ups(self) -> list[Callable[[], object]]:
        return []

    def runs_concurrently(self) -> bool:
        return False  # All threads share Paddle's tracer and generator.


def present_modes(_device: str) -> Modes:
    return Modes(paddle.is_grad_enabled())
