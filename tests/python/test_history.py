"""Which checkpoints a job may delete, replace or resume from."""

import errno
import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from commands import FIXTURES
from support import flip

import headrace as hr


def state_of(value):
    return {"model": {"w": np.full(1000, value, np.float32)}}


def job(run, steps, resume=False, losses=None, **options):
    """`resume` is True for the newest checkpoint, or else a step."""
    with hr.Checkpointer(run, **options) as ckpt:
        if resume is not False:
            ckpt.restore(state_of(0), None if resume is True else resume)
        for step in steps:
            ckpt.save(step, state_of(step), losses and {"loss": losses[step]})
    return ckpt.steps()


def resumed_step(run):
    return hr.Checkpointer(run).restore(state_of(0))


@pytest.fixture(autouse=True)
def _no_other_warnings():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


def test_a_job_that_did_not_resume_leaves_the_earlier_run_and_says_so_once(run):
    job(run, [2, 3])
    with pytest.warns(UserWarning, match=r"earlier run in .*\(2, 3\).*overwrite=True") as warned:
        assert job(run, [500, 501, 502], keep=1) == [2, 3, 502]
    assert [each.filename for each in warned] == [__file__]
    with pytest.warns(UserWarning, match="earlier run"):
        assert job(run, [503], resume=True, keep=1) == [2, 3, 503]
    assert job(run, [504], resume=True, keep=1, overwrite=True) == [504]


def test_a_load_is_a_resume_only_if_the_next_save_is_not_below_it(run):
    job(run, [1000, 2000])
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.load(only=["model"])
        for _ in range(2):
            with pytest.raises(hr.UsageError, match=r"loaded step 2000 .* step 0 is below it"):
                ckpt.save(0, state_of(0))
        assert ckpt.steps() == [1000, 2000]
        ckpt.save(2001, state_of(2001))
    assert ckpt.steps() == [2001]


def test_a_look_at_an_old_step_in_the_middle_of_a_run_abandons_nothing(run):
    with hr.Checkpointer(run, keep=3) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_of(step))
        ckpt.load(1)
        ckpt.save(4, state_of(4))
    assert ckpt.steps() == [2, 3, 4]


@pytest.mark.parametrize("entries", [["model"], ["model", "optim"]])
def test_restoring_a_reference_model_is_no_rollback(run, entries):
    def make():
        model = torch.nn.Linear(2, 2)
        state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
        return {name: state[name] for name in entries}

    with hr.Checkpointer(run) as ckpt:
        for step in (0, 100, 200):
            ckpt.save(step, make())
    with hr.Checkpointer(run, keep=2) as ckpt:
        state = make()
        ckpt.restore(state)
        ckpt.restore({"model": make()["model"]}, step=0)
        ckpt.save(300, state).wait()
        assert ckpt.steps() == [200, 300]
        ckpt.restore(state, step=200)  # a rollback, though the count goes on
        ckpt.save(400, state)
    assert ckpt.steps() == [200, 400]


def test_a_load_neither_accepts_a_rival_nor_undoes_a_rollback(run):
    job(run, [100])
    with hr.Checkpointer(run, keep=1) as stale:
        stale.restore(state_of(0))
        job(run, [200, 300], resume=True)
        stale.load()
        with pytest.raises(hr.StorageError, match="another job has committed"):
            stale.save(300, state_of(300))
    with hr.Checkpointer(run, keep=3) as ckpt:
        ckpt.restore(state_of(0), step=100)
        ckpt.save(101, state_of(101))
        ckpt.load(300)
        ckpt.save(301, state_of(301))
    assert ckpt.steps() == [100, 101, 301]


def test_restore_warns_of_an_earlier_runs_step_that_the_job_will_meet(run):
    job(run, [5])
    job(run, [1], overwrite=True)
    with pytest.warns(UserWarning, match="step-5 is of an earlier run"):
        assert resumed_step(run) == 1


def test_a_new_run_that_diverges_at_once_keeps_the_old_runs_last_good_step(run):
    job(run, [5, 6])
    with (
        pytest.warns(UserWarning, match="holds NaN"),
        hr.Checkpointer(run, keep=1, overwrite=True) as ckpt,
    ):
        ckpt.save(1, state_of(np.nan) | {"head": torch.nn.Linear(1, 1)})
    assert ckpt.steps() == [6, 1]


