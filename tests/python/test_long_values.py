"""Long bytes, strings and lists of numbers are stored in the tensor files, exactly."""

import collections
import json
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from support import assert_same

import headrace as hr
from headrace import _native

LENGTH = 5000
ODD_NAN = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]
BINARY = {
    "bytes": bytes(range(250)) * 20,
    "bytearray": bytearray(b"ab" * LENGTH),
    "text": "é\ud800😀" * LENGTH,
    "ints": [-(2**63), 2**63 - 1, *range(LENGTH)],
    "floats": (ODD_NAN, -0.0, float("inf"), *(i / 7 for i in range(LENGTH))),
    "bools": [i % 3 == 0 for i in range(LENGTH)],
    "deque": collections.deque(range(LENGTH), LENGTH + 1),
    "set": set(range(0, 7 * LENGTH, 7)),
    "records": [{"step": i, "loss": i / 3} for i in range(LENGTH)],
    "pairs": [(i, i % 2 == 0) for i in range(LENGTH)],
}
MIXED = {
    "bool among ints": [*range(LENGTH), True],
    "int among bools": [*[False] * LENGTH, 0],
    "int among floats": [*[0.5] * LENGTH, 1],
    "big int": [*range(LENGTH), 2**63],
}


@pytest.mark.parametrize("value", BINARY.values(), ids=BINARY)
def test_a_long_value_stays_out_of_the_manifest(ckpt, value):
    folder = ckpt.save(0, {"v": value}).result()
    assert (folder / "manifest.json").stat().st_size < 2000
    assert_same(ckpt.load(), {"v": value})
    state = {"v": type(value)()}
    ckpt.restore(state)
    assert_same(state, {"v": value})


@pytest.mark.parametrize("value", MIXED.values(), ids=MIXED)
def test_each_item_of_a_mixed_list_keeps_its_type(ckpt, value):
    ckpt.save(0, {"v": value})
    assert_same(ckpt.load(), {"v": value})


def test_a_log_keeps_its_odd_and_shared_records_and_is_refilled_in_place(ckpt):
    log = [{"step": i, "note": None if i % 2 else f"é{i}"} for i in range(LENGTH)]
    log[1] = {"note": "another order", "step": 1}
    log[2] = {"step": 2, "note": torch.ones(2)}
    log[3]["step"] = ODD_NAN
    state = {"log": log, "last": log[-1]}
    ckpt.save(0, state)
    held = [{"step": 0, "note": 0}, {}, {"step": 0, "note": torch.zeros(2)}, {"step": 0}]
    live = {"log": list(held), "last": None}
    ckpt.restore(live)
    assert_same(held, log[:4])
    for got in live, ckpt.load():
        assert_same(got, state)
        assert got["last"] is got["log"][-1]
    with pytest.raises(hr.MismatchError, match=r"log\.0\.step is a tensor"):
        ckpt.restore({"log": [{"step": torch.zeros(1), "note": None}]})


@pytest.mark.parametrize("length", [3, LENGTH])
@pytest.mark.parametrize("entries", [["log"], ["log", "again"]])
def test_a_reference_from_outside_the_state_does_not_change_the_tree(ckpt, length, entries):
    # Otherwise equal ranks would differ if one of them kept a record in a variable.
    def saved_entries(step):
        folder = ckpt.save(step, dict.fromkeys(entries, log)).result()
        return json.loads((folder / "manifest.json").read_text())["entries"]

    log = [{"step": i, "note": "a" * LENGTH if i == 2 else ""} for i in range(length)]
    alone = saved_entries(0)
    held = log[1:]
    assert saved_entries(1) == alone
    assert ckpt.load()["log"][1:] == held


def test_a_record_that_a_log_holds_twice_comes_back_as_one(ckpt):
    log = collections.deque({"step": i} for i in range(LENGTH))
    log[7] = log[3]
    folder = ckpt.save(0, {"first": log[0], "log": log}).result()
    assert (folder / "manifest.json").stat().st_size < 2000
    got = ckpt.load()
    assert got["log"] == log
    assert got["log"][7] is got["log"][3]
    assert got["log"][0] is got["first"]


def test_long_values_are_those_at_the_call_and_may_be_keys(ckpt):
    key = (BINARY["bytes"], BINARY["text"], tuple(range(LENGTH)))
    state = {key: {key: bytearray(LENGTH)}, "list": [1] * LENGTH}
    ckpt.save(0, state)
    state[key][key][0] = state["list"][0] = 7
    assert_same(ckpt.load(), {key: {key: bytearray(LENGTH)}, "list": [1] * LENGTH})


def test_a_long_value_is_no_weight(ckpt):
    model = {"w": torch.ones(2), "#data:v": torch.zeros(1), "v": BINARY["floats"]}
    folder = ckpt.save(0, {"model": model}).result()
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert len(file.keys()) == 2
    assert "nan" not in json.loads((folder / "manifest.json").read_text())["headrace"]
    assert_same(ckpt.load(), {"model": model})


def test_a_list_of_parameters_does_not_take_stored_numbers(ckpt):
    ckpt.save(0, {"v": BINARY["ints"]})
    with pytest.raises(hr.MismatchError, match=r"v\.0 is a tensor"):
        ckpt.restore({"v": [torch.nn.Parameter(torch.ones(1))]})


def test_damage_to_a_long_value_is_found(ckpt):
    ckpt.save(0, {"v": b"a" * LENGTH})
    path = ckpt.save(1, {"v": b"b" * LENGTH}).result() / "state.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"c")
    state = {"v": b""}
    with pytest.warns(UserWarning, match="damaged"):
        assert ckpt.restore(state) == 0
    assert state["v"] == b"a" * LENGTH


finite = st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | finite | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
)


@given(json_values)
def test_the_text_of_a_tree_is_that_of_pythons_json(value):
    """The names of old entries were written by `json`, and are compared as text."""
    assert _native.to_json(value) == json.dumps(value, separators=(",", ":"))
    for text in json.dumps(value, indent=1), json.dumps(value, ensure_ascii=False):
        assert_same(_native.parse_tree(text)[0], value)


@pytest.mark.parametrize("text", ["", "[1,", '"a\\', "[1]]", "{1:2}", "[" * 9999, '{"shared":"a"}'])
def test_a_bad_tree_is_refused(text):
    with pytest.raises(ValueError, match=r"tree|shared"):
        _native.parse_tree(text)
