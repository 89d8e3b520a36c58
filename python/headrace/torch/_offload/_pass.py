"""Follows one stream through a forward and a backward pass, and does what its schedule says."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage

from headrace import _native
from headrace.torch import _compat
from headrace.torch._offload import _copies, _history
from headrace.torch._offload._copies import Copy

_PINNING_SECONDS = 500e-6  # Taking a buffer that is already pinned is far quicker than this.


class SavedStorage:
    """The memory of one or more saved tensors. It lives as long as autograd keeps one of them."""

    def __init__(self, owner: "Pass", number: int, tensor: Tensor) -> None:
        self.owner = owner
        self.number = number
        self.storage: UntypedStorage | None = tensor.untyped_storage()
        self.original = weakref.ref(self.storage)
        self.written_as = _written_as(tensor)
        self.on_host: Tensor | None = None
        self.copy: Copy | None = None
        self.is_used = False

    def has_values_of(self, alias: Tensor) -> bool:
        """Whether the copy on the host, if it has begun, is sure to have an alias's values."""
        return self.on_host is None or self.written_as == _written_as(alias)


def _written_as(tensor: Tensor) -> tuple[object, ...]:
    """Returns a value that views of one tensor share until one of them is written.

    Custom kernels fill a buffer part by part, and change no version. So different parts count as
    written together only if they are of the result of a recorded operation.
    """
    base = _compat.view_base(tensor)
    base = tensor if base is None else base
    part = None if base.grad_fn else (tensor.storage_offset(), tensor.shape, tensor.stride())
    return _compat.tensor_id(base), _compat.version_of(tensor), part


class Pass:
    def __init__(
        self, record: _history.Record, device: torch.device, stream: torch.cuda.Stream | None
    ) -> None:
        self._record = record
        self._schedule = record.schedule
        self._device = device
        self._stream = stream
        self._lock = threading.RLock()  # Backward passes over one graph may run on several threads.
        self._saved: weakref.WeakValueDictionary[int, SavedStorage] = weakref.WeakValueDictionary()
        self._by_storage: weakref.WeakValueDictionary[int, SavedStorage] = (
            weakref.WeakValueDictionary()
        )
        self._count = 0

    @property
    def is_open(self) -> bool:
        """Whether it takes more tensors, which it does until they are used or all dropped."""
        return not self._record.has_ended and (self._count == 0 or len(self._saved) > 0)

    def holder_of(self, storage: UntypedStorage) -> SavedStorage | None:
        saved = self._by_storage.get(_compat.storage_id(storage))
        return saved if saved is not None and saved.original() is storage else None

    def save(self, tensor: Tensor, ordinal: int) -> SavedStorage:
        with self._lock:
            saved = self._saved[self._count] = SavedStorage(self, self._count, tensor)
            self._count += 1
            storage = tensor.untyped_storage()
            self._by_storage[_compat.storage_id(storage)] = saved
            self._act(
                self._schedule.save(ordinal, storage.nbytes(), _compat.next_sequence_number())
            )
            return saved

    def end_forward(self) -> None:
        with self._lock:
            if not self._record.has_ended:
                self._record.has_ended = True
                with self._on_own_stream():
                    self._act(self._schedule.end_forward())

    def use(self, saved: SavedStorage) -> UntypedStorage:
        with self._lock, self._on_own_stream():
            if not saved.is_used:
                self.end_forward()
                saved.is_used = self._record.has_backward = True
                self._act(self._schedule.use(saved.number), saved)
            if saved.storage is None:  # An earlier fetch ran out of memory.
                self._fetch(saved)
            self._join(saved)
            assert saved.storage is not None
            return saved.storage

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Makes the pass's stream current, since its memory is reused in that stream's order."""
        own = self._stream
        if own is None or _compat.current_stream_handle(own.device_index) == own.cuda_stream:
            yield
            return
        with torch.cuda.stream(own):
            yield
        torch.cuda.current_stream(self._device).wait_stream(own)

    def _act(self, actions: _native.ActivationActions, used: SavedStorage | None = None) -> None:
        if clock := self._record.clock:
            clock.arrive()
        may_stall = False
        for numbers, act in (
            (actions.offload, self._offload),
            (actions.release, self._release),
            (actions.fetch, self._fetch),
        ):
            for number in numbers:
                if saved := self._saved.get(number):
                    act(saved)
                    may_stall = True
        if used is not None and used.copy is not None:
            self._join(used)
            may_stall = True
        if clock and may_stall:
            clock.leave()

    def _offload(self, saved: SavedStorage) -> None:
        assert saved.storage is not None
        size, began = saved.storage.nbytes(), time.perf_counter()
        buffer = _history.link_of(self._device).buffers.take(size) if size else None
        self._record.has_pinned |= time.perf_counter() - began > _PINNING_SECONDS
        if buffer is not None:  # The tensor stays where it is if the pinned budget is exhausted.
            on_host = _copies.first_bytes(buffer, size)
            saved.copy = Copy([_copies.bytes_of(saved.storage)], [on_host], to_host=True)
            saved.on_host = on_host
            self._record.offloaded_bytes += size

    def _release(self, saved: SavedStorage) -> None:
        if saved.on_host is not None:
            self._join(saved)
            saved.storage = None

    def _fetch(self, saved: SavedStorage) -> None:
        if saved.on_host is None:
            return
        saved.storage = saved.original()
        if saved.storage is not None:
            self._schedule.note_kept_alive(saved.number)
        else:
            fetched = torch.empty_like(saved.on_host, device=self._device)
            saved.copy = Copy([fetched], [saved.on_host], to_host=False)
            saved.storage = fetched.untyped_storage()
        saved.on_host = None

    def _join(self, saved: SavedStorage) -> None:
        if saved.copy is not None:
            saved.copy.join()
            saved.copy = None
