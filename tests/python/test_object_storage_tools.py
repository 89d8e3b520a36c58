"""A run on MinIO beside other tools: their downloads, uploads and copies, and the command."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from stores import folders, keys, kill_before_the_manifest, resumed, save, state_of, upload
from support import assert_same

import headrace as hr


@pytest.fixture
def run(s3):
    return s3


def download(objects, target, prefix=""):
    for key in keys(objects):
        if key.startswith(prefix):
            (file := target / key.removeprefix(prefix)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(objects.get(key).bytes())
    return target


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


@pytest.mark.parametrize("shard_size", ["5GB", "1KB"])
def test_no_part_of_an_export_opens_as_the_whole(run, objects, proxy, cli, tmp_path, shard_size):
    state = {"model": {name: torch.randn(200) for name in "abc"}}
    with hr.Checkpointer(tmp_path / "local") as ckpt:
        ckpt.save(1, state, files=dict.fromkeys(["config.json", "vocab.txt"], "{}"))
    cli("export", tmp_path / "local", run, "--max-shard-size", shard_size)
    assert_same(hr.open(run).load(), state)
    _lock, *written = [r.path.rpartition("/")[2] for r in proxy.requests if r.method == "PUT"]
    assert sorted(written) == keys(objects)
    for name in reversed(written):
        objects.delete(name)
        with pytest.raises((hr.DamageError, hr.UsageError)):
            hr.open(run)


@pytest.mark.parametrize(("stalled", "winner"), [(1, 2), (2, 1), (4, 1)])
def test_of_two_exports_to_one_url_one_is_refused(
    run, objects, proxy, cli, tmp_path, stalled, winner
):
    """The export of step 2 runs from start to end during one write of that of step 1."""
    states = {step: {"model": {name: torch.randn(200) for name in "abc"}} for step in (1, 2)}
    with hr.Checkpointer(tmp_path) as ckpt:
        for step, state in states.items():
            ckpt.save(step, state)
    writes, reached = [], threading.Event()

    def stall(request):
        if request.method == "PUT":
            writes.append(request)
            if len(writes) == stalled:
                reached.set()
                return "stall"
        return None

    proxy.choose, proxy.stall = stall, 100
    words = ["export", str(tmp_path), run, "--max-shard-size", "1KB", "--step"]
    with subprocess.Popen([sys.executable, "-m", "headrace", *words, "1"]) as first:
        try:
            assert reached.wait(100)
            cli(*words, 2, status=0 if winner == 2 else 2)
        finally:
            proxy.released.set()
    assert first.returncode == (0 if winner == 1 else 2)
    assert_same(hr.open(run).load(), states[winner])
    assert ".headrace-export" not in keys(objects)


def test_an_export_tells_its_own_lock_from_a_rivals(run, objects, proxy, cli, tmp_path):
    save(tmp_path, [1])

    def lose_the_first_reply(request):
        is_first = not any(each.method == "PUT" for each in proxy.requests)
        return "lost reply" if request.method == "PUT" and is_first else None

    proxy.choose = lose_the_first_reply
    cli("export", tmp_path, f"{run}/a")
    assert proxy.faults == 1

    def lock_first(request):
        if request.method == "PUT":
            objects.put("b/.headrace-export", b"a rival's token")

    proxy.choose = lock_first
    for _ in ("as it takes the lock", "before it starts"):
        assert "another export is writing" in cli("export", tmp_path, f"{run}/b", status=2)
    exported = ["a/model.safetensors", "a/model.safetensors.index.json"]
    assert keys(objects) == [*exported, "b/.headrace-export"]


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
