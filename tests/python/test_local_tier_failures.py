"""`local=` in one process, after a kill, and when either place fails or is deleted."""

import shutil
import signal

import numpy as np
import pytest
from support import flip
from tiers import (
    assert_state,
    files_in,
    local_step,
    local_steps,
    restored,
    save_steps,
    state_at,
    stored_steps,
)

import headrace as hr

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def killed(tier_job, run, local):
    """A job has saved steps 1 to 4, and was killed when only step 1 had been copied."""
    code = """
ckpt = hr.Checkpointer(RUN, local=LOCAL, keep=hr.Keep(last=9, every=2))
ckpt.save(1, state_at(1))
stall_copy_of(ckpt, 2, state_at(2))
for step in (3, 4):
    ckpt.save(step, state_at(step)).wait()
os.kill(os.getpid(), signal.SIGKILL)
"""
    tier_job(code, -signal.SIGKILL)
    assert (stored_steps(run), local_steps(local)) == ([1], [2, 3, 4])


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json"])
def test_a_damaged_local_step_is_read_from_the_directory(run, local, name):
    save_steps(run, local, [1, 2])
    flip(local_step(local, 2) / name, -9)
    with pytest.warns(UserWarning, match=f"step-2/{name} is damaged"):
        assert restored(hr.Checkpointer(run, local=local)) == 2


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


def test_a_copy_that_never_succeeds_fails_the_exit(tier_job, mount):
    code = f"""
ckpt = hr.Checkpointer(RUN, local=LOCAL)
ckpt.save(1, state_at(1))
ckpt.wait()
os.rename({str(mount)!r}, RUN + "-away")
ckpt.save(2, state_at(2))
"""
    assert "cannot copy the local checkpoints" in tier_job(code, status=1)


def test_a_full_local_disk_fails_one_save_and_loses_nothing(tier_job, run):
    out = tier_job("""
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
