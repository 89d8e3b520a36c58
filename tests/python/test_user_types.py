"""Configs, enums and the user's own classes in a state."""

import argparse
import array
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import pathlib
import random
import re
import sys
import threading
import types
import uuid
import zoneinfo
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from support import Job, assert_same
from torch import nn

import headrace as hr

pytestmark = pytest.mark.filterwarnings("error")


class Phase(enum.Enum):
    WARM = 1
    MAIN = object()


class Parts(enum.IntFlag):
    HEAD = 1
    BODY = 2


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True, slots=True)
class Schedule:
    phase: Phase = Phase.WARM
    steps: int = 0


@dataclasses.dataclass
class Config:
    lr: float = 0.0
    schedule: Schedule = Schedule()
    extra: Any = None


class Box:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


VALUES = [
    Phase.MAIN,
    Parts.HEAD | Parts.BODY,
    Point(1, 2),
    Config(0.1, Schedule(Phase.MAIN, 3), {Schedule(steps=1): {Phase.WARM}}),
    argparse.Namespace(data=pathlib.Path("a"), inner=types.SimpleNamespace(sizes=[1, 2])),
    dt.timedelta(1, 2, 3),
    dt.date(2020, 1, 2),
    dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2), "east")),
    dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
    dt.UTC,
    decimal.Decimal("1.10"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=5),
    re.compile("a+", re.IGNORECASE),
    slice(1, None, 2),
    ...,
    pathlib.PureWindowsPath("c:/a"),
    array.array("h", [1, 2]),
    types.MappingProxyType({"a": 1}),
    (torch.channels_last, torch.sparse_coo, torch.per_tensor_affine),
    (int, np.float32, nn.GELU, Config),
    functools.partial(torch.optim.SGD, lr=0.1),
]


def test_the_values_of_configs_round_trip_wherever_they_are(ckpt, run, cli):
    ckpt.save(0, {"values": VALUES, "box": Box(VALUES)}).wait()
    state = {"values": None, "box": Box()}
    ckpt.restore(state)
    for got in (state["values"], state["box"].content, ckpt.load()["values"]):
        assert repr(got) == repr(VALUES)
        assert list(map(type, got)) == list(map(type, VALUES))
    shown = cli("show", run)
    for text in (
        "Phase.MAIN",
        "Config of 3",
        "timedelta(1, 2, 3)",
        "Decimal('1.10')",
        "optim.sgd:SGD",
    ):
        assert text in shown


@pytest.mark.parametrize("kind", [Config, argparse.Namespace, types.SimpleNamespace])
def test_a_config_and_the_objects_in_it_are_filled_in_place(ckpt, kind):
    saved, job = Job(nn.Linear(4, 4)).train(), Job(nn.Linear(4, 4))
    ckpt.save(0, {"config": kind(lr=0.1, schedule=Schedule(steps=5), extra=saved.state)})
    schedule = Schedule()
    state = {"config": (config := kind(lr=0.2, schedule=schedule, extra=job.state))}
    ckpt.restore(state)
    assert state["config"] is config
    assert (config.lr, config.schedule.steps, schedule.steps) == (0.1, 5, 0)
    assert_same(job.snapshot(), saved.snapshot())


def test_a_failed_restore_leaves_a_config_alone(ckpt):
    ckpt.save(0, {"config": Config(0.1, extra=torch.ones(2)), "other": None})
    config = Config(0.2, extra=torch.zeros(3))
    with pytest.raises(hr.MismatchError, match=r"(?s)other holds tensors.*config\.extra"):
        ckpt.restore({"config": config, "other": Config(extra=nn.Linear(1, 1))})
    assert config.lr == 0.2


def test_one_tensor_of_a_config_can_be_read(ckpt):
    folder = ckpt.save(0, {"config": Config(extra={"w": torch.ones(2)})}).result()
    assert hr.open(folder).tensor("config", "extra.w").tolist() == [1, 1]


def test_a_list_of_configs_is_data(ckpt):
    ckpt.save(0, {"history": [Config(1.0), Config(2.0)]})
    for length in (1, 2, 3):
        state = {"history": [Config()] * length}
        ckpt.restore(state)
        assert state["history"] == [Config(1.0), Config(2.0)]


