"""Stored checkpoints open, whole, in every later release. Never rewrite a fixture: add one."""

import argparse
import ast
import collections
import dataclasses
import datetime as dt
import decimal
import http
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same

import headrace as hr
from headrace._state._type_registry import TypeHandler, register_type

FIXTURES = Path(__file__).parents[1] / "fixtures"


def plain_values():
    """One of each kind of tree node that has no object behind it."""
    return {
        "python": [None, True, -(2**70), -0.0, float("inf"), 1j, "é\ud800", b"\0", bytearray(b"a")],
        "containers": [
            (1, range(3), Path("a/b")),
            {2: {3}, (4,): frozenset([5])},
            collections.OrderedDict(a=collections.deque([6], 2)),
            collections.Counter(b=7),
            collections.defaultdict(int, c=8),
        ],
        "numpy": [
            np.arange(6, dtype="f2").reshape(2, 3),
            np.array(["ab"]),
            np.int8(3),
            np.dtype("u2"),
        ],
        "torch": [torch.Size([2]), torch.int8, torch.device("cpu"), torch.eye(2).to_sparse()],
        7: [torch.tensor([1 + 2j], dtype=torch.complex128), torch.empty(0, 3)],
    }


def job():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).bfloat16()
    model[1].weight = model[0].weight
    return {
        "model": model,
        "optim": torch.optim.SGD(model.parameters(), lr=1, momentum=0.5),
        "generators": [random.Random(), np.random.default_rng(), torch.Generator()],
    }


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_version_opens(version):
    ckpt = hr.Checkpointer(FIXTURES / f"format-{version}")
    assert_same(ckpt.load(only=plain_values()), plain_values())
    assert (ckpt.path(12) / "config.json").read_text() == "{}"

    state = job()
    assert ckpt.restore(state) == 12
    assert state["optim"].param_groups[0]["lr"] == 0.25
    for value, parameter in enumerate(state["model"].parameters()):
        assert (parameter == value + 1).all()
        assert (state["optim"].state[parameter]["momentum_buffer"] == -value - 1).all()
    python, numpy, of_torch = state["generators"]
    assert python.getstate() == random.Random(1).getstate()
    assert numpy.bit_generator.state == np.random.PCG64(2).state
    assert of_torch.initial_seed() == 3


def test_format_version_1_of_two_ranks_opens():
    ckpt = hr.Checkpointer(FIXTURES / "format-1-ranks")
    whole = torch.arange(15.0).view(3, 5)
    for rank in range(2):
        model = {
            "rows": whole,
            "columns": -whole,
            "equal": torch.ones(2),
            "own": torch.tensor(rank),
        }
        assert_same(ckpt.load(rank=rank), {"model": model, "position": 10 + rank})


@dataclasses.dataclass
class Config:
    width: int
    status: http.HTTPStatus


def values_of_version_2():
    """One of each kind of tree node that version 2 added, but for tensor subclasses."""
    shared, base = [1, 2], torch.arange(3000.0)
    log = [{"step": i, "loss": i / 4} for i in range(1100)]
    return {
        "long": [bytes(range(256)) * 20, "é" * 5000, list(range(2000)), (0.5,) * 2000],
        "table": {"log": [*log, None], "best": log[3]},
        "shared": [shared, shared],
        "views": [base[:2000], base[1000:], torch.ones(2, requires_grad=True)],
        "objects": [
            Config(3, http.HTTPStatus.OK),
            argparse.Namespace(lr=0.5),
            dt.timedelta(1, 2, 3),
            decimal.Decimal("1.10"),
        ],
    }


def test_the_nodes_of_format_version_2_open():
    expected = values_of_version_2()
    loaded = hr.open(FIXTURES / "format-2").load(only=expected)
    assert_same(loaded, expected)
    assert loaded["shared"][0] is loaded["shared"][1]
    assert loaded["table"]["best"] is loaded["table"]["log"][3]
    first, second, leaf = loaded["views"]
    assert first[1000:].data_ptr() == second.data_ptr()
    assert leaf.requires_grad


def test_format_version_2_of_three_ranks_opens():
    ckpt = hr.Checkpointer(FIXTURES / "format-2-ranks")
    assert (ckpt.path(3) / "metadata.safetensors").exists()
    whole = torch.arange(30.0).view(6, 5)
    for rank in range(3):
        model = {"even": whole, "uneven": -whole, "equal": torch.ones(2), "own": torch.tensor(rank)}
        position = {f"shard {i} of rank {rank}": i for i in range(200)}
        assert_same(ckpt.load(rank=rank), {"model": model, "position": position})


PADDLE_WEIGHTS = {
    "0.weight": [[0, 1, 2], [3, 4, 5]],
    "0.bias": [1, 1, 1],
    "1.weight": [2, 2, 2],
    "1.bias": [3, 3, 3],
}
PADDLE_HALF = [[1.5, -2], [2.0**100, 0]]


def test_paddles_weights_open_in_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    ckpt = hr.Checkpointer(FIXTURES / "format-1-paddle")
    expected = {name: torch.tensor(each).float() for name, each in PADDLE_WEIGHTS.items()}
    saved = ckpt.load()
    assert_same(dict(saved["model"]), expected)
    assert_same(saved["half"]["weight"], torch.tensor(PADDLE_HALF).bfloat16())
    assert_same(saved["optim"]["state"]["model.0.weight"]["moment1"], torch.full((2, 3), 0.5))
    stored = safetensors.torch.load_file(ckpt.path(5) / "model.safetensors")
    assert_same({name: stored[name] for name in expected}, expected)

    linear = torch.nn.Linear(2, 2, bias=False).bfloat16()
    with pytest.warns(UserWarning, match=r"half\.weight .* is not transposed"):
        ckpt.restore({"half": linear})
    ckpt.restore({"half": {"weight": linear.weight.detach().T}})
    assert linear.weight.T.tolist() == PADDLE_HALF


def test_paddles_weights_open_in_numpy_alone(script):
    printed = script(
        """
        sys.modules["torch"] = sys.modules["paddle"] = None
        saved = hr.Checkpointer(sys.argv[2]).load()
        print({name: each.tolist() for name, each in saved["model"].items()})
        print(repr((saved["half"]["weight"].dtype.name, saved["half"]["weight"].tolist())))
        """,
        FIXTURES / "format-1-paddle",
    )
    assert list(map(ast.literal_eval, printed.splitlines())) == [
        PADDLE_WEIGHTS,
        ("float32", PADDLE_HALF),
    ]


def test_a_kind_of_node_from_a_later_release_is_refused_by_name(tmp_path):
    class Later:
        pass

    register_type(Later, TypeHandler(lambda _entry, _value, _path: {"hologram": [1]}))
    with hr.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"nested": {"x": Later()}, "plain": 3})
        assert ckpt.load(only="plain") == {"plain": 3}
        with pytest.raises(hr.Error, match="hologram"):
            ckpt.load()
        for live in (0, torch.zeros(1), {"a": torch.zeros(1)}):
            with pytest.raises(hr.Error, match="hologram"):
                ckpt.restore({"nested": {"x": live}})
