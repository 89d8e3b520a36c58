"""The bindings read tensors without calling Python, and agree with the adapters that they skip."""

import sys

import numpy as np
import pytest
import torch

import headrace as hr
from headrace import _native
from headrace.torch import _storage


class Subclass(torch.Tensor):
    pass


def python_calls_of(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


@pytest.fixture(params=["known layout", "unknown tensors", "unknown storages"])
def _any_release(request, monkeypatch):
    if request.param != "known layout":
        probe = "tensor_offsets" if request.param == "unknown tensors" else "offsets"
        monkeypatch.setattr(_storage, probe, lambda: None)
    _native.forget_tensor_readers()
    yield
    _native.forget_tensor_readers()


def test_a_first_call_under_inference_mode_finds_the_fields_too():
    with torch.inference_mode(), torch.device("meta"):
        assert _storage.tensor_offsets.__wrapped__() is not None
        unversioned = torch.zeros(2, device="cpu")
    assert hr.copy(unversioned, torch.ones(2)).result().all()


def test_ordinary_tensors_are_described_with_no_python_call():
    matrix = torch.ones(4, 4)
    tensors = [matrix, matrix.t()[1:], torch.nn.Parameter(matrix.half()), matrix.numpy()[::-1]]
    _native.describe(tensors, writable=True)
    assert python_calls_of(lambda: _native.describe(tensors, writable=True)) == []


def read_only(array):
    array.flags.writeable = False
    return array


# Each is an ordinary tensor, and one that only a flag or the class tells from it.
LOOKALIKES = {
    "conjugated": lambda: (t := torch.ones(2, dtype=torch.complex64), t.conj()),
    "negated": lambda: (torch.ones(2), torch.ones(2, dtype=torch.complex64).conj().imag),
    "uint4": lambda: (t := torch.ones(2, dtype=torch.uint8), t.view(torch.uint4)),
    "sparse": lambda: (t := torch.ones(2), t.to_sparse()),
    "nested": lambda: (t := torch.ones(2), torch.nested.as_nested_tensor([t])),
    "on meta": lambda: (t := torch.ones(2), t.to("meta")),
    "not initialized": lambda: (torch.ones(2), torch.nn.UninitializedParameter()),
    ">f4": lambda: (a := np.ones(2, "f4"), a.astype(">f4")),
    "datetime": lambda: (a := np.ones(2, "i8"), a.view("M8[s]")),
    "MaskedArray": lambda: (a := np.ones(2), np.ma.array(a)),
    "read-only": lambda: (np.ones(2), read_only(np.ones(2))),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.usefixtures("_any_release")
@pytest.mark.parametrize("complaint", LOOKALIKES)
def test_an_unusual_tensor_is_refused_after_an_ordinary_one_of_its_kind(complaint):
    ordinary, unusual = LOOKALIKES[complaint]()
    for _ in range(2):
        with pytest.raises(hr.UsageError, match=complaint):
            _native.describe([ordinary, ordinary, unusual], writable=True)


@pytest.mark.usefixtures("_any_release")
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_write_ends_a_lazy_clone_and_counts_as_a_new_version(kind):
    for _ in range(2):
        original = torch.zeros(3, 4)
        clone = torch._lazy_clone(original).as_subclass(kind)
        hr.copy(clone[1:].t(), torch.arange(8.0).view(4, 2)).wait()
        assert clone.tolist() == [[0] * 4, [0, 2, 4, 6], [1, 3, 5, 7]]
        assert (clone._version, original.any()) == (1, False)
