"""Saves to a real MinIO. tests/checkpoint/object_storage_test.cpp has a fault at each request."""

import contextlib
import errno
import itertools
import json
import os
import signal
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from launch import launch
from safetensors.torch import load_file, save_file
from support import assert_same

import headrace as hr

HEAD = ".headrace/head"


@pytest.fixture
def run(s3):
    return s3


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setenv("HEADRACE_STORE_TIMEOUT", "0.2")


def state_of(step, size=1000):
    return {"model": {"w": torch.arange(size) + step}, "step": step}


def save(run, steps, **options):
    with hr.Checkpointer(run, **options) as ckpt:
        ckpt.restore(state_of(0))
        for step in steps:
            ckpt.save(step, state_of(step))


def resumed(run):
    state = state_of(-1)
    step = hr.Checkpointer(run).restore(state)
    assert_same(state, state_of(step))
    return step


def keys(objects):
    return sorted(each["path"] for each in objects.list().collect())


def folders(objects):
    return sorted({key.partition("/")[0] for key in keys(objects)} - {".headrace"})


def download(objects, target, prefix=""):
    for key in keys(objects):
        if key.startswith(prefix):
            (file := target / key.removeprefix(prefix)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(objects.get(key).bytes())
    return target


def upload(source, objects):
    for file in filter(Path.is_file, source.rglob("*")):
        objects.put(str(file.relative_to(source)), file.read_bytes())


def test_steps_lie_under_their_own_names_and_expire(run, objects):
    with hr.Checkpointer(run, keep=2) as ckpt:
        assert ckpt.restore(state_of(0)) is None
        tasks = [ckpt.save(step, state_of(step), {"loss": step}) for step in (1, 2, 3)]
        assert str(tasks[-1].result()) == os.fspath(ckpt.path(3)) == f"{run}/step-3"
    assert ckpt.metrics() == {2: {"loss": 2}, 3: {"loss": 3}}
    files = [f"step-{n}/{name}" for n in (2, 3) for name in ("manifest.json", "model.safetensors")]
    assert keys(objects) == [HEAD, *files]
    assert resumed(run) == 3
    assert_same(hr.open(ckpt.path(2)).load(), state_of(2))


@pytest.mark.parametrize("budget", [1 << 20, 20 << 20])
def test_files_of_many_parts_stream_within_any_budget(run, budget):
    # The arrays are copied at the call, and odd sizes put some of them at the end of their files.
    model = torch.nn.Linear(2500, 2500)
    state = {"model": model, "a": {"x": np.arange(2_500_001, dtype="f4"), "y": np.ones(3, "u1")}}
    with hr.Checkpointer(run, memory_budget=budget) as ckpt:
        ckpt.save(1, state)
    assert_same(ckpt.load(), {"model": model.state_dict(), "a": state["a"]})


@pytest.mark.parametrize("spelling", ["S3://{}/", "s3a://{}//.", "s3:/{}", "s3://{}/x/.."])
def test_urls_as_people_type_them(run, spelling):
    run += "/lr=1e-3 [50%] é#1"
    save(spelling.format(run.removeprefix("s3://")), [1])
    assert resumed(Path(run)) == 1
    assert str(hr.open(run).path) == f"{run}/step-1"


@pytest.mark.parametrize(
    "url",
    ["s3://key:hun/ter2@runs/a", "az://runs/a?sig=hunter2", "https://x/a?sig=hunter2", "s3://"],
)
def test_a_url_with_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(hr.UsageError) as refusal:
        hr.Checkpointer(url)
    assert "ter2" not in str(refusal.value)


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


def test_a_profile_gives_the_keys_and_the_endpoint(run, tmp_path, monkeypatch):
    names = ["aws_access_key_id", "aws_secret_access_key", "endpoint_url"]
    values = [os.environ["AWS_" + name.removeprefix("aws_").upper()] for name in names]
    lines = [f"{name} = {value}" for name, value in zip(names, values, strict=True)]
    (tmp_path / "config").write_text("\n".join(["[profile lab]", *lines]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    from headrace._base import _object_client

    # The variables stay, so that no mistake can reach another host, and only the choice is tested.
    options = _object_client._s3_options({"AWS_PROFILE": "lab"})
    found = options["credential_provider"]()
    assert [found["access_key_id"], found["secret_access_key"], options["endpoint"]] == values
    assert _object_client.obstore.store.from_url(run, **options).list().collect() == []


def test_a_downloaded_step_or_run_opens(run, objects, tmp_path):
    save(run, [1, 2])
    save(run, [2])  # The objects of a step that replaces another need a prefix of their own.
    first, second = folders(objects)
    assert second.startswith("step-2.upload-")
    assert hr.open(f"{run}/{second}").step == 2
    step = download(objects, tmp_path / "step", f"{first}/")
    assert_same(load_file(step / "model.safetensors"), state_of(1)["model"])
    assert hr.open(step).step == 1
    local = download(objects, tmp_path / "run")
    assert resumed(local) == hr.open(local).step == 2
    save(local, [3], keep=2)
    assert sorted(each.name for each in local.glob("step*")) == ["step-2", "step-3"]


def test_an_uploaded_run_goes_on_with_its_pins_and_the_users_files(run, objects, tmp_path):
    save(tmp_path, [1, 2, 3])
    hr.Checkpointer(tmp_path).pin(1)
    (tmp_path / "step-2/notes.txt").write_text("mine")
    upload(tmp_path, objects)
    assert resumed(run) == 3
    save(run, [4], keep=1)
    assert hr.Checkpointer(run).steps() == [1, 4]
    assert [key for key in keys(objects) if key.startswith(("step-2", "step-3"))] == [
        "step-2/notes.txt"
    ]


def test_another_checkpointer_pins_and_unpins(run):
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(1, state_of(1)).wait()
        (other := hr.Checkpointer(run)).pin(1)
        ckpt.save(2, state_of(2)).wait()
        assert other.steps() == [1, 2]
        other.unpin(1)
        ckpt.save(3, state_of(3)).wait()
        assert other.steps() == [3]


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


def kill_before_the_manifest(spawn, proxy, step):
    def choose(request):
        if request.method == "PUT" and request.path.endswith("manifest.json"):
            job.kill()
            return "lost request"
        return None

    proxy.choose = choose
    job = spawn(f"hr.Checkpointer(RUN).save({step}, {{'w': np.ones(3)}}).wait()")
    assert job.wait() == -signal.SIGKILL
    proxy.choose = lambda _: None


def test_the_next_writer_collects_a_killed_attempt(run, objects, proxy, spawn):
    save(run, [1])
    kill_before_the_manifest(spawn, proxy, 2)
    assert folders(objects) == ["step-1", "step-2"]
    assert resumed(run) == 1
    objects.put("step-2/notes.txt", b"mine")
    save(run, [2, 3], keep=1)
    assert [key for key in keys(objects) if key.startswith("step-2")] == ["step-2/notes.txt"]
    assert resumed(run) == 3


def test_a_step_that_a_user_uploads_over_a_killed_attempt_stays(
    run, objects, proxy, spawn, tmp_path
):
    kill_before_the_manifest(spawn, proxy, 2)
    save(tmp_path / "local", [2])
    upload(tmp_path / "local", objects)
    assert resumed(run) == 2
    save(run, [3])
    assert hr.Checkpointer(run).steps() == [2, 3]


def contents(objects, prefix):
    return {key: objects.get(key).bytes() for key in keys(objects) if key.startswith(prefix)}


@pytest.mark.parametrize("order", [sorted, reversed], ids=["manifest first", "manifest last"])
@pytest.mark.filterwarnings("error")
def test_a_step_that_is_being_copied_back_is_hidden_until_it_is_whole(run, objects, order):
    """A late upload of the deleted step looks just the same."""
    save(run, [1])
    names = [key.removeprefix("step-1/") for key in contents(objects, "step-1/")]
    for name in names:
        objects.copy(f"step-1/{name}", f".backup/{name}")
    save(run, [2], keep=1)
    for step, name in enumerate(order(names), 3):
        assert 1 not in hr.Checkpointer(run).steps()
        objects.copy(f".backup/{name}", f"step-1/{name}")
        save(run, [step])
    assert hr.Checkpointer(run).steps() == [1, 2, 3, 4]
    assert_same(hr.open(f"{run}/step-1").load(), state_of(1))


def test_another_runs_step_that_is_copied_over_a_killed_attempt_stays(run, objects, proxy, spawn):
    save(f"{run}/.other", [2])
    save(run, [1])
    kill_before_the_manifest(spawn, proxy, 2)
    objects.copy(".other/step-2/model.safetensors", "step-2/model.safetensors")
    save(run, [3])
    objects.copy(".other/step-2/manifest.json", "step-2/manifest.json")
    save(run, [4])
    assert_same(hr.open(run, step=2).load(), state_of(2))


def test_a_step_that_a_user_uploads_again_stays(run, objects):
    save(run, [1])
    files = contents(objects, "step-1/")
    save(run, [2], keep=1)
    for key, content in files.items():
        objects.put(key, content)
    save(run, [3])
    assert hr.Checkpointer(run).steps() == [1, 2, 3]
    assert_same(hr.open(f"{run}/step-1").load(), state_of(1))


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


def test_the_clients_threads_leave_a_core_to_the_computation(spawn):
    job = spawn(
        "import os, pathlib\n"
        "hr.Checkpointer(RUN).steps()\n"
        "threads = pathlib.Path('/proc/self/task').glob('*/comm')\n"
        "ids = [int(each.parent.name) for each in threads if 'tokio' in each.read_text()]\n"
        "assert {os.sched_getscheduler(each) for each in ids} == {os.SCHED_BATCH}\n"
        "assert len(ids) < max(len(os.sched_getaffinity(0)), 2)\n"
        "assert os.sched_getscheduler(0) != os.SCHED_BATCH\n"
        "assert 'TOKIO_WORKER_THREADS' not in os.environ"
    )
    assert job.wait() == 0


def test_a_later_save_makes_no_request_within_its_call(run, proxy):
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(1, state_of(1))
        ckpt.wait()
        proxy.stall, proxy.choose = 1000, lambda _: "stall"
        task = ckpt.save(2, state_of(2))
        assert not task.done()
        proxy.released.set()


def test_a_save_finishes_at_exit_or_when_its_checkpointer_is_dropped(run, script, objects):
    code = """
        hr.Checkpointer(RUN).save(1, {"w": np.ones(3_000_000)})
        ckpt = hr.Checkpointer(RUN)
        ckpt.restore({"w": np.ones(3_000_000)})
        ckpt.save(2, {"w": np.ones(3_000_000)})
        if os.fork() == 0:
            try:
                hr.open(RUN)
            except hr.Error as error:
                print(error)
            sys.exit()
        os.wait()
        """
    assert '"spawn"' in script(code)
    assert hr.Checkpointer(run).steps() == [1, 2]
    assert json.loads(bytes(objects.get(HEAD).bytes()))["writer"] is None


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


@pytest.mark.parametrize("shard_size", ["5GB", "1KB"])
def test_no_part_of_an_export_opens_as_the_whole(run, objects, proxy, cli, tmp_path, shard_size):
    state = {"model": {name: torch.randn(200) for name in "abc"}}
    with hr.Checkpointer(tmp_path / "local") as ckpt:
        ckpt.save(1, state, files=dict.fromkeys(["config.json", "vocab.txt"], "{}"))
    cli("export", tmp_path / "local", run, "--max-shard-size", shard_size)
    assert_same(hr.open(run).load(), state)
    written = [each.path.rpartition("/")[2] for each in proxy.requests if each.method == "PUT"]
    assert sorted(written) == keys(objects)
    for name in reversed(written):
        objects.delete(name)
        with pytest.raises((hr.DamageError, hr.UsageError)):
            hr.open(run)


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


def test_every_command_takes_a_url(run, objects, cli, out):
    with hr.Checkpointer(f"{run}/a") as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_of(step), files={"config.json": "{}"})
        ckpt.pin(1)
    listed = cli("ls", run, "--json")["checkpoints"]
    paths = [f"{run}/a/step-1", f"{run}/a/step-2"]
    assert [(each["path"], each["pinned"]) for each in listed] == [
        *zip(paths, [True, False], strict=True)
    ]
    assert all(each["bytes"] > 8000 for each in listed)
    assert paths[1] in cli("show", f"{run}/a")
    assert cli("verify", run).count("whole") == 2
    assert "model" in cli("diff", *paths)
    cli("export", f"{run}/a", out)
    assert_same(load_file(out / "model.safetensors"), state_of(2)["model"])
    cli("export", paths[0], f"{run}/exported")
    assert_same(hr.open(f"{run}/exported").load(), {"model": state_of(1)["model"]})
    cli("export", paths[0], f"{run}/exported", status=2)
    assert "one every" in cli("doctor", run, "--size", "1MB")
    assert folders(objects) == ["a", "exported"]
    assert "does not exist" in cli("ls", f"{run}/b", status=3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_other_tools_checkpoints_open(run, objects, tmp_path, cli):
    weights = {"a.w": torch.randn(300, 100), "b.w": torch.randn(300, 100)}
    torch.save(weights, tmp_path / "model.pt")
    torch.save(weights, tmp_path / "old-model.pt", _use_new_zipfile_serialization=False)
    save_file(weights, tmp_path / "weights.safetensors")
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "step-7")
    upload(tmp_path, objects)
    for each in tmp_path.iterdir():
        assert_same(hr.open(f"{run}/{each.name}").load(), {"model": weights})
    assert cli("ls", run).count("[foreign]") == 4
    with pytest.raises(hr.UsageError, match="not a first run"):
        hr.Checkpointer(run).restore({})
    opened = hr.open(f"{run}/weights.safetensors")
    objects.put("weights.safetensors", bytes(300_000))
    with pytest.raises(hr.DamageError, match="replaced"):
        opened.load()


def save_and_restore_on_ranks(rank, size, run):
    state = {"shared": torch.arange(3_000_000.0), "own": torch.full((3_000_000,), rank + size)}
    with hr.Checkpointer(run, keep=1, memory_budget=8 << 20) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state, files={"config.json": "{}"})
    fresh = {name: torch.zeros_like(each) for name, each in state.items()}
    assert hr.Checkpointer(run).restore(fresh) == 2
    assert_same(fresh, state)


def test_several_ranks(run, objects, tmp_path):
    launch(f"{__name__}:save_and_restore_on_ranks", 3, tmp_path, run=run)
    assert folders(objects) == ["step-2"]
