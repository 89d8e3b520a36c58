"""Outages, rival writers, kills and Ctrl-C on MinIO."""

import contextlib
import errno
import itertools
import os
import signal
import socket
import threading

import numpy as np
import pytest
from stores import folders, keys, kill_before_the_manifest, resumed, save, state_of

import headrace as hr


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setenv("HEADRACE_STORE_TIMEOUT", "0.2")


@pytest.fixture
def run(s3):
    return s3


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("trouble", ["bucket", "key", "secret", "outage"])
def test_a_store_that_cannot_answer_is_no_first_run(run, trouble, monkeypatch, cli):
    code, words = errno.EACCES, "check the credentials"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        if trouble == "bucket":
            run, code, words = "s3://absent/run", errno.ENODEV, "bucket does not exist"
        elif trouble == "outage":
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
            code, words = errno.EREMOTEIO, "refused"
        else:
            name = "AWS_ACCESS_KEY_ID" if trouble == "key" else "AWS_SECRET_ACCESS_KEY"
            monkeypatch.setenv(name, "hunter2hunter2")
        ckpt = hr.Checkpointer(run)
        calls = [lambda: ckpt.restore({}), lambda: ckpt.save(1, {}), lambda: hr.open(run)]
        for call in [*calls, lambda: hr.follow(run)]:
            with pytest.raises(hr.StorageError, match=words) as failure:
                call()
            assert failure.value.errno == code
            assert "hunter2" not in str(failure.value)
        assert words in cli("ls", run, status=4)


@pytest.mark.usefixtures("_impatient", "s3")
@pytest.mark.parametrize("url", ["gs://runs/a", "gcs://runs/a", "az://runs/a"])
def test_the_other_clouds_clients_reach_their_endpoint(url):
    # That is MinIO, which speaks neither protocol.
    with pytest.raises(hr.StorageError, match=r"cannot \w+ (gs|az)://runs.*server answered 4"):
        hr.Checkpointer(url).restore({})


WRITER = """
ckpt = hr.Checkpointer(RUN)
ckpt.save(1, {"w": np.ones(3)}).wait()
print("saved")
signal.sigwait([signal.SIGUSR1])
try:
    ckpt.save(2, {"w": np.ones(3)}).wait()
except hr.StorageError as error:
    print(error)
"""


def test_a_live_writer_keeps_others_out_and_a_stopped_one_is_fenced(run, spawn):
    old = spawn("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])" + WRITER)
    assert old.stdout.readline() == "saved\n"
    with hr.Checkpointer(run) as ckpt:
        with pytest.warns(UserWarning, match="another writer holds"):
            ckpt.restore({"w": np.ones(3)})
        with pytest.raises(hr.StorageError, match=f"process {old.pid}"):
            ckpt.save(2, {"w": np.zeros(3)})
        old.send_signal(signal.SIGSTOP)
        os.waitpid(old.pid, os.WUNTRACED)
        ckpt.save(2, {"w": np.zeros(3)})
    old.send_signal(signal.SIGCONT)
    old.send_signal(signal.SIGUSR1)
    assert "has taken over" in old.communicate(timeout=100)[0]
    assert not ckpt.load()["w"].any()


def test_the_next_writer_collects_a_killed_attempt(run, objects, proxy, spawn):
    save(run, [1])
    kill_before_the_manifest(spawn, proxy, 2)
    assert folders(objects) == ["step-1", "step-2"]
    assert resumed(run) == 1
    objects.put("step-2/notes.txt", b"mine")
    save(run, [2, 3], keep=1)
    assert [key for key in keys(objects) if key.startswith("step-2")] == ["step-2/notes.txt"]
    assert resumed(run) == 3


@pytest.mark.usefixtures("_impatient")
def test_one_close_reports_every_failure(run, proxy):
    is_saving, is_down = threading.Event(), threading.Event()

    def fail_from_the_first_deletion(request):
        if "?delete" in request.path:
            is_down.set()
            is_saving.wait(60)
        return "503" if is_down.is_set() else None

    ckpt = hr.Checkpointer(run, keep=1)
    proxy.choose = fail_from_the_first_deletion
    for step in (1, 2):
        ckpt.save(step, state_of(step)).wait()
    ckpt.save(3, state_of(3))
    is_saving.set()
    with pytest.raises(hr.StorageError, match=r"(?s)delete.*Another failure") as raised:
        ckpt.close()
    assert raised.value.errno == errno.EREMOTEIO
    ckpt.close()


def test_ctrl_c_ends_a_restore_at_whichever_lookup_stalls(run, proxy):
    save(run, [1, 2])
    proxy.stall = 30
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)

    def stall_one(request):
        if ".safetensors" in request.path or next(countdown) != 0:
            return None
        os.kill(os.getpid(), signal.SIGINT)
        return "stall"

    try:
        for passed in itertools.count():
            countdown, proxy.choose = itertools.count(passed, -1), stall_one
            with contextlib.suppress(KeyboardInterrupt):
                assert resumed(run) == 2
                break
            assert not any(each.status for each in proxy.requests if each.fault)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert proxy.faults == passed > 2


def test_only_a_second_ctrl_c_ends_an_exit_that_waits_for_the_store(run, proxy, spawn):
    proxy.stall, proxy.choose = 100, lambda each: "stall" if "step-2/" in each.path else None
    job = spawn("""
        import atexit
        signal.signal(signal.SIGINT, signal.default_int_handler)
        atexit.register(print, "exiting")
        ckpt = hr.Checkpointer(RUN)
        for step in (1, 2):
            ckpt.save(step, {"w": np.ones(3)})
        """)
    assert job.stdout.readline() == "exiting\n"
    job.send_signal(signal.SIGINT)
    assert "Press Ctrl-C again" in job.stderr.readline()
    job.send_signal(signal.SIGINT)
    assert job.wait(30) == -signal.SIGINT
    assert hr.Checkpointer(run).steps() == [1]


def test_a_followed_step_that_has_expired_says_so(run):
    with hr.Checkpointer(run, keep=1) as ckpt:
        follower = hr.follow(run, timeout=0)
        assert next(follower, None) is None
        follower = hr.follow(run, timeout=0)
        ckpt.save(1, state_of(1)).wait()
        first = next(follower)
        ckpt.save(2, state_of(2))
    with pytest.raises(hr.DamageError, match=r"has been deleted.*retention"):
        first.load()
    assert [each.step for each in follower] == [2]


def test_damage_is_found_and_an_older_step_taken(run, objects, cli):
    save(run, [1, 2])
    data = bytearray(objects.get("step-2/model.safetensors").bytes())
    data[-1] ^= 1
    objects.put("step-2/model.safetensors", bytes(data))
    with pytest.warns(UserWarning, match="checksum"):
        assert resumed(run) == 1
    assert "tensor model.w" in cli("verify", run, status=1)
