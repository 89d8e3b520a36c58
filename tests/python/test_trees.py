import collections
import copy
import json
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as stnp
from safetensors import safe_open
from support import assert_same

import headrace as hr

TORCH_DTYPES = [
    getattr(torch, name)
    for name in (
        *("uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2"),
    )
]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    dtype = draw(st.sampled_from(TORCH_DTYPES))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).squeeze(-1).permute(draw(st.permutations(range(len(shape)))))


shapes = stnp.array_shapes(min_dims=0, min_side=0, max_side=4)
numpy_dtypes = stnp.scalar_dtypes() | stnp.unicode_string_dtypes() | stnp.array_dtypes()
arrays = st.builds(
    lambda array, view: view(array),
    stnp.arrays(numpy_dtypes, shapes),
    st.sampled_from([lambda a: a, lambda a: a.T, lambda a: a[::-2] if a.ndim else a]),
)
text = st.text(st.characters(), max_size=6) | st.sampled_from(["", "a.b", "../x", "#", "\ud800"])
atoms = st.none() | st.booleans() | st.integers() | st.binary(max_size=5) | text
keys = atoms | st.floats(allow_nan=False) | st.tuples(atoms, atoms)
leaves = keys | st.floats() | st.complex_numbers() | st.frozensets(atoms) | tensors() | arrays
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(keys, inner, max_size=4)
        | st.dictionaries(keys, inner, max_size=4, dict_class=collections.OrderedDict)
    ),
    max_leaves=12,
)


def blank(value):
    """A template of the same form, with other contents."""
    if isinstance(value, torch.Tensor):
        return torch.zeros(value.shape, dtype=value.dtype)
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if isinstance(value, dict):
        return type(value)((key, blank(item)) for key, item in value.items())
    return type(value)(map(blank, value)) if isinstance(value, list | tuple) else "unset"


@settings(max_examples=150)
@given(st.dictionaries(keys, trees, max_size=4))
def test_random_trees_round_trip_and_are_ordinary_safetensors(state):
    with tempfile.TemporaryDirectory() as folder, hr.Checkpointer(folder) as ckpt:
        saved = ckpt.save(0, state).result()
        assert_same(ckpt.load(), state)
        for template in blank(state), dict.fromkeys(state):
            assert ckpt.restore(template) == 0
            assert_same(template, state)
        for path in saved.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    assert list(file.get_tensor(key).shape) == file.get_slice(key).get_shape()
        assert json.loads((saved / "manifest.json").read_text())["headrace"]["version"] == 2


class Point(NamedTuple):
    x: int
    y: torch.Tensor


def test_less_common_values_keep_their_types(ckpt):
    state = {
        "counter": collections.Counter({30: 1, 80: 2}),
        "default": collections.defaultdict(list, a=[1]),
        "deque": collections.deque([1.5, 2], maxlen=3),
        "set": {1, "a"},
        "small": [range(1, 9, 2), bytearray(b"x"), Path("a/é b"), 2**200, -0.0, float("-inf")],
        "numpy": [np.float64(0.1), np.int8(-3), np.str_("hé"), np.dtype(">i2"), np.str_("")],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)],
        "parameter": torch.nn.Parameter(torch.ones(2), requires_grad=False),
        "sparse": torch.eye(3).to_sparse(),
        "bool": torch.tensor([True, False]),
    }
    ckpt.save(0, state)
    loaded = ckpt.load()
    assert_same(loaded, state)
    assert loaded["default"].default_factory is list
    assert loaded["deque"].maxlen == 3
    assert not loaded["parameter"].requires_grad


def test_a_named_tuple_takes_its_class_from_the_template(ckpt):
    ckpt.save(0, {"p": Point(1, torch.ones(2))})
    state = {"p": Point(0, torch.zeros(2))}
    ckpt.restore(state)
    assert_same(state["p"], Point(1, torch.ones(2)))
    assert ckpt.load()["p"].x == 1


