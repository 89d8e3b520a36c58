"""Reading a run while a job writes it."""

import gc
import os
import re
import resource
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import headrace as hr


def policy(value):
    return {"model": {"w": torch.full((300,), float(value))}}


def value_of(checkpoint):
    return checkpoint.tensor("model", "w")[0].item()


def steps_held(run):
    """Gives the steps of which this process has a file open. Retention may be renaming them."""
    names = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return {int(re.findall(r"step-(\d+)", name)[-1]) for name in names if f"{run}/" in name}


@pytest.fixture
def _no_collections():
    """Space has to come back without the help of the cycle collector."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder) / "policy"


@pytest.mark.usefixtures("_no_collections")
def test_inference_takes_each_policy_of_a_training_process(spawn, in_memory):
    policies = hr.follow(in_memory, timeout=100)  # The folder is not there yet.
    writer = spawn(
        """
        import torch
        model = torch.nn.Linear(200, 200)
        with hr.Checkpointer(sys.argv[2], keep=1) as ckpt:
            for step in range(1, 201):
                with torch.no_grad():
                    model.weight.fill_(step)
                    model.bias.fill_(-step)
                ckpt.save(step, {"model": model}, metrics={"reward": step / 2})
                while step % 50 == 0 and not os.path.exists(f"{sys.argv[2]}/took {step}"):
                    time.sleep(0.001)
        """,
        in_memory,
    )
    server, taken = torch.nn.Linear(200, 200, dtype=torch.bfloat16), []
    for checkpoint in policies:
        step = checkpoint.restore({"model": server}, cast=True)
        assert server.weight.eq(step).all() and server.bias.eq(-step).all()  # noqa: PT018
        assert checkpoint.metrics == {"reward": step / 2}
        assert steps_held(in_memory) == {step}
        taken.append(step)
        (in_memory / f"took {step}").touch()
        if step == 200:
            break
    assert taken == sorted({*taken, 50, 100, 150, 200})
    assert writer.wait(100) == 0
    del checkpoint
    assert not steps_held(in_memory)


def test_it_yields_only_the_newest_and_ends_after_the_timeout(run, ckpt):
    assert list(hr.follow(run, timeout=0.01)) == []
    for step in (1, 2):
        ckpt.save(step, policy(step)).wait()
    assert [each.step for each in hr.follow(run, timeout=0)] == [2]


def test_rollbacks_replaced_steps_and_new_runs_are_newer_but_a_removal_is_not(run):
    steps = hr.follow(run, timeout=0)
    with hr.Checkpointer(run) as ckpt:
        for step, value, resumed in [(1, 1, None), (5, 2, None), (5, 3, None), (2, 4, 1)]:
            if resumed:
                ckpt.restore(policy(0), step=resumed)
            ckpt.save(step, policy(value)).wait()
            assert (found := next(steps)).step == step
            assert value_of(found) == value
    shutil.rmtree(run)
    with hr.Checkpointer(run) as ckpt:
        for step in (0, 1):
            ckpt.save(step, policy(step)).wait()
            assert next(steps).step == step
        ckpt.remove(1)
    assert list(steps) == []


def test_an_abandoned_step_is_not_the_newest(run, ckpt):
    for step in (1, 5):
        ckpt.save(step, policy(step))
    ckpt.restore(policy(0), step=1)
    ckpt.save(2, policy(2))
    ckpt.remove(2)
    assert [each.step for each in hr.follow(run, timeout=0)] == [1]


@pytest.mark.usefixtures("_no_collections")
def test_a_step_of_more_files_than_the_process_may_open_outlives_retention(run):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(1, policy(1), files={f"{i}.txt": "x" for i in range(80)}).wait()
        in_use = len(list(Path("/proc/self/fd").iterdir()))
        resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 50, limits[1]))
        try:
            first = next(hr.follow(run))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        ckpt.save(2, policy(2))
    assert not first.path.exists()
    assert value_of(first) == 1


def test_a_step_that_is_still_being_copied_is_yielded_once_it_is_whole(run, out):
    with hr.Checkpointer(out) as ckpt:
        for step in (1, 2):
            ckpt.save(step, policy(step))
    shutil.copytree(out, run)
    os.truncate(run / "step-2/model.safetensors", 4200)
    steps = hr.follow(run, timeout=0)
    with pytest.warns(UserWarning, match="skips .*step-2 "):
        assert next(steps).step == 1
    shutil.copy(out / "step-2/model.safetensors", run / "step-2")
    assert value_of(next(steps)) == 2


def test_a_run_of_torch_save_is_not_awaited_in_silence(run):
    run.mkdir()
    torch.save(policy(1), run / "step-1.pt")
    with pytest.warns(UserWarning, match=r"step-1\.pt; read those with hr\.open"):
        assert list(hr.follow(run, timeout=0)) == []


def test_what_is_no_run_is_refused_at_the_call(ckpt):
    folder = ckpt.save(1, policy(1)).result()
    for path in (folder, folder / "model.safetensors"):
        with pytest.raises(hr.UsageError, match="not a run's directory"):
            hr.follow(path)
    with pytest.raises(hr.UsageError, match="timeout"):
        hr.follow(folder.parent, timeout=-1)
