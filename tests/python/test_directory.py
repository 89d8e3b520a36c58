"""Steps, retention, damage and arguments, as a Python program meets them."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import flip

import headrace as hr


def state_of(step):
    return {"model": {"w": np.full(600_000, step, np.int32)}, "extra": {"b": np.full(3, step)}}


def save_all(run, steps, **options):
    with hr.Checkpointer(run, **options) as ckpt:
        for step in steps:
            ckpt.save(step, state_of(step), files={"config.json": "{}"})
    return ckpt


def test_a_first_run_has_nothing_and_touches_nothing(ckpt, run):
    assert ckpt.restore(state_of(0)) is None
    assert ckpt.steps() == []
    assert ckpt.ready()
    with pytest.raises(hr.UsageError, match="has no checkpoint"):
        ckpt.load()
    with pytest.raises(hr.UsageError, match="no checkpoint of step 3"):
        ckpt.restore(state_of(0), step=3)
    assert not run.exists()


def test_keep_holds_the_last_the_periodic_and_the_best(run):
    losses = [5, 4, 1, float("nan"), 3, 2, 6, 7]
    with hr.Checkpointer(run, keep=hr.Keep(last=2, every=4, best="loss")) as ckpt:
        for step, loss in enumerate(losses):
            ckpt.save(step, state_of(step), metrics={"loss": torch.tensor(loss)})
    assert ckpt.steps() == [0, 2, 4, 6, 7]


def test_a_run_that_forgot_to_resume_is_refused(run):
    save_all(run, [500, 600, 700])
    with pytest.raises(hr.UsageError, match="restore before saving step 0, or pass overwrite=True"):
        save_all(run, [0])
    ckpt = save_all(run, [100], keep=3, overwrite=True)
    assert ckpt.steps() == [600, 700, 100]
    assert ckpt.restore(state_of(0)) == 100


def test_a_rollback_replaces_a_step_and_leaves_the_users_files(run):
    notes = save_all(run, [1, 2]).path(2) / "notes.txt"
    notes.write_text("mine")
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.load(1, only=["extra"])
        ckpt.save(2, state_of(9))
        assert ckpt.load()["extra"]["b"][0] == 9
        ckpt.save(3, state_of(3))
    assert ckpt.steps() == [3]
    assert list(notes.parent.iterdir()) == [notes]


def test_retention_stays_in_its_own_folder(run, tmp_path):
    source = save_all(tmp_path / "source", [5])
    source.restore(state_of(0))
    run.mkdir()
    (run / "step-5").symlink_to(source.path(5))
    save_all(run, [6, 7], keep=1, overwrite=True)
    assert source.load()["extra"]["b"][0] == 5


def test_remove_deletes_one_step(run):
    save_all(run, [1, 2])
    with hr.Checkpointer(run) as ckpt:
        ckpt.remove(2)
        with pytest.raises(hr.UsageError, match="no checkpoint of step 2"):
            ckpt.remove(2)
    assert ckpt.steps() == [1]


DAMAGE = {
    "first byte": lambda path: flip(path, 0),
    "last byte": lambda path: flip(path, -1),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize(
    "name", ["manifest.json", "model.safetensors", "extra.safetensors", "config.json"]
)
def test_damage_is_named_and_the_older_checkpoint_is_taken(run, name, damage):
    ckpt = save_all(run, [1, 2])
    damage(ckpt.path(2) / name)
    state = state_of(0)
    with pytest.warns(UserWarning, match=f"step-2/{name}") as warned:
        assert ckpt.restore(state) == 1
    assert warned[0].filename == __file__
    assert (state["model"]["w"] == 1).all()
    with pytest.raises(hr.DamageError, match=f"step-2/{name}"):
        ckpt.load(2)

    with hr.Checkpointer(run, overwrite=True) as again:
        again.save(2, state_of(2))
        assert again.restore(state) == 2


def test_with_none_whole_the_error_says_whether_the_state_was_overwritten(run):
    ckpt = save_all(run, [1])
    flip(ckpt.path(1) / "model.safetensors", -1)
    with pytest.raises(hr.DamageError, match="partly overwritten"):
        ckpt.restore(state_of(0))
    assert ckpt.restore({"extra": {}}) == 1  # entries that are left out are not read

    (ckpt.path(1) / "model.safetensors").unlink()
    with pytest.raises(hr.DamageError) as raised:
        ckpt.restore(state_of(0))
    assert "overwritten" not in str(raised.value)


def test_one_writer_holds_a_directory_and_others_may_read(ckpt, run):
    ckpt.save(1, state_of(1)).wait()
    with hr.Checkpointer(run) as other:
        assert other.restore(state_of(0)) == 1
        with pytest.raises(hr.StorageError, match="another writer") as raised:
            other.save(2, state_of(2))
        assert raised.value.errno == errno.EBUSY
        ckpt.close()
        other.save(2, state_of(2))
    with pytest.raises(hr.UsageError, match="is closed"):
        ckpt.save(3, state_of(3))


@pytest.mark.parametrize("typed", ["~/a run/é/", "rel/../rel/x", "caf\udce9", "a//b/."])
def test_paths_work_as_people_type_them(tmp_path, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with hr.Checkpointer(typed) as ckpt:
        monkeypatch.chdir("/")
        folder = ckpt.save(1, state_of(1)).result()
    assert folder.samefile(tmp_path / typed.removeprefix("~/") / "step-1")
    shutil.copytree(folder.parent, tmp_path / "copy")
    assert hr.Checkpointer(tmp_path / "copy").restore(state_of(0)) == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"keep": 0}, "keep"),
        ({"keep": "3"}, "keep"),
        ({"memory_budget": 64}, "memory budget is in bytes"),
        ({"memory_budget": "64MB"}, "memory_budget"),
        ({"snapshot": "fast"}, "snapshot"),
        ({"timeout": -1}, "timeout"),
        ({"directory": ""}, "empty"),
        ({"directory": "hdfs://cluster/run"}, "mounted"),
    ],
)
def test_a_bad_option_is_named(run, options, named):
    with pytest.raises(hr.UsageError, match=named):
        hr.Checkpointer(**{"directory": run} | options)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"step": -1}, "step"),
        ({"step": 1.5}, "step"),
        ({"state": torch.nn.Linear(1, 1)}, "state must be a dict"),
        ({"metrics": {"loss": "low"}}, "loss"),
        ({"files": {"../x": ""}}, r"\.\./x"),
        ({"files": {"model.safetensors": ""}}, "itself needs"),
        ({"files": {"a": 1}}, "text or bytes"),
    ],
)
def test_a_bad_argument_of_save_is_named(ckpt, arguments, named):
    with pytest.raises(hr.UsageError, match=named):
        ckpt.save(**{"step": 0, "state": state_of(0)} | arguments)
    assert ckpt.steps() == []


def test_ranks_that_cannot_be_reached_are_refused_unless_each_saves_alone(run, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(hr.UsageError, match=r"2 ranks.*distributed=False"):
        hr.Checkpointer(run).save(1, state_of(1))
    save_all(run, [1], distributed=False)
    assert hr.Checkpointer(run).load().keys() == state_of(1).keys()


def test_a_steps_own_folder_is_not_taken_for_an_empty_directory(run):
    with pytest.raises(hr.UsageError, match="pass step=4"):
        hr.Checkpointer(save_all(run, [4]).path(4)).restore(state_of(0))