def test_views_are_saved_by_value(ckpt):
    base = torch.randn(6, 5, dtype=torch.complex64)
    state = {"conj": base.conj(), "expanded": base[:1].expand(3, 5), "imag": base.conj().imag}
    ckpt.save(0, state)
    for key, value in ckpt.load().items():
        assert torch.equal(value, state[key])


def test_a_large_column_major_matrix_keeps_its_values(ckpt):
    matrix = np.asfortranarray(np.arange(3000 * 1001, dtype=np.int32).reshape(3000, 1001))
    ckpt.save(0, {"m": matrix})
    for template in np.zeros_like(matrix, order="C"), np.zeros_like(matrix, order="F"):
        ckpt.restore({"m": template})
        assert np.array_equal(template, matrix)


def test_containers_take_the_saved_length_and_keys_in_place(ckpt):
    history = [{"loss": 1.0, "w": torch.ones(2)}, {"loss": 0.5}]
    ckpt.save(0, {"history": history, "seen": {"a": 1}, "short": [1]})
    state = {"history": [], "seen": {"b": 2}, "short": [7, 8]}
    held = dict(state)
    ckpt.restore(state)
    assert_same(held, {"history": history, "seen": {"a": 1}, "short": [1]})


def test_no_key_decides_a_path(ckpt, run):
    names = ["../out", "a/b", "/abs", ".", "..", "state", "MODEL", "x" * 400, "\0", "__metadata__"]
    state = {
        name: {name: np.arange(3), "a.b": np.ones(1), "a": {"b": np.zeros(1)}} for name in names
    }
    ckpt.save(0, state).wait()
    assert_same(ckpt.load(), state)
    assert [path.name for path in run.parent.iterdir()] == ["run"]
    assert {path.stem for path in ckpt.path(0).iterdir()} == {"manifest", "state", "__metadata__"}


GENERATORS = {
    "python": (random.Random, lambda g: [g.random(), g.gauss(0, 1)]),
    "numpy": (np.random.default_rng, lambda g: g.normal(size=3).tolist()),
    "legacy": (np.random.RandomState, lambda g: g.normal(size=3).tolist()),
    "bits": (np.random.Philox, lambda g: g.random_raw(3).tolist()),
    "torch": (torch.Generator, lambda g: torch.randn(3, generator=g).tolist()),
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_generators_go_on_where_they_were(ckpt, make, draw):
    generator, other = make(), make()
    draw(generator)
    ckpt.save(0, {"g": generator})
    expected = draw(generator)
    ckpt.restore({"g": other})
    assert draw(other) == expected
    assert draw(ckpt.load()["g"]) == expected


def test_rng_covers_python_numpy_and_torch(ckpt):
    def draw():
        return random.random(), np.random.randn(), torch.rand(1).item()  # noqa: NPY002

    draw()
    ckpt.save(0, {"rng": hr.torch.Rng()})
    expected = draw()
    ckpt.restore({"rng": hr.torch.Rng()})
    assert draw() == expected


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [
        object,
        looped,
        lambda: [].append,
        lambda: np.array([None]),
        lambda: np.ma.array([1, 2], mask=[0, 1]),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.nn.LazyLinear(2),
        lambda: {torch.ones(1): 1},
        lambda: collections.defaultdict(lambda: 1),
    ],
)
def test_what_cannot_be_stored_is_refused_at_the_call_by_its_path(ckpt, run, make):
    with pytest.raises(hr.UsageError, match=r"cannot save extra\.list\.1"):
        ckpt.save(0, {"fine": np.ones(2), "extra": {"list": [0, make()]}})
    assert not run.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda _: (0, {"rng": hr.torch.Rng}), "put an instance in the state"),
        (lambda model: (0, {"model": model.state_dict}), "the object that has this method"),
        (lambda model: (0, {"model": model.parameters()}), "such as the module"),
        (lambda model: (0, {"model": hr.torch.capture(model, torch.ones(2))}), "was captured"),
        (lambda model: ({"model": model}, 0), "step must be an integer, not a dict$"),
        (lambda model: (0, {"model": model}, 2.5), "metrics must be a dict"),
        (lambda model: (0, {"model": model}, None, ["config.json"]), "files must be a dict"),
    ],
)
def test_a_slip_in_a_save_is_told_its_own_remedy(ckpt, arguments, message):
    with pytest.raises(hr.UsageError, match=message):
        ckpt.save(*arguments(torch.nn.Linear(2, 2)))


