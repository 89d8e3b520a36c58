"""Records the frameworks' thread-local modes, so that any thread can put them in force."""

import contextlib
import functools

from headrace import _native
from headrace._framework import _frameworks


def present(device: str) -> _native.Modes:
    return _combined(tuple(each.present_modes(device) for each in _frameworks.training()))


@functools.cache
def _combined(modes: tuple[_frameworks.Modes, ...]) -> _native.Modes:
    def enter() -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            for each in modes:
                each.enter(stack)
            return stack.pop_all()

    return _native.Modes([probe for each in modes for probe in each.probes()], enter)
