"""`local=` in one process: the copy, what it skips, and the calls that it changes."""

import multiprocessing
import shutil
import signal
import sys
import warnings

import numpy as np
import pytest
from support import flip
from tiers import files_in, local_step, local_steps, restored, save_steps, state_at, stored_steps

import headrace as hr

pytestmark = pytest.mark.filterwarnings("error")


def test_the_copy_is_the_same_checkpoint_and_the_tier_holds_two(run, local, cli):
    with hr.Checkpointer(run, keep=3, local=local, memory_budget=1 << 17) as ckpt:
        assert restored(ckpt) is None
        assert not run.exists()
        assert not local.exists()
        for step in range(5):
            task = ckpt.save(step, state_at(step), {"loss": step}, {"config.json": "{}", "e": ""})
            assert task.result() == local_step(local, step)
            ckpt.wait()
            assert files_in(ckpt.path(step)) == files_in(task.result())
        assert task.stats().bytes > 4 * 4 * 70_000
        assert ckpt.steps() == stored_steps(run) == [2, 3, 4]
        assert ckpt.metrics()[4] == {"loss": 4}
    assert local_steps(local) == [3, 4]
    assert not list(local.glob("*/*/.headrace/*-step-*"))
    cli("verify", run)


def test_a_restore_reads_the_local_files_and_else_those_of_the_directory(run, local):
    save_steps(run, local, [1, 2, 3])
    flip(run / "step-3" / "model.safetensors", -1)
    ckpt = hr.Checkpointer(run, local=local)
    assert restored(ckpt) == 3
    assert restored(ckpt, step=1) == 1
    shutil.rmtree(local)
    assert restored(ckpt, step=2) == 2


def test_the_copy_skips_to_the_newest_step_but_for_those_that_are_kept(tier_job, run, local):
    tier_job("""
keep = hr.Keep(last=99, every=10, best="loss")
with hr.Checkpointer(RUN, local=LOCAL, keep=keep) as ckpt:
    ckpt.save(1, state_at(1), {"loss": 5})
    for first, kept in ((2, "best"), (7, "every"), (12, "pin")):
        stall_copy_of(ckpt, first, state_at(first), metrics={"loss": 5})
        for step in range(first + 1, first + 5):
            task = ckpt.save(step, state_at(step), {"loss": 1 if step == 3 else 5})
            if step == 13:
                ckpt.pin(step)
            task.wait()
        assert ckpt.steps()[-2:] == [step - 1, step]
        assert len(local_steps(LOCAL)) == (3 if kept == "every" else 4)
        assert ckpt.load()["step"] == step
        end_stall()
""")
    assert stored_steps(run) == [1, 2, 3, 6, 7, 10, 11, 12, 13, 16]
    assert local_steps(local) == [15, 16]
    save_steps(run, local, [17], keep=1)
    assert stored_steps(run) == [13, 17]


def test_a_skipped_step_can_be_pinned_while_the_tier_has_it(tier_job, run):
    tier_job("""
with hr.Checkpointer(RUN, local=LOCAL, keep=1) as ckpt:
    ckpt.save(0, state_at(0))
    stall_copy_of(ckpt, 1, state_at(1))
    ckpt.pin(1)
    ckpt.unpin(1)
    for step in (2, 3, 4):
        ckpt.save(step, state_at(step)).wait()
    end_stall()
    ckpt.wait()
    assert ckpt.steps() == [4]
    ckpt.pin(3)
    try:
        ckpt.pin(2)
    except hr.UsageError:
        ckpt.wait()
        ckpt.save(5, state_at(5))
""")
    assert stored_steps(run) == [3, 5]


def test_past_the_backlog_a_save_waits_and_says_why(tier_job, run):
    out = tier_job("""
import threading, warnings
def on_warning(message, *_):
    print(message)
    assert local_steps(LOCAL) == [1, 2, 3, 4]
    threading.Timer(0.05, end_stall).start()
warnings.showwarning = on_warning
with hr.trace(RUN + ".json"), hr.Checkpointer(RUN, local=LOCAL, keep=hr.Keep(every=1)) as ckpt:
    ckpt.save(0, state_at(0))
    stall_copy_of(ckpt, 1, state_at(1))
    for step in (2, 3, 4):
        assert ckpt.ready()
        ckpt.save(step, state_at(step)).wait()
    assert not ckpt.ready()
    ckpt.save(5, state_at(5))
    assert 1 in stored_steps(RUN)
""")
    assert out.count("the save waits, because 4 steps") == 1
    assert stored_steps(run) == list(range(6))
    trace = run.with_suffix(".json").read_text()
    assert all(f'"{name}"' in trace for name in ("copy step", "copy file", "copy stall"))


