"""A stand-in for the part of `torch.cuda` that a snapshot's buffer uses, on host memory.

It keeps the rules of PyTorch's native allocator: a cache for each stream, blocks that wait for
their recorded streams, and a retry that empties the cache. Each call is checked against the
signature of the installed PyTorch.
"""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import torch

from headrace.torch import _memory
from headrace.torch._state import _snapshot_buffer

MIB = 1 << 20


class Stream:
    def __init__(self):
        self.is_busy = False
        self.waited_for = []

    def query(self):
        return not self.is_busy

    def wait_stream(self, stream):
        self.waited_for.append(stream)


class Block:
    def __init__(self, size, stream):
        self.size, self.stream = size, stream
        self.bytes = torch.zeros(size, dtype=torch.uint8)
        self.recorded = []
        self.is_live = False


class Memory:
    def __init__(self, block):
        block.is_live, block.recorded = True, []
        self.record_stream = block.recorded.append
        self.data_ptr = block.bytes.data_ptr
        weakref.finalize(self, setattr, block, "is_live", False)


class Cuda:
    def __init__(self, monkeypatch, total):
        self.total = total
        self.backend, self.fraction, self.is_capturing = "native", 1.0, False
        self.used_by_job = 0
        self.blocks = []
        self.mallocs = self.frees = self.retries = 0
        self.current = self.default = Stream()
        self.streams = {}

        calls = {
            "get_allocator_backend": lambda: self.backend,
            "is_current_stream_capturing": lambda: self.is_capturing,
            "get_per_process_memory_fraction": lambda _: self.fraction,
            "mem_get_info": lambda _: (self.free, self.total),
            "memory_stats_as_nested_dict": self._stats,
            "empty_cache": self.empty_cache,
            "current_stream": lambda _: self.current,
            "device": contextlib.nullcontext,
            "stream": self._on_stream,
        }
        checked = {
            name: mock.create_autospec(getattr(torch.cuda, name), side_effect=call)
            for name, call in calls.items()
        }
        stand_in = SimpleNamespace(
            cuda=SimpleNamespace(**checked),
            empty=lambda size, **_: self.allocate(size),
            uint8=torch.uint8,
            OutOfMemoryError=torch.OutOfMemoryError,
        )
        monkeypatch.setattr(_snapshot_buffer, "torch", stand_in)
        monkeypatch.setattr(
            _memory, "stream_at", lambda _, handle: self.streams.setdefault(handle, Stream())
        )

    @property
    def free(self):
        return self.total - self.used_by_job - sum(block.size for block in self.blocks)

    def allocate(self, size):
        for block in self.blocks:
            is_idle = not block.is_live and all(stream.query() for stream in block.recorded)
            if is_idle and block.stream is self.current and block.size >= size:
                return Memory(block)
        if not self._has_room(size):
            self.retries += 1
            self.empty_cache()
        if not self._has_room(size):
            raise torch.OutOfMemoryError
        self.mallocs += 1
        self.blocks.append(Block(size, self.current))
        return Memory(self.blocks[-1])

    def empty_cache(self):
        live = [block for block in self.blocks if block.is_live]
        self.frees += len(self.blocks) - len(live)
        self.blocks = live

    def _has_room(self, size):
        return size <= self.free - self.total * (1 - self.fraction)

    def _stats(self, _device):
        if self.backend != "native":
            raise RuntimeError("a pluggable allocator has no statistics")
        reserved = {"all": {"current": self.total - self.free}}
        return {"reserved_bytes": reserved, "num_device_free": self.frees}

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before
