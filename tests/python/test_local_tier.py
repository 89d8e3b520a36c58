"""`local=` in one process: the copy, what it skips, and what happens when either place fails."""

import itertools
import multiprocessing
import shutil
import signal
import sys
import warnings

import numpy as np
import pytest
from reuse import parts_of
from support import flip
from tiers import assert_state, local_step, local_steps, restored, state_at, stored_steps

import headrace as hr

pytestmark = pytest.mark.filterwarnings("error")

JOB = """
from tiers import *
LOCAL = RUN + "-disk"
"""


@pytest.fixture
def local(run):
    return run.with_name("run-disk")


@pytest.fixture
def job(script, slow_run):
    """Runs a script in which `stall_copy_of` works."""
    return lambda code, status=0: script(JOB + code, status=status, **slow_run)


@pytest.fixture
def killed(job, run, local):
    """A job has saved steps 1 to 4, and was killed when only step 1 had been copied."""
    code = """
ckpt = hr.Checkpointer(RUN, local=LOCAL, keep=hr.Keep(last=9, every=2))
ckpt.save(1, state_at(1))
stall_copy_of(ckpt, 2, state_at(2))
for step in (3, 4):
    ckpt.save(step, state_at(step)).wait()
os.kill(os.getpid(), signal.SIGKILL)
"""
    job(code, -signal.SIGKILL)
    assert (stored_steps(run), local_steps(local)) == ([1], [2, 3, 4])


def save_steps(run, local, steps, **options):
    with hr.Checkpointer(run, local=local, **options) as ckpt:
        restored(ckpt)
        for step in steps:
            ckpt.save(step, state_at(step))
            ckpt.wait()