def test_a_job_that_another_has_overtaken_saves_only_after_it_restores_again(run):
    job(run, [5])
    with hr.Checkpointer(run, keep=1) as stale:
        assert stale.restore(state_of(0)) == 5
        job(run, [9000], resume=True)
        stale.load()
        with pytest.raises(hr.StorageError, match="another job has committed step 9000") as raised:
            stale.save(6, state_of(6))
        assert (raised.value.errno, stale.steps()) == (errno.EBUSY, [5, 9000])
        assert stale.restore(state_of(0)) == 9000
        stale.save(9001, state_of(9001))
    assert stale.steps() == [9001]


def test_a_folder_that_was_replaced_under_its_lock_is_left_alone(run, tmp_path):
    with hr.Checkpointer(run, keep=1) as old, hr.Checkpointer(run, keep=1) as new:
        old.save(100, state_of(100)).wait()
        old.wait()
        run.rename(tmp_path / "moved")
        new.save(1, state_of(1)).wait()
        for call in (lambda: old.save(101, state_of(101)), lambda: old.remove(1)):
            with pytest.raises(hr.StorageError, match="was replaced by another folder"):
                call()
        new.save(2, state_of(2))
    assert (new.steps(), hr.Checkpointer(tmp_path / "moved").steps()) == ([2], [100])


def test_saves_go_on_after_the_private_folder_or_the_whole_one_was_deleted(run):
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(1, state_of(1))
        ckpt.wait()
        shutil.rmtree(run / ".headrace")
        ckpt.save(2, state_of(2))
        ckpt.wait()
        assert ckpt.steps() == [2]
        with pytest.raises(hr.StorageError, match="another writer"):
            job(run, [3], resume=True)
        shutil.rmtree(run)
        with pytest.warns(UserWarning, match="was moved or deleted"):
            ckpt.save(3, state_of(3))
    assert ckpt.steps() == [3]


def test_a_rollback_begins_at_its_first_commit_and_abandoned_steps_go_first(run, cli):
    job(run, [100, 200, 300])
    job(run, [], resume=100)
    assert resumed_step(run) == 300
    assert job(run, [110], resume=100, keep=3) == [100, 300, 110]
    assert [line.endswith("[abandoned]") for line in cli("ls", run).splitlines()[1:]] == [0, 1, 0]
    assert job(run, [120], resume=True, keep=3) == [100, 110, 120]


def test_best_and_every_protect_abandoned_steps(run):
    losses = {1: 5, 2: 1, 3: 5, 4: 5, 5: 5, 7: 4}
    job(run, [1, 2, 3, 4, 5], losses=losses)
    assert job(run, [7], 1, losses, keep=hr.Keep(every=4, best="loss")) == [2, 4, 7]


@pytest.mark.parametrize("file", ["manifest.json", "model.safetensors", None])
def test_an_abandoned_step_is_not_taken_when_the_rollbacks_own_is_lost(run, cli, file):
    job(run, [100, 200])
    job(run, [110], resume=100)
    flip(run / "step-110" / file, -2) if file else shutil.rmtree(run / "step-110")
    with pytest.warns(UserWarning, match=r"step-110|step-200 was abandoned"):
        assert resumed_step(run) == 100
    assert cli("show", run, "--json")["step"] == (110 if file == "model.safetensors" else 100)

    shutil.rmtree(run / "step-100")
    with pytest.raises(hr.Error, match="step-200 was abandoned by a rollback; pass step=200"):
        resumed_step(run)
    shutil.rmtree(run / "step-110", ignore_errors=True)
    job(run, [210], resume=200)
    shutil.rmtree(run / "step-210")
    assert resumed_step(run) == 200


