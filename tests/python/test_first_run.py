"""`restore` gives None only where nothing suggests an earlier run."""

import os
import shutil
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from commands import contents, save

import headrace as hr

WEIGHTS = {"w": torch.ones(2)}


def restore(run, **options):
    return hr.Checkpointer(run, **options).restore({})


def torch_file(name):
    def write(run):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(WEIGHTS, run / name)

    return write


def dcp_folder(name):
    def write(run):
        with warnings.catch_warnings(action="ignore"):
            dcp.save(WEIGHTS, checkpoint_id=run / name)

    return write


def with_a_manifest_of_its_own(run):
    (run / "step-100").mkdir(parents=True)
    (run / "step-100/manifest.json").write_text('{"shards": 1}')
    safetensors.torch.save_file(WEIGHTS, run / "step-100/model.safetensors")


FOREIGN = {
    "step-100.pt": torch_file("step-100.pt"),
    "weights": torch_file("weights/last.pt"),
    "checkpoint_100": torch_file("checkpoint_100"),
    "checkpoints": torch_file("checkpoints/step_100"),
    "LAST.CKPT": torch_file("LAST.CKPT"),
    "pytorch_model.bin": torch_file("pytorch_model.bin"),
    "checkpoint-100": torch_file("checkpoint-100/optimizer.pt"),
    "iter_0000100": torch_file("iter_0000100/mp_rank_00/model_optim_rng.pt"),
    "lightning_logs": torch_file("lightning_logs/version_0/checkpoints/epoch=1.ckpt"),
    "step-100": dcp_folder("step-100"),
    "mine": dcp_folder("mine"),
    ".metadata": dcp_folder("."),
    "step-100 ": with_a_manifest_of_its_own,
}


@pytest.fixture(autouse=True)
def _no_other_warnings():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


@pytest.mark.parametrize("name", FOREIGN)
def test_another_tools_checkpoint_is_named_and_never_touched(run, name):
    FOREIGN[name](run)
    before = {path: time for path, time in contents(run).items() if path != run}
    with pytest.raises(hr.UsageError, match=rf"(?s){name.strip()} looks like .*overwrite=True"):
        restore(run)
    assert restore(run, overwrite=True) is None
    if name.strip() == "step-100":
        with pytest.raises(hr.UsageError, match="holds another tool's checkpoint"):
            save(run, 100)
    save(run, 101)
    assert restore(run) == 101
    assert before.items() <= contents(run).items()


def test_logs_and_configurations_are_no_sign_of_a_run(run):
    for name in (
        "train.log",
        "step-5.log",
        "config.yaml",
        "manifest.json",
        "training_args.bin",
        "samples/step-100/0.png",
        "data/train.pt",
        "vocab.pt",
        "tensorboard/events.out.tfevents.1",
        ".headrace/saving-step-0-1/model.safetensors",
    ):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("{}")
    (run / "latest.log").symlink_to("gone.log")
    (run / "checkpoints").mkdir()
    os.mkfifo(run / "step")
    assert restore(run) is None


def dangle(step):
    shutil.rmtree(step)
    step.symlink_to("/nowhere/step")


def empty(step):
    shutil.rmtree(step)
    step.mkdir()


def cut_the_copy(step):
    (step / "manifest.json").unlink()
    os.truncate(step / "model.safetensors", 0)


def leave_a_config(step):
    empty(step)
    (step / "config.json").write_text("{}")


LOST = {
    "which is not there": dangle,
    "is empty": empty,
    "has no manifest.json": cut_the_copy,
    "cut short": leave_a_config,
}


@pytest.mark.parametrize("words", LOST)
def test_a_step_that_is_lost_is_reported_and_can_be_saved_again(run, cli, words):
    LOST[words](save(run, 6, 7))
    assert words in cli("verify", run, status=1)
    assert words in cli("ls", run, status=1)
    with hr.Checkpointer(run) as ckpt:
        with pytest.warns(UserWarning, match=rf"(?s)took step 6.*step-7 .*{words}"):
            assert ckpt.restore({}) == 6
        ckpt.remove(6)
        with pytest.raises(hr.Error, match=rf"(?s)not a first run.*step-7 .*{words}"):
            restore(run)
        assert words in cli("verify", run, status=1)
        with pytest.warns(UserWarning, match=words):
            assert restore(run, overwrite=True) is None
        if LOST[words] is dangle:
            ckpt.path(7).unlink()
        ckpt.save(7, {})
    assert restore(run) == 7


@pytest.mark.parametrize("name", ["step-0007", "step-7.bak", "step_7", "best"])
def test_a_renamed_step_is_reported_with_advice_that_works(run, cli, name):
    save(run, 6, 7).rename(run / name)
    with pytest.warns(UserWarning, match=f"{name} is a headrace checkpoint"):
        assert restore(run) == 6
    assert ("restore skips" in cli("verify", run)) == (name != "best")
    shutil.rmtree(run / "step-6")
    with pytest.raises(hr.UsageError, match=f"{name} is a headrace .*; rename it to step-7"):
        restore(run)
    (run / name).rename(run / "step-7")
    assert restore(run) == 7


def test_a_trainers_folder_and_the_parent_of_a_run_are_told_apart(run):
    save(run / "gpt2", 7, files={"trainer_state.json": "{}"})
    with pytest.raises(
        hr.UsageError, match=r"gpt2 holds headrace checkpoints; .* pass that folder"
    ):
        restore(run)
    (run / "gpt2/step-7").rename(run / "gpt2/checkpoint-7")
    with pytest.raises(hr.UsageError, match=r"resume it with hr\.transformers\.Trainer"):
        restore(run / "gpt2")


@pytest.mark.parametrize("below", ["", "project/run"])
def test_a_link_to_an_absent_mount_is_no_first_run(run, tmp_path, below):
    run.symlink_to(tmp_path / "unmounted/scratch")
    for call in (restore, lambda path: restore(path, overwrite=True), lambda path: save(path, 1)):
        with pytest.raises(hr.StorageError, match="unmounted/scratch, which is not there"):
            call(run / below)
    assert not (tmp_path / "unmounted").exists()


@pytest.mark.parametrize(
    "url", [Path("hdfs://cluster") / "run", Path("gs://bucket/run").absolute()]
)
def test_a_url_that_went_through_path_is_not_a_local_folder(url):
    with pytest.raises(hr.UsageError, match="is a URL"):
        hr.Checkpointer(url)
    assert hr.Checkpointer("runs/12:30:00/lr:/x").steps() == []


def test_restore_warns_of_a_lock_that_another_process_holds(run, spawn):
    holder = spawn(
        """
        ckpt = hr.Checkpointer(RUN)
        ckpt.save(1, {}).wait()
        print()
        time.sleep(100)
        """
    )
    holder.stdout.readline()
    with hr.Checkpointer(run) as ckpt:
        assert ckpt.load() == {}
        with pytest.warns(UserWarning, match="another writer holds"):
            assert ckpt.restore({}) == 1
        holder.kill()
        holder.wait()
        assert restore(run) == 1
        save(run, 2)  # so the restore has not kept the lock
