"""Saves to a real MinIO. tests/checkpoint/object_storage_test.cpp has a fault at each request."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import launch
from stores import folders, keys, resumed, save, state_of
from support import assert_same

import headrace as hr

HEAD = ".headrace/head"


@pytest.fixture
def run(s3):
    return s3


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


def test_another_checkpointer_pins_and_unpins(run):
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(1, state_of(1)).wait()
        (other := hr.Checkpointer(run)).pin(1)
        ckpt.save(2, state_of(2)).wait()
        assert other.steps() == [1, 2]
        other.unpin(1)
        ckpt.save(3, state_of(3)).wait()
        assert other.steps() == [3]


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