def test_order_survives_steps_being_moved_away_and_back(run, tmp_path):
    job(run, [1, 2, 3, 4])
    for step in (2, 3, 4):
        (run / f"step-{step}").rename(tmp_path / f"step-{step}")
    job(run, [5], resume=True)
    shutil.rmtree(run / ".headrace")
    for step in (2, 3, 4):
        (tmp_path / f"step-{step}").rename(run / f"step-{step}")
    assert resumed_step(run) == 5
    assert job(run, [6], resume=True, keep=3) == [1, 5, 6]


def test_a_step_that_is_known_to_be_damaged_is_neither_counted_nor_the_best(run):
    losses = {1: 2, 2: 1, 3: 3, 4: 3, 5: 3}
    keep = hr.Keep(last=2, best="loss")
    job(run, [1, 2], losses=losses)
    flip(run / "step-2/model.safetensors", -1)
    with pytest.warns(UserWarning, match="step-2"):
        assert job(run, [3], True, losses, keep=keep) == [1, 2, 3]
    assert job(run, [4, 5], True, losses, keep=keep) == [1, 4, 5]


def test_a_best_that_no_save_carries_deletes_nothing(run):
    with hr.Checkpointer(run, keep=hr.Keep(best="val_loss")) as ckpt:

        def save_three():
            for step in range(3):
                ckpt.save(step, state_of(step), {"val/loss": step, "epoch": 0})
            ckpt.wait()

        with pytest.warns(UserWarning, match="'val_loss'.* only 'epoch', 'val/loss'") as warned:
            save_three()
        assert (len(warned), ckpt.steps()) == (1, [0, 1, 2])
        ckpt.save(3, state_of(3), {"val_loss": 1})
    assert ckpt.steps() == [3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("as_state_dict", [False, True])
def test_a_diverged_run_keeps_its_last_good_step(run, cli, dtype, as_state_dict):
    model = torch.nn.Sequential(torch.nn.Linear(3, 700, dtype=dtype), torch.nn.Linear(700, 701))
    with torch.no_grad():
        model[1].weight[0, 0] = torch.inf

    def train(steps):
        with hr.Checkpointer(run, keep=2) as ckpt:
            ckpt.restore({})
            for step in steps:
                model[0].weight.data[-1, -1] = torch.nan if 3 <= step < 7 else 0
                weights = model.state_dict() if as_state_dict else model
                ckpt.save(step, {"model": weights, "losses": torch.tensor([torch.nan])})
        return ckpt.steps()

    with pytest.warns(UserWarning, match=r"step 3, model\.0\.weight holds NaN; step 2 ") as warned:
        assert train(range(6)) == [2, 4, 5]
    assert len(warned) == 1
    assert cli("ls", run).count("[NaN in model.0.weight]") == 2
    with pytest.warns(UserWarning, match="holds NaN") as warned:
        assert train([6, 7]) == [6, 7]
    assert "without any is step 2" in str(warned[0].message)


def test_a_diverged_state_does_not_replace_the_last_good_one(ckpt):
    ckpt.save(0, state_of(1))
    with pytest.raises(hr.UsageError, match=r"model\.w holds NaN, so the save will not replace"):
        ckpt.save(0, state_of(np.nan)).wait()
    assert (ckpt.load()["model"]["w"] == 1).all()


def test_checkpoints_that_record_no_history_form_one_and_continue(run):
    shutil.copytree(FIXTURES / "format-1", run)
    shutil.copytree(FIXTURES / "format-1-paddle/step-5", run / "step-5")
    with hr.Checkpointer(run, keep=2) as ckpt:
        assert ckpt.steps() == [5, 12]
        assert ckpt.restore({}) == 12
        ckpt.save(13, state_of(13))
    assert ckpt.steps() == [12, 13]
    summary = json.loads((run / "step-13/manifest.json").read_text())["headrace"]
    assert (summary["version"], summary["continues"]) == (2, [[1, 12, 0]])


def test_a_history_stays_short_however_often_the_job_resumes(run):
    keep = hr.Keep(every=100)
    for step in range(300):
        job(run, [step], resume=True, keep=keep)
    summary = json.loads((run / "step-299/manifest.json").read_text())["headrace"]
    assert len(summary["continues"]) == 257
    for step in (299, 200, 100):
        shutil.rmtree(run / f"step-{step}")
        assert resumed_step(run) == (step - 1) // 100 * 100