def test_every_mismatch_is_listed_before_anything_is_written(ckpt):
    saved = {"w": torch.ones(2), "shape": torch.ones(2), "old": torch.ones(1), "n": 5}
    ckpt.save(0, {"a": saved, "count": np.array(2**24 + 1, np.int32), "b": 1})
    state = {
        "a": {"w": torch.zeros(2), "shape": torch.zeros(3), "new": torch.zeros(1), "n": 0},
        "count": np.zeros((), np.float32),
        "b": torch.zeros(1),
        "absent": 0,
    }
    before = copy.deepcopy(state)
    with pytest.raises(hr.MismatchError) as raised:
        ckpt.restore(state)
    for name in "a.shape is F32[3]", "a.new", "a.old", "count is F32", "b is a tensor", "absent":
        assert name in str(raised.value)
    assert_same(state, before)

    with pytest.warns(UserWarning, match="a.shape"):
        assert ckpt.restore(state, strict=False) == 0
    assert state["a"]["w"].tolist() == [1, 1]
    assert state["a"]["n"] == 5
    assert not state["a"]["shape"].any()
    assert state["count"] == 0


def test_tied_tensors_are_stored_once_and_load_tied(ckpt):
    weight = torch.randn(1000)
    folder = ckpt.save(0, {"other": [weight], "model": {"a": weight, "b": weight}}).result()
    assert [path.name for path in folder.glob("*.safetensors")] == ["model.safetensors"]
    assert (folder / "model.safetensors").stat().st_size == 4096 + 4000
    loaded = ckpt.load()
    assert loaded["model"]["a"] is loaded["model"]["b"] is loaded["other"][0]
    untied = {"model": {"a": torch.zeros(1000), "b": torch.zeros(1000)}}
    ckpt.restore(untied)
    assert_same(untied, {"model": {"a": weight, "b": weight}})


def test_two_different_tensors_cannot_fill_one(ckpt):
    ckpt.save(0, {"a": torch.ones(2), "b": torch.zeros(2)})
    tied = torch.empty(2)
    with pytest.raises(hr.MismatchError, match="b is tied to a"):
        ckpt.restore({"a": tied, "b": tied})


def test_an_object_that_refuses_its_state_is_named(ckpt):
    class Picky:
        def state_dict(self):
            return {"n": 1}

        def load_state_dict(self, state):
            raise KeyError(f"wanted m, got {list(state)}")

    ckpt.save(0, {"picky": Picky()})
    with pytest.raises(hr.MismatchError, match=r"picky refused its saved state.*wanted m"):
        ckpt.restore({"picky": Picky()})


def test_one_list_in_two_places_of_the_template_becomes_two(ckpt):
    ckpt.save(0, {"train": [1], "val": [2]})
    state = dict.fromkeys(["train", "val"], [])  # noqa: RUF024
    ckpt.restore(state)
    assert state == {"train": [1], "val": [2]}


def test_sets_and_deques_are_refilled_in_place(ckpt):
    ckpt.save(0, {"set": {1}, "deque": collections.deque([1, 2], 2)})
    held = {"set": {5}, "deque": collections.deque([5], 2)}
    ckpt.restore(dict(held))
    assert held == {"set": {1}, "deque": collections.deque([1, 2])}
