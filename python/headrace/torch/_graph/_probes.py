"""Finds the private state of PyTorch that a host program reads or sets around every operation.

Each is found by its value in an object or a thread of our own.
"""

import ctypes
import functools
from concurrent.futures import Future
from threading import Thread

import torch

from headrace import _native
from headrace._base._errors import UsageError
from headrace.torch import _compat

_SEED = 0x1D872B41C3A5F96E
# These are offsets from the seed, and sizes: the seed and position of a Mersenne twister, its first
# words, and whether each of two normal samples is cached. `set_state` may change the padding.
_GENERATOR_FIELDS = ((0, 12), (16, 16), (2524, 1), (2536, 1))


@functools.cache
def node_counter() -> _native.ThreadCounter:
    """Returns the counter from which each thread numbers its autograd nodes."""
    found: Future[_native.ThreadCounter] = Future()

    def find() -> None:
        try:
            leaf = torch.ones((), requires_grad=True)
            # The negation makes no node, so that a count of operators is not taken for this one.
            found.set_result(
                _native.ThreadCounter(_compat.next_sequence_number, lambda: -(leaf * 2).detach())
            )
        except Exception as error:
            found.set_exception(error)

    # A new thread has none of the caller's modes, which could keep nodes from being made.
    thread = Thread(target=find)
    thread.start()
    thread.join()
    return found.result()


@functools.cache
def default_generator_memory() -> list[tuple[int, int]]:
    """Returns addresses and sizes of bytes that any draw from the default generator changes."""
    own = torch.Generator("cpu").manual_seed(_SEED)
    head = ctypes.string_at(_compat.generator_address(own), 256)
    offset = head.find(bytes(ctypes.c_uint64(_SEED)))
    # The twister's first word is the low half of its seed.
    if offset < 0 or not head.startswith(bytes(ctypes.c_uint32(_SEED)), offset + 20):
        raise UsageError(
            f"headrace cannot watch the default generator of torch {torch.__version__}; list "
            "torch.default_generator in the writes of every operation, or upgrade headrace"
        )
    seed = _compat.generator_address(torch.default_generator) + offset
    return [(seed + start, size) for start, size in _GENERATOR_FIELDS]