def files_in(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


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


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json"])
def test_a_damaged_local_step_is_read_from_the_directory(run, local, name):
    save_steps(run, local, [1, 2])
    flip(local_step(local, 2) / name, -9)
    with pytest.warns(UserWarning, match=f"step-2/{name} is damaged"):
        assert restored(hr.Checkpointer(run, local=local)) == 2


def test_the_copy_skips_to_the_newest_step_but_for_those_that_are_kept(job, run, local):
    job("""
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


def test_a_skipped_step_can_be_pinned_while_the_tier_has_it(job, run):
    job("""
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


def test_past_the_backlog_a_save_waits_and_says_why(job, run):
    out = job("""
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


def test_a_rollback_whose_first_step_is_skipped_reaches_the_directory(job, run, local):
    job("""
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


def test_a_step_that_replaces_another_is_never_skipped(job, run):
    job("""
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


def test_the_last_step_without_nan_is_never_skipped_or_replaced(job, run):
    out = job("""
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


@pytest.mark.usefixtures("killed")
def test_the_next_job_resumes_and_copies_what_a_killed_one_left(run, local):
    reader = hr.Checkpointer(run, local=local)
    assert reader.steps() == [1, 2, 3, 4]
    assert_state(reader.load(), 4)
    with pytest.raises(hr.UsageError, match="step 4 of an earlier run"):
        hr.Checkpointer(run, local=local).save(4, state_at(0))
    assert stored_steps(run) == [1]
    save_steps(run, local, [], keep=hr.Keep(last=9, every=2))
    assert (stored_steps(run), local_steps(local)) == ([1, 2, 4], [3, 4])


@pytest.mark.usefixtures("killed")
def test_steps_that_were_left_behind_never_displace_later_work(run, local):
    save_steps(run, local.with_name("another node"), [4, 5])
    with hr.Checkpointer(run, local=local, keep=hr.Keep(last=9, every=2)) as ckpt:
        assert restored(ckpt) == 5
        newest = files_in(run / "step-4")
        ckpt.save(6, state_at(6))
    assert stored_steps(run) == [1, 2, 4, 5, 6]
    assert files_in(run / "step-4") == newest


@pytest.mark.usefixtures("killed")
def test_damage_on_the_local_disk_never_reaches_the_directory(run, local):
    flip(local_step(local, 2) / "model.safetensors", -1)
    flip(local_step(local, 4) / "model.safetensors", 100)
    with hr.Checkpointer(run, local=local, keep=hr.Keep(last=9, every=2)) as ckpt:
        with pytest.warns(UserWarning, match="step-4/model.safetensors is damaged"):
            assert restored(ckpt) == 3
        with pytest.raises(hr.DamageError, match="step 2 was not copied"):
            ckpt.wait()
        assert ckpt.steps() == [1, 3]
        assert not list(run.glob(".headrace/*step*"))
        ckpt.save(4, state_at(4))
    assert stored_steps(run) == [1, 3, 4]


@pytest.mark.parametrize("ending", ["exit", "SIGTERM", "stopping"])
def test_the_end_of_a_job_finishes_the_copy(job, run, ending):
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
    job(code, -signal.SIGTERM if ending == "SIGTERM" else 0)
    assert stored_steps(run)[-1] >= 2


@pytest.fixture
def mount(tmp_path, run):
    """`run` leads to this folder, so moving it away is an outage."""
    (tmp_path / "mount").mkdir()
    run.symlink_to(tmp_path / "mount")
    return tmp_path / "mount"


@pytest.mark.filterwarnings("always")
def test_saves_go_on_through_an_outage_and_the_copy_catches_up(run, local, mount, recwarn):
    def save_until_refused():
        for step in range(3, 10**4):
            ckpt.save(step, state_at(step)).wait()

    with hr.Checkpointer(run, local=local) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        away = mount.rename(mount.with_name("away"))
        ckpt.save(2, state_at(2)).wait()
        for call in (ckpt.wait, ckpt.wait, save_until_refused):
            with pytest.raises(hr.StorageError, match="They stay in"):
                call()
        with pytest.raises(hr.StorageError, match="mount or restore"):
            restored(hr.Checkpointer(run, local=local))
        away.rename(mount)
    assert "cannot copy" in str(recwarn[0].message)
    assert stored_steps(run) == [1, local_steps(local)[-1]]
    assert local_steps(local)[-1] >= 5


def test_a_copy_that_never_succeeds_fails_the_exit(job, mount):
    code = f"""
ckpt = hr.Checkpointer(RUN, local=LOCAL)
ckpt.save(1, state_at(1))
ckpt.wait()
os.rename({str(mount)!r}, RUN + "-away")
ckpt.save(2, state_at(2))
"""
    assert "cannot copy the local checkpoints" in job(code, status=1)


def test_a_full_local_disk_fails_one_save_and_loses_nothing(job, run):
    out = job("""
os.mkdir(LOCAL)
if not own_mounts():
    sys.exit(print("no mounts"))
mount_memory(Path(LOCAL), 4 << 20)
with hr.Checkpointer(RUN, local=LOCAL) as ckpt:
    for step in range(5):
        ckpt.save(step, state_at(step))
        ckpt.wait()
    try:
        ckpt.save(5, {"large": np.ones(3 << 20, np.uint8)}).wait()
    except hr.StorageError as error:
        print(error)
    assert restored(ckpt) == 4
    ckpt.save(6, state_at(6))
""")
    if "no mounts" in out:
        pytest.skip("needs the right to make mount namespaces")
    assert "No space left" in out
    assert stored_steps(run) == [0, 1, 2, 3, 4, 6]


def test_a_job_goes_on_when_either_place_is_deleted_under_it(run, local):
    with hr.Checkpointer(run, local=local) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        shutil.rmtree(local)
        ckpt.save(2, state_at(2))
        ckpt.wait()
        shutil.rmtree(run)
        with pytest.warns(UserWarning, match="moved or deleted"):  # noqa: PT031
            ckpt.save(3, state_at(3))
            ckpt.wait()
    flip(run / "step-3" / "model.safetensors", -1)
    assert restored(hr.Checkpointer(run, local=local)) == 3


@pytest.mark.usefixtures("killed")
def test_the_steps_of_another_directory_are_neither_restored_nor_deleted(run, local):
    before = {step: files_in(local_step(local, step)) for step in (2, 3, 4)}
    fork = shutil.copytree(run, run.parent / "fork" / "run")
    assert restored(hr.Checkpointer(fork, local=local)) == 1
    assert restored(hr.Checkpointer(run.with_name("other"), local=local)) is None
    save_steps(fork, local, [11, 12, 13], keep=1)
    save_steps(run.with_name("other"), local, [21, 22, 23], keep=1)
    assert before == {step: files_in(local_step(local, step)) for step in before}


@pytest.mark.parametrize("deleted", ["", "step-*"])
def test_a_deleted_directory_is_no_first_run_until_the_job_says_so(run, local, deleted):
    save_steps(run, local, [7, 8])
    for folder in list(run.glob(deleted)) if deleted else [run]:
        shutil.rmtree(folder)
    with pytest.raises(hr.UsageError, match=r"(?s)not a first run.*pass step=8.*overwrite=True"):
        restored(hr.Checkpointer(run, local=local))
    assert restored(hr.Checkpointer(run, local=local), step=8) == 8
    with pytest.warns(UserWarning, match="was saved for|earlier directory"):
        save_steps(run, local, [1], overwrite=True)
    assert restored(hr.Checkpointer(run, local=local)) == 1
    assert local_steps(local) == ([1] if deleted else [1, 7, 8])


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


def test_saves_commit_while_an_object_store_stalls(s3, proxy, local):
    large = {"large": np.arange(5 << 20, dtype=np.int32)}
    with hr.Checkpointer(s3, local=local, keep=hr.Keep(2, every=3), memory_budget=1 << 20) as ckpt:
        assert restored(ckpt) is None
        ckpt.save(1, state_at(1))
        ckpt.wait()
        proxy.stall, proxy.choose = 100, lambda _: "stall"
        for step in range(2, 6):
            ckpt.save(step, state_at(step) | large).wait()
        ckpt.pin(4)
        proxy.released.set()
    assert stored_steps(s3) == [3, 4, 5]
    np.testing.assert_equal(hr.Checkpointer(s3).load(), state_at(5) | large)

    before = proxy.received
    np.testing.assert_equal(hr.Checkpointer(s3, local=local).load(), state_at(5) | large)
    assert proxy.received - before < 1 << 19
    shutil.rmtree(local)
    np.testing.assert_equal(hr.Checkpointer(s3, local=local).load(), state_at(5) | large)


def test_an_object_store_that_refuses_is_no_first_run(s3, local, monkeypatch):
    save_steps(s3, local, [1])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a wrong key")
    with pytest.raises(hr.StorageError):
        restored(hr.Checkpointer(s3, local=local))


def test_a_checkpointer_that_is_dropped_or_left_open_finishes_its_upload(script, s3):
    code = f"""{JOB}
hr.Checkpointer({s3!r}, local=LOCAL).save(1, state_at(1))
assert stored_steps({s3!r}) == [1]
ckpt = hr.Checkpointer({s3!r}, local=LOCAL)
ckpt.save(restored(ckpt) + 1, state_at(2))
"""
    script(code)
    assert stored_steps(s3) == [1, 2]


FROZEN = {name: np.arange(1 << 19, dtype=np.int32) + i for i, name in enumerate("abc")}


def save_frozen(ckpt, steps):
    for step in steps:
        ckpt.save(step, {"frozen": FROZEN, "step": step})
        ckpt.wait()


@pytest.mark.parametrize("keep", [1, 3])
def test_an_incremental_copy_uploads_no_unchanged_file(s3, proxy, local, cli, keep):
    with hr.Checkpointer(s3, local=local, keep=keep, incremental=True) as ckpt:
        save_frozen(ckpt, range(3))
        before = proxy.sent
        save_frozen(ckpt, range(3, 6))
    with hr.Checkpointer(s3, local=local, keep=keep, incremental=True) as ckpt:
        assert ckpt.restore({"frozen": dict(FROZEN), "step": 0}) == 5
        save_frozen(ckpt, [6, 7])
    assert proxy.sent - before < 1 << 20
    cli("verify", s3)


def test_the_two_newest_copied_steps_share_no_file_whatever_is_skipped(job, run, cli):
    job("""
frozen = {"frozen": np.arange(1 << 19)}
with hr.Checkpointer(RUN, local=LOCAL, incremental=True) as ckpt:
    ckpt.save(0, frozen)
    for first in range(1, 12, 3):
        stall_copy_of(ckpt, first, frozen)
        for step in (first + 1, first + 2):
            ckpt.save(step, frozen).wait()
        end_stall()
""")
    steps = stored_steps(run)
    assert steps == [0, 1, 3, 4, 6, 7, 9, 10, 12]
    files = [set(parts_of(run / f"step-{step}").values()) for step in steps]
    assert all(older.isdisjoint(newer) for older, newer in itertools.pairwise(files))
    assert len(set().union(*files)) == 4
    cli("verify", run)


def test_damage_in_the_directory_is_not_carried_forward(run, local, cli):
    with hr.Checkpointer(run, local=local, keep=2, incremental=True) as ckpt:
        save_frozen(ckpt, range(3))
        flip(run / "step-2" / min(parts_of(run / "step-2")), -1)
        with pytest.warns(UserWarning, match="the next step gets a new copy"):
            save_frozen(ckpt, range(3, 20))
    cli("verify", run)
