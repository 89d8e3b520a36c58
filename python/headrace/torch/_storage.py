"""Finds the fields of PyTorch's storages and tensors that the bindings use.

They are private and differ between releases, so no offset is assumed. Each is found by its value
in an object of our own, and is used only if that object looks exactly as expected.
"""

import ctypes
import functools
import sys

import torch
from torch import Tensor, UntypedStorage

from headrace import _native

_WORD = ctypes.sizeof(ctypes.c_size_t)
# No release has a smaller storage object than this.
_WORDS = 11
# No release has a smaller TensorImpl than this.
_TENSOR_WORDS = 22
_COUNTER_FIELDS = 5  # A version counter has at least this many fields of four bytes.
_MATERIALIZE_COW = "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"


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


@functools.cache
def tensor_offsets() -> _native.TensorOffsets | None:
    """Returns the offsets of a tensor's fields, or None if this release has an unknown layout."""
    try:
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(False),
        ):
            return _find_tensor_offsets()
    except (AttributeError, RuntimeError, ValueError):
        return None


def _find_tensor_offsets() -> _native.TensorOffsets:
    """Raises `ValueError` unless there is exactly one candidate for each field."""

    def new(dtype: torch.dtype = torch.complex64) -> Tensor:
        return torch.empty(37, dtype=dtype, device="cpu")

    def words(tensor: Tensor) -> list[int]:
        return list((ctypes.c_size_t * _TENSOR_WORDS).from_address(tensor._cdata))

    tensor = new()
    in_object = (ctypes.c_size_t * (Tensor.__basicsize__ // _WORD)).from_address(id(tensor))
    (impl,) = (i for i, word in enumerate(in_object) if word == tensor._cdata)
    address = tensor.untyped_storage()._cdata
    (storage,) = (i for i, word in enumerate(words(tensor)) if word == address)

    # A detached tensor shares the version counter, `data` has its own, and an inference tensor has
    # none.
    aliases = tensor.detach(), tensor.data
    with torch.inference_mode():
        unversioned = new()
    # The search ends at the first extent, since unused extents after it are not initialized.
    rows = list(zip(*map(words, [tensor, *aliases, unversioned]), strict=True))
    rows = rows[: rows.index((len(tensor),) * 4)]
    (counter,) = (
        i
        for i, (own, detached, data, none) in enumerate(rows)
        if own == detached != data and none == 0 != own
    )
    fields = (ctypes.c_uint32 * _COUNTER_FIELDS).from_address(words(tensor)[counter])
    torch.autograd.graph.increment_version([tensor] * 123)
    (version,) = (i for i, field in enumerate(fields) if field == tensor._version == 123)

    # These are the dtypes' numbers in c10::ScalarType, which saved models depend on.
    numbers = {torch.uint8: 0, torch.int32: 3, torch.float32: 6, torch.bfloat16: 15}
    samples = [new(each) for each in numbers]
    columns = zip(
        *(ctypes.string_at(t._cdata, _TENSOR_WORDS * _WORD) for t in samples), strict=True
    )
    (dtype,) = (i for i, column in enumerate(columns) if column == tuple(numbers.values()))

    # The dispatch keys are in the word after the dtype's, which is the last of the object.
    keys = dtype // _WORD + 1
    key_set = ctypes.c_uint64.from_address(tensor._cdata + keys * _WORD)
    plain = key_set.value
    torch._C._set_conj(tensor, True)
    torch._C._set_neg(tensor, True)
    lazy_keys = key_set.value ^ plain
    if lazy_keys.bit_count() != 2 or key_set.value != torch._C._dispatch_keys(tensor).raw_repr():
        raise ValueError("the dispatch keys are elsewhere")
    return _native.TensorOffsets(
        impl * _WORD, storage * _WORD, counter * _WORD, version * 4, dtype, keys * _WORD, lazy_keys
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
