"""Hyper-parameters with no pickle, and modules that are rebuilt from them."""

import argparse
import dataclasses
import enum
import functools
import pickle
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import lightning.pytorch as pl
import pytest
import torch
from lightning_jobs import Model, Stock, batches, fit, trainer_with
from support import assert_same

import headrace as hr
from headrace.lightning import ModelCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    colour: Colour
    sizes: tuple


class Point(NamedTuple):
    x: int
    y: int


def test_hyper_parameters_round_trip_and_rebuild_the_module(run):
    extra = {
        "arguments": argparse.Namespace(data=Path("data"), dtype=torch.bfloat16),
        "attributes": pl.utilities.AttributeDict(a=[1]),
        "settings": Settings(Colour.RED, (Point(1, 2),)),
        Colour.RED: timedelta(1, 2, 3),
        "activation": torch.nn.GELU,
        "optimizer": functools.partial(torch.optim.SGD, lr=0.1),
    }
    trainer = fit(ModelCheckpoint(run, save_last=True), model=Model(0.02, extra))
    assert hr.lightning.load_from_checkpoint(Model, run, lr=0.4).hparams.lr == 0.4
    model = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, lr=0.5)
    assert_same(model.state_dict(), trainer.model.state_dict())
    assert model.hparams.lr == 0.5
    partial = model.hparams.extra.pop("optimizer")
    assert (partial.func, partial.keywords) == (torch.optim.SGD, {"lr": 0.1})
    del extra["optimizer"]
    assert_same(model.hparams.extra, extra)


def test_load_from_checkpoint_still_distrusts_a_stock_file(run):
    trainer = fit(Stock(run, save_last=True), model=Model(extra=Colour.RED))
    with pytest.raises(pickle.UnpicklingError):
        Model.load_from_checkpoint(run / "last.ckpt", weights_only=True)
    model = Model.load_from_checkpoint(run / "last.ckpt", weights_only=False)
    assert_same(model.state_dict(), trainer.model.state_dict())


def test_omegaconf_round_trips(run):
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"width": 2, "net": {"sizes": ["${width}", 3]}})
    fit(ModelCheckpoint(run, save_last=True), model=Model(extra=config.net))
    got = hr.lightning.load(run / "last.ckpt")["hyper_parameters"]["extra"]
    assert isinstance(got, omegaconf.DictConfig)
    assert got == {"sizes": [2, 3]}


@pytest.mark.parametrize("value", [torch.nn.ReLU(), print, Path, functools.partial(print)], ids=str)
def test_what_needs_pickle_is_refused_by_its_path_before_training(run, value):
    trainer = trainer_with(ModelCheckpoint(run))
    with pytest.raises(hr.UsageError, match=r"trainer\.hyper_parameters\.extra\.key(\.func)?: "):
        trainer.fit(Model(extra={"key": value}), batches())
    assert trainer.global_step == 0


def test_the_stand_ins_of_format_version_1_load(ckpt, run):
    def stand_in(*content):
        return ("#lightning", *content)

    colour = stand_in("enum", f"{__name__}:Colour", 1)
    point = stand_in("named_tuple", f"{__name__}:Point", (1, 2))
    stored = [
        stand_in("dataclass", f"{__name__}:Settings", {"colour": colour, "sizes": (point,)}),
        stand_in("namespace", {"a": stand_in("attribute_dict", {"b": [1]})}),
        stand_in("simple_namespace", {"a": stand_in("timedelta", 1, 2, 3)}),
        stand_in("class", "torch.nn.modules.activation:GELU"),
        stand_in("partial", "torch.optim.sgd:SGD", (), {"lr": 0.1}),
        stand_in("omegaconf", {"a": 1}),
        stand_in("state_dict", {"w": 1}, {"": {"version": 2}}),
    ]
    ckpt.save(0, {"trainer": {"values": stored}}).wait()
    *values, partial, config, state_dict = hr.lightning.load(run)["values"]
    assert values == [
        Settings(Colour.RED, (Point(1, 2),)),
        argparse.Namespace(a=pl.utilities.AttributeDict(b=[1])),
        SimpleNamespace(a=timedelta(1, 2, 3)),
        torch.nn.GELU,
    ]
    assert (partial.func, config.a) == (torch.optim.SGD, 1)
    assert state_dict._metadata == {"": {"version": 2}}


def test_loading_needs_the_class_of_a_hyper_parameter(run, monkeypatch):
    fit(ModelCheckpoint(run), model=Model(extra=Colour.RED))
    monkeypatch.delitem(globals(), "Colour")
    with pytest.raises(hr.MismatchError, match="Colour, which is not known here; import it"):
        hr.lightning.load(run)


@pytest.mark.parametrize(
    ("name", "words"), [("pathlib:Path", "not the kind of class"), ("this:s", "import it")]
)
def test_a_checkpoint_cannot_name_just_any_code(ckpt, run, name, words):
    ckpt.save(0, {"trainer": {"value": ("#lightning", "class", name)}}).wait()
    with pytest.raises(hr.MismatchError, match=words):
        hr.lightning.load(run)