def test_an_object_in_a_config_in_a_state_dict_stays_an_object(ckpt):
    saved, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    ckpt.save(0, {"box": Box(Config(extra=saved))})
    ckpt.restore({"box": (box := Box(Config(extra=fresh)))})
    assert box.content.extra is fresh
    assert_same(fresh.state_dict(), saved.state_dict())


def test_a_warning_names_the_keys_that_the_checkpoint_lacks(ckpt):
    ckpt.save(0, {"args": argparse.Namespace(lr=1), "plain": {"lr": 1}, "config": {"lr": 1}})
    args, plain, config = argparse.Namespace(lr=2, new=3), {"lr": 2, "new": 3}, Config(2, extra=3)
    with pytest.warns(UserWarning, match="the checkpoint lacks") as caught:
        ckpt.restore({"args": args, "plain": plain, "config": config})
    assert [str(each.message).partition(" of ")[2] for each in caught] == [
        "args: new; each keeps its present value",
        "plain: new; each is removed",
        "config: schedule, extra; each keeps its present value",
    ]
    assert (vars(args), plain, config) == ({"lr": 1, "new": 3}, {"lr": 1}, Config(1, extra=3))


def in_module(name, kind):
    kind.__module__, kind.__qualname__ = name, kind.__name__
    return kind


