"""Pins, the metrics of each step, and what a save tells of its cost."""

import shutil
import time

import pytest
import torch
from launch import gathered, on_ranks
from support import HAS_GUARDS, Job

import headrace as hr
from headrace import _native

STATE = {"model": {"w": torch.ones(3)}}


def size_of(folder):
    return sum(each.stat().st_size for each in folder.iterdir() if each.name != "manifest.json")


def resume_and_save(run, *steps):
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.restore(dict(STATE))
        for step in steps:
            ckpt.save(step, STATE)
    return ckpt.steps()


def test_a_pin_holds_for_later_jobs_until_it_is_removed(run, cli):
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(1, STATE)
        ckpt.pin(1)  # The save is still in flight.
        ckpt.save(2, STATE)
    assert resume_and_save(run, 3, 4) == [1, 4]
    assert [each["pinned"] for each in cli("ls", run, "--json")["checkpoints"]] == [True, False]
    assert "step-1 [pinned]" in cli("ls", run)
    for _ in range(2):
        ckpt.unpin(1)
    assert resume_and_save(run, 5) == [5]
    assert sorted(each.name for each in run.iterdir()) == [".headrace", "step-5"]


def test_a_reader_pins_while_the_writer_holds_the_lock(run):
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(1, STATE).wait()
        hr.Checkpointer(run).pin(1)
        ckpt.save(2, STATE)
    assert ckpt.steps() == [1, 2]


def test_a_pin_moves_with_its_step_and_passes_to_a_replacement(run, out):
    resume_and_save(out, 1)
    hr.Checkpointer(out).pin(1)
    shutil.copytree(out / "step-1", run / "step-1")
    assert resume_and_save(run, 1, 2) == [1, 2]
    assert not list(run.glob("step-1/*.1"))


def test_remove_deletes_a_pinned_step_with_its_pin(run):
    resume_and_save(run, 1)
    with hr.Checkpointer(run) as ckpt:
        ckpt.pin(1)
        ckpt.remove(1)
    assert not (run / "step-1").exists()
    assert resume_and_save(run, 1, 2) == [2]


def test_a_step_that_is_not_there_cannot_be_pinned(run, ckpt):
    with pytest.raises(hr.UsageError, match="no checkpoint of step 1"):
        ckpt.pin(1)
    ckpt.unpin(1)
    assert not run.exists()
    run.mkdir()
    (run / "step-1").touch()
    ckpt.save(1, STATE)
    with pytest.raises(hr.StorageError, match="step-1"):
        ckpt.pin(1)


@on_ranks(2)
def test_any_rank_pins_and_all_report_the_whole_size(rank, _size, folder):
    state = STATE | {"own": torch.full((5000,), rank)}
    with hr.Checkpointer(folder / "run", keep=1) as ckpt:
        for step, pinning in enumerate([{0, 1}, {0}, {1}, (), ()]):
            task = ckpt.save(step, state)
            if rank in pinning:
                ckpt.pin(step)
        assert gathered(task.stats().bytes) == [size_of(task.result())] * 2
    assert ckpt.steps() == [0, 1, 2, 4]


def test_each_step_has_its_metrics(run, ckpt):
    assert ckpt.metrics() == {}
    ckpt.save(1, STATE, metrics={"loss": torch.tensor(2.5)})
    ckpt.save(2, STATE).wait()
    assert hr.Checkpointer(run).metrics() == {1: {"loss": 2.5}, 2: {}}


def test_a_save_tells_its_size_and_times(ckpt):
    class Slow:
        def state_dict(self):
            time.sleep(0.02)
            return {}

        def load_state_dict(self, _state):
            pass

    start = time.monotonic()
    task = ckpt.save(7, STATE | {"slow": Slow()}, files={"config.json": "{}"})
    call = time.monotonic() - start
    stats = task.stats()
    assert (stats.step, stats.bytes) == (7, size_of(task.result()))
    assert 0.02 <= stats.blocked_seconds <= call
    assert stats.blocked_seconds <= stats.seconds <= time.monotonic() - start


@pytest.mark.skipif(not HAS_GUARDS, reason="the tensors are copied at the call")
@pytest.mark.usefixtures("_slow_streams")
def test_the_wait_before_the_optimizer_step_counts_as_blocked(ckpt, monkeypatch):
    job, figures = Job().train(), _native.SaveStats()
    monkeypatch.setattr(_native, "SaveStats", lambda: figures)
    task = ckpt.save(1, job.state)
    in_the_call = figures.figures()[1]
    job.optim.step()
    assert task.stats().blocked_seconds > in_the_call
