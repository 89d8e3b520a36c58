"""Finds the fields of PyTorch's storages that python/bindings/torch_storage.h describes.

They are private and differ between releases, so no offset is assumed. Each is found by its value
in a storage of our own, and is used only if that storage looks exactly as expected.
"""

import ctypes
import functools
import sys

import torch
from torch import UntypedStorage

from headrace import _native

_WORD = ctypes.sizeof(ctypes.c_size_t)
# No release has a smaller storage object than this.
_WORDS = 11
_MATERIALIZE_COW = "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"


def hold(storages: list[UntypedStorage], views: _native.Views) -> None:
    """Keeps the memory of the last tensors in `views` alive, even if these storages are resized."""
    if found := offsets():
        found.hold(views, storages)
    else:
        views.hold(storages)


@functools.cache
def offsets() -> _native.StorageOffsets | None:
    """Returns the offsets of a storage's fields, or None if this release has an unknown layout."""
    storage = UntypedStorage(1234, device="cpu")
    words, address = _words(storage), storage.data_ptr()
    # The default allocator uses the address as the context, and the deleter lies between the two.
    places = [i * _WORD for i, word in enumerate(words) if word == address]
    if len(places) != 2 or places[1] - places[0] != 2 * _WORD or words.count(storage.nbytes()) != 1:
        return None
    (data, context), size = places, words.index(storage.nbytes()) * _WORD
    return _native.StorageOffsets(
        data, data + _WORD, context, size, *_materializer_offsets(storage)
    )


def _materializer_offsets(storage: UntypedStorage) -> tuple[int, int]:
    """Returns the offsets of the copy-on-write callback and its flag, or zeros if not found.

    A lazy clone reveals them: it sets the callback to PyTorch's own, and one flag in the word
    before.
    """
    before = _words(storage)
    try:
        function = ctypes.cast(ctypes.CDLL("libc10.so")[_MATERIALIZE_COW], ctypes.c_void_p)
        # A mode, such as that of fake tensors, would keep the clone from reaching the storage.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            torch._lazy_clone(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        after = _words(storage)
        index = after.index(function.value or -1)
    except (AttributeError, OSError, RuntimeError, ValueError):
        return 0, 0
    flags = (before[index - 1] ^ after[index - 1]).to_bytes(_WORD, sys.byteorder)
    if before[index] != 0 or sum(flags) != 1:
        return 0, 0
    return index * _WORD, (index - 1) * _WORD + flags.index(1)


def _words(storage: UntypedStorage) -> list[int]:
    return list((ctypes.c_size_t * _WORDS).from_address(storage._cdata))
