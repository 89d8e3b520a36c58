"""Records the frameworks' thread-local modes, so that any thread can put them in force."""

import contextlib
import functools

from headrace import _native
from headrace._framework import _frameworks


def present(device: str) -> tuple[_native.Modes, bool]:
    """Returns this thread's modes, and whether the frameworks let operations run at once."""
    return _combined(tuple([each.present_modes(device) for each in _frameworks.training()]))


@functools.cache
def _combined(modes: tuple[_frameworks.Modes, ...]) -> tuple[_native.Modes, bool]:
    def enter() -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            for each in modes:
                each.enter(stack)
            return stack.pop_all()

    probes = [probe for each in modes for probe in each.probes()]
    set_ups = [function for each in modes for function in each.thread_set_ups()]
    return _native.Modes(probes, enter, set_ups), all(each.runs_concurrently() for each in modes)
