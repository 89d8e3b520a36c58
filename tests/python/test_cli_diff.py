"""`headrace diff`, against PyTorch's arithmetic."""

import argparse
import math
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import HEADER, SHARDED, save
from support import Job, flip

import headrace as hr


@pytest.fixture
def diff(cli, run):
    """Gives the changes between two states, by name."""

    def between(a, b, *options):
        folders = save(run, 1, state=a), save(run, 2, state=b)
        cli("diff", *folders, *options)
        return changes_in(cli("diff", *folders, *options, "--json"))

    return between


def changes_in(report):
    return {each.pop("name"): each for each in report["changes"]}


def figures(a, b):
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, b = a.to(wide), b.to(wide)
    return {
        "elements": a.numel(),
        "differing": (a != b).sum().item(),
        "largest": pytest.approx((b - a).abs().max().item()),
        "relative": pytest.approx(((b - a).norm() / a.norm()).item()),
        "not_finite": 0,
    }


def assert_figures(change, a, b):
    assert {key: change[key] for key in figures(a, b)} == figures(a, b)


def test_tensors_of_any_dtype_are_measured(diff):
    dtypes = ["float64", "bfloat16", "float8_e4m3fn", "int8", "uint16", "bool", "complex64"]
    values = torch.randint(0, 9, (2, 5, 7))
    a, b = ({name: each.to(getattr(torch, name)) for name in dtypes} for each in values)
    a["cast"] = torch.randn(40)
    b["cast"] = a["cast"].bfloat16()
    same = {"frozen": torch.randn(3), "empty": torch.ones(0, 2), "scalar": torch.tensor(math.inf)}
    changes = diff({"model": a | same}, {"model": b | same})
    assert list(changes) == [f"model.{name}" for name in a]
    for name in a:
        assert_figures(changes[f"model.{name}"], a[name], b[name])
    assert (changes["model.cast"]["a"], changes["model.cast"]["b"]) == ("F32[40]", "BF16[40]")


def test_extreme_elements_are_neither_missed_nor_spoil_the_figures(diff):
    def state(nan, big, huge, zero):
        return {
            "nan": torch.tensor([math.nan, nan, 3.0, 4 + big]),
            "big": torch.tensor([2**62 + big]),
            "huge": torch.tensor([huge], dtype=torch.float64),
            "zero": torch.tensor([zero]),
        }

    changes = diff(state(1.0, 0, 1e200, 0.0), state(math.nan, 1, 2e200, -0.0))
    keys = ("differing", "not_finite", "largest", "relative")
    assert {name: [each[key] for key in keys] for name, each in changes.items()} == {
        "nan": [2, 1, 1, pytest.approx(26**-0.5)],
        "big": [1, 0, 1, pytest.approx(2**-62)],
        "huge": [1, 0, 1e200, 1],
        "zero": [1, 0, 0, None],
    }


def test_plain_values_and_structure(diff):
    a = {"lr": 0.5, "n": np.int32(2), 1: 0, "1": 0, "one": 1, "name": "x" * 99, "gone": [1]}
    b = {"lr": math.inf, "n": np.int32(5), 1: 7, "1": 0, "one": True, "name": "x" * 99, "new": None}
    a |= {"w": torch.ones(2), "v": torch.ones(1), "list": [1.0] * 50, "long": [1] * 9000}
    b |= {"w": torch.ones(3), "v": {}, "list": [1.0] * 49 + [3.0], "long": [2] + [1] * 8999}
    changes = diff({"c": a}, {"c": b, "epoch": 3})
    for name, largest in (("c.list", 2), ("c.long", 1)):
        change = changes.pop(name)
        assert (change["differing"], change["largest"]) == (1, largest)
    assert changes == {
        "c.lr": {"change": "changed", "a": 0.5, "b": "inf", "difference": "inf"},
        "c.n": {"change": "changed", "a": 2, "b": 5, "difference": 3},
        "c.1": {"change": "changed", "a": 0, "b": 7, "difference": 7},
        "c.one": {"change": "changed", "a": 1, "b": True},
        "c.gone": {"change": "removed", "a": "[1]"},
        "c.w": {"change": "changed", "a": "F32[2]", "b": "F32[3]"},
        "c.v": {"change": "changed", "a": "F32[1]", "b": "dict of 0"},
        "c.new": {"change": "added", "b": None},
        "epoch": {"change": "added", "b": 3},
    }