def test_a_rollback_whose_first_step_is_skipped_reaches_the_directory(tier_job, run, local):
    tier_job("""
with hr.Checkpointer(RUN, local=LOCAL) as ckpt:
    for step in (10, 20):
        ckpt.save(step, state_at(step))
        ckpt.wait()
    stall_copy_of(ckpt, 30, state_at(30))
    assert restored(ckpt, step=10) == 10
    for step in (11, 12):
        ckpt.save(step, state_at(step)).wait()
    assert restored(ckpt) == 12
    end_stall()
""")
    assert stored_steps(run) == [10, 20, 30, 12]
    shutil.rmtree(run / "step-12")
    with pytest.warns(UserWarning, match="step-30 was abandoned"):
        assert restored(hr.Checkpointer(run)) == 10
    with pytest.warns(UserWarning, match="pass step=12"):
        assert restored(hr.Checkpointer(run, local=local)) == 11


def test_a_step_that_replaces_another_is_never_skipped(tier_job, run):
    tier_job("""
import threading
with hr.Checkpointer(RUN, local=LOCAL) as ckpt:
    ckpt.save(1, state_at(0))
    ckpt.pin(1)
    stall_copy_of(ckpt, 2, state_at(0))
    for step in (1, 3, 4, 5):
        ckpt.save(step, state_at(step)).wait()
    threading.Timer(0.05, end_stall).start()
    ckpt.save(2, state_at(2))
""")
    assert stored_steps(run) == [1, 5, 2]
    assert (run / "step-1" / ".headrace-pin").exists()
    for step in (1, 2):
        assert restored(hr.Checkpointer(run), step=step) == step


def test_the_last_step_without_nan_is_never_skipped_or_replaced(tier_job, run):
    out = tier_job("""
diverged = {"model": {"a": np.full(9, np.nan)}}
with hr.Checkpointer(RUN, local=LOCAL, keep=1) as ckpt:
    ckpt.save(0, state_at(0))
    stall_copy_of(ckpt, 1, state_at(1))
    ckpt.save(2, state_at(2))
    for step in (3, 4, 5):
        ckpt.save(step, diverged).wait()
    end_stall()
    try:
        ckpt.save(2, diverged).wait()
    except hr.UsageError as error:
        print(error)
""")
    assert "the last checkpoint without any; restore that" in out
    assert stored_steps(run) == [2, 5]


@pytest.mark.parametrize("ending", ["exit", "SIGTERM", "stopping"])
def test_the_end_of_a_job_finishes_the_copy(tier_job, run, ending):
    code = f"""
import threading
ckpt = hr.Checkpointer(RUN, local=LOCAL)
ckpt.save(0, state_at(0))
ending = {ending!r}
if ending == "stopping":
    ckpt.stopping()
stall_copy_of(ckpt, 1, state_at(1))
ckpt.save(2, state_at(2)).wait()
if ending != "exit":
    os.kill(os.getpid(), signal.SIGTERM)
timer = threading.Timer(0.1, end_stall)
timer.daemon = True
timer.start()
if ending == "SIGTERM":
    for step in range(3, 10**9):
        ckpt.save(step, state_at(step))
if ending == "stopping":
    assert ckpt.stopping()
    ckpt.close()
    os._exit(0)
"""
    tier_job(code, -signal.SIGTERM if ending == "SIGTERM" else 0)
    assert stored_steps(run)[-1] >= 2


def test_remove_deletes_a_step_in_both_places(run, local):
    save_steps(run, local, [1, 2, 3])
    with hr.Checkpointer(run, local=local) as ckpt:
        ckpt.remove(3)
        assert restored(ckpt) == 2
        ckpt.save(4, state_at(4))
        ckpt.remove(4)
        assert (ckpt.steps(), local_steps(local)) == ([1, 2], [2])
        with pytest.raises(hr.UsageError, match="no checkpoint of step 4"):
            ckpt.remove(4)
        ckpt.save(5, state_at(5))
    assert stored_steps(run) == [1, 2, 5]


def test_one_writer_holds_both_places_and_others_may_read(run, local):
    with hr.Checkpointer(run, local=local) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        for disk in (local, local.with_name("another node"), None):
            with pytest.raises(hr.StorageError, match="another writer holds"):
                hr.Checkpointer(run, local=disk).save(2, state_at(2))
        ckpt.wait()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(ckpt.load()["step"] + ckpt.steps()[-1])
        )
        with warnings.catch_warnings(action="ignore"):  # Python warns of a fork beside threads.
            child.start()
        child.join()
        assert child.exitcode == 2
    np.testing.assert_equal(ckpt.load(), state_at(1))


@pytest.mark.parametrize("given", ["", 3, "s3://bucket/run", "a\0b", "{run}", "{run}/disk"])
def test_what_cannot_be_a_local_folder_is_refused(run, given):
    with pytest.raises(hr.UsageError, match="local"):
        hr.Checkpointer(run, local=given.format(run=run) if isinstance(given, str) else given)


def test_a_checkpointer_that_is_dropped_or_left_open_finishes_its_upload(tier_job, s3):
    code = f"""
hr.Checkpointer({s3!r}, local=LOCAL).save(1, state_at(1))
assert stored_steps({s3!r}) == [1]
ckpt = hr.Checkpointer({s3!r}, local=LOCAL)
ckpt.save(restored(ckpt) + 1, state_at(2))
"""
    tier_job(code)
    assert stored_steps(s3) == [1, 2]