def test_an_unknown_class_is_never_imported(ckpt, tmp_path, monkeypatch):
    (tmp_path / "not_imported.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    record = in_module("not_imported", dataclasses.make_dataclass("Old", ["size", "mode"]))
    mode = in_module("not_imported", enum.Enum("Mode", "FAST SLOW"))
    ckpt.save(0, {"value": record(3, mode.SLOW)})
    with pytest.warns(UserWarning, match="not_imported:.* is loaded as plain values"):
        assert ckpt.load()["value"] == {"size": 3, "mode": "SLOW"}

    state = {"value": record(0, mode.FAST)}
    ckpt.restore(state)
    assert state["value"] == record(3, mode.SLOW)

    renamed = dataclasses.make_dataclass("New", ["size", "mode"])
    state = {"value": renamed(0, mode.FAST)}
    with pytest.raises(hr.MismatchError, match=r"register_type\(.*name='not_imported:Old'\)"):
        ckpt.restore(state)
    hr.register_type(renamed, name="not_imported:Old")
    ckpt.restore(state)
    assert state["value"] == renamed(3, mode.SLOW)
    assert "not_imported" not in sys.modules


def test_a_config_takes_the_saved_class_with_defaults_for_new_fields(ckpt, monkeypatch):
    def define(module, *fields):
        monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
        sys.modules[module].Options = dataclasses.make_dataclass("Options", fields)
        return in_module(module, sys.modules[module].Options)

    ckpt.save(0, {"options": define("adam", "lr")(1)})
    adam = define("adam", "lr", ("betas", list, dataclasses.field(default_factory=list)))
    state = {"options": define("sgd", "lr")(2)}
    with pytest.warns(UserWarning, match="keys of options: betas"):
        ckpt.restore(state)
    assert state["options"] == adam(1, [])


def test_a_class_that_is_only_imported_is_never_called(ckpt, monkeypatch):
    calls = []

    def note(*_):
        calls.append(1)

    module = types.ModuleType("settings")
    module.Saved = in_module("settings", dataclasses.make_dataclass("Saved", ["size"]))
    monkeypatch.setitem(sys.modules, "settings", module)
    ckpt.save(0, {"value": module.Saved(1)})
    module.Saved.__init__ = module.Saved.__setattr__ = note
    assert ckpt.load()["value"].size == 1
    module.Saved = type("Saved", (), {"__new__": note, "__setstate__": note})
    with pytest.warns(UserWarning, match="settings:Saved is not known"):
        assert ckpt.load()["value"] == {"size": 1}
    assert not calls


class Tracker:
    __slots__ = ("__dict__", "best")

    def __init__(self, best):
        self.best, self.weights = best, torch.full((2,), best)


class Locked(Tracker):
    def __init__(self, best):
        super().__init__(best)
        self.lock = threading.Lock()

    def __getstate__(self):
        return {"best": self.best, "twice": self.weights * 2}

    def __setstate__(self, state):
        self.__init__(state["best"])
        self.weights = state["twice"] / 2


class Attributes(dict):
    best = property(lambda self: self["best"])
    weights = property(lambda self: self["weights"])

    def __init__(self, best):
        super().__init__(best=best, weights=torch.full((2,), best))


@pytest.mark.parametrize("kind", [Tracker, Locked, Attributes])
def test_the_line_in_a_refusal_registers_the_class(ckpt, kind):
    with pytest.raises(hr.UsageError, match=r"cannot save extra\.0") as refused:
        ckpt.save(0, {"extra": [kind(1.0)]})
    exec(re.search(r"hr\.register_type\(.*\)", str(refused.value))[0], {"hr": hr, **sys.modules})
    ckpt.save(0, {"extra": [kind(1.0)]})
    state = {"extra": [live := kind(2.0)]}
    ckpt.restore(state)
    assert (state["extra"][0] is live) == (kind is not Attributes)
    for got in (state["extra"][0], ckpt.load()["extra"][0]):
        assert (type(got), got.best, got.weights.tolist()) == (kind, 1.0, [1.0, 1.0])


def test_from_state_gets_complete_values(ckpt):
    class Summary:
        def __init__(self, values, generator):
            self.values, self.generator = values, generator
            self.total, self.draw = float(values.sum()), generator.getstate()

    hr.register_type(Summary, lambda each: [each.values, each.generator], lambda s: Summary(*s))
    saved = [Summary(each, random.Random(1)) for each in (torch.arange(4), np.ones((2, 3)).T)]
    ckpt.save(0, {"summaries": tuple(saved), "box": Box(saved)})
    ckpt.restore(state := {"summaries": None, "box": Box()})
    for got in (state["summaries"], state["box"].content, ckpt.load()["summaries"]):
        assert [(each.total, each.draw) for each in got] == [(6, saved[0].draw)] * 2

    saved[0].values = nn.Parameter(torch.ones(1))
    with pytest.raises(hr.UsageError, match="would not reach the module, parameter"):
        ckpt.save(1, {"summary": saved[0]})
    hr.register_type(Summary, vars, lambda state: state["absent"])
    with pytest.raises(hr.MismatchError, match=r"summaries\.0 cannot be rebuilt: TypeError"):
        ckpt.restore({"summaries": None})


def test_a_function_has_to_be_registered(ckpt):
    def activation(x):
        return x

    with pytest.raises(hr.UsageError, match=r"config\.extra.*hr\.register_type\(activation\)"):
        ckpt.save(0, {"config": Config(extra=activation)})
    assert hr.register_type(activation) is activation
    ckpt.save(0, {"config": Config(extra=activation)})
    assert ckpt.load()["config"].extra is activation


@pytest.mark.parametrize(
    "arguments", [(1,), (lambda: 1,), (Box, vars), (dict, list, dict), (nn.Parameter, list, list)]
)
def test_register_type_refuses_bad_arguments(arguments):
    with pytest.raises(hr.UsageError):
        hr.register_type(*arguments)


def test_an_omegaconf_config_is_updated_in_place(ckpt):
    omegaconf = pytest.importorskip("omegaconf")
    create = omegaconf.OmegaConf.create
    text = {"twice": "${width}", "width": 2, "raw": r"\${width}", "late": "${none}", "set": "???"}
    ckpt.save(0, {"config": (saved := create(text | {"net": {"sizes": ["${width}", 3]}}))})
    config = create(text | {"width": 9, "raw": "", "net": {"sizes": [1], "new": 1}})
    omegaconf.OmegaConf.set_readonly(config, True)
    omegaconf.OmegaConf.set_struct(config, True)
    with pytest.warns(UserWarning, match=r"keys of config\.net: new"):
        ckpt.restore({"config": config})
    for got in (config, ckpt.load()["config"]):
        assert (got.twice, got.width, got.raw, got.net.sizes) == (2, 2, saved.raw, [2, 3])
        assert omegaconf.OmegaConf.is_missing(got, "set")
    assert omegaconf.OmegaConf.is_interpolation(config, "twice")
    assert omegaconf.OmegaConf.is_readonly(config)
    assert config.net.new == 1