def test_configs_and_containers_that_are_shared(diff):
    def state(lr):
        shared = {"lr": lr}
        return {"args": argparse.Namespace(seed=1, optim=shared, again=shared)}

    assert list(diff(state(0.5), state(0.25))) == ["args.optim.lr"]


def test_a_long_log_is_compared_by_its_records(diff):
    def log(length):
        records = [{"step": i, "loss": i / 4, "note": ""} for i in range(length)]
        return [*records[:2], "resumed", *records[2:]]

    changed = log(2000)
    changed[501]["loss"] = 1.0
    found = {"change": "changed", "a": 125.0, "b": 1.0, "difference": -124.0}
    assert diff({"log": log(2000)}, {"log": changed}) == {"log.501.loss": found}
    assert diff({"log": log(900)}, {"log": changed}) == {
        "log.501.loss": found,
        "log.901 to 2000": {"change": "added", "b": "1100 items"},
    }


def test_a_generator_that_has_drawn_has_changed(diff):
    drawn = torch.Generator()
    torch.rand(1, generator=drawn)
    assert diff({"g": torch.Generator()}, {"g": torch.Generator()}) == {}
    assert list(diff({"g": torch.Generator()}, {"g": drawn})) == ["g.generator"]


def test_overlapping_views_are_compared_as_the_tensors_that_they_are(diff):
    base = torch.randn(1100, 1100)
    a = {"all": base, "turned": base.T[1:], "column": base[:, 3]}
    b = {name: each.clone() for name, each in a.items()}
    b["turned"][5, 1000] += 1
    changes = diff({"views": a}, {"views": b})
    assert list(changes) == ["views.turned"]
    assert_figures(changes["views.turned"], a["turned"], b["turned"])


def test_a_large_tensor_takes_less_memory_than_its_size(cli, run):
    a = torch.ones(3, 9 << 20)
    first = save(run, 1, state={"w": a})
    a[2, -1] = 3
    save(run, 2, state={"w": a})
    tracemalloc.start()
    change = changes_in(cli("diff", first, run, "--json"))["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (change["differing"], change["relative"]) == (1, pytest.approx(2 / a.numel() ** 0.5))
    assert peak < 0.6 * a.nbytes


def test_shards_equal_the_whole_and_a_rank_can_be_chosen(cli, run):
    save(run, 1, state=hr.open(SHARDED).load())
    report = cli("diff", SHARDED, run, "--json")
    assert (report["changes"], report["a"]["step"], report["b"]["step"]) == ([], 3, 1)
    assert "differed between ranks" in report["warnings"][0]
    assert "no rank 1" in cli("diff", SHARDED, run, "--rank", 1, status=2)
    assert "0 differ" in cli("diff", SHARDED, SHARDED, "--rank", 1, "--entry", "model")


def test_another_tools_checkpoint_equals_ours_of_the_same_state(cli, run, tmp_path):
    job = Job().train()
    plain = {"order": list(range(9000)), "blob": b"x" * 9000}
    dicts = {"model": job.model.state_dict(), "optim": job.optim.state_dict()}
    torch.save(dicts | plain, tmp_path / "old.pt")
    safetensors.torch.save_file(dicts["model"], tmp_path / "weights.safetensors")
    state = {"model": job.model, "optim": job.optim} | plain
    save(run, 1, state=state)
    assert cli("diff", tmp_path / "old.pt", run, "--json")["changes"] == []
    weights = cli("diff", run, tmp_path / "weights.safetensors", "--entry", "model", "--json")
    assert (weights["changes"], weights["equal"]) == ([], len(dicts["model"]))
    job.train()
    save(run, 2, state=state)
    changes = changes_in(cli("diff", tmp_path / "old.pt", run, "--json"))
    assert changes["optim.state.model.0.weight.step"]["largest"] == 1


def test_what_is_missing_or_damaged_has_its_exit_code(cli, run, out):
    folder = save(run, 1)
    assert "does not exist" in cli("diff", run, out, status=3)
    assert "the entries are: model" in cli("diff", run, run, "--entry", "optim", status=3)
    flip(folder / "model.safetensors", HEADER)
    assert "checksum" in cli("diff", run, run, status=1)
