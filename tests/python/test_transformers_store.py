"""The Trainer with its output directory in an object store."""

import os

import pytest
import transformers
from launch import launch
from test_transformers_subclasses import OwnLayout, Writer, attached, continued_by
from transformers_jobs import (
    _cheap_collections,  # noqa: F401 (a fixture)
    assert_same_weights,
    become_rank,
    lora_model,
    losses,
    tiny_model,
)

import headrace as hr
from headrace._base._paths import as_path

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    """The stock code makes a local folder that is named after the URL."""
    monkeypatch.chdir(tmp_path)


def names_in(url):
    return {each.name for each in as_path("folder", url).iterdir()}


@pytest.mark.parametrize(
    ("kind", "model"),
    [(Writer, tiny_model), (transformers.Trainer, lora_model), (OwnLayout, tiny_model)],
    ids=["a subclass's files", "adapters", "own layout"],
)
def test_a_run_resumes_from_the_store_and_loads_its_best(tmp_path, s3, kind, model):
    def job(run, scores, resume=None, **arguments):
        arguments |= {"eval_strategy": "steps", "save_total_limit": 1, "greater_is_better": False}
        arguments |= {"metric_for_best_model": "error", "lr_scheduler_type": "constant"}
        options = {"compute_metrics": lambda _: {"error": scores.pop(0)}}
        return attached(run, kind, resume, model=model(bool(resume)), options=options, **arguments)

    best = {"load_best_model_at_end": kind is not OwnLayout}
    whole = job(tmp_path / "whole", [2, 1, 3], **best)
    job(s3, [2, 1], max_steps=2)
    resumed = job(s3, [3], True, **best)
    assert losses(resumed) == losses(whole)
    assert_same_weights(resumed.model, whole.model)
    assert resumed.state.best_model_checkpoint == f"{s3}/checkpoint-2"
    assert {name for name in names_in(s3) if "checkpoint" in name} == {"checkpoint-2"}
    assert (kind is Writer) == ("after-0.pt" in names_in(f"{s3}/checkpoint-2"))
    assert not [each for each in (tmp_path / "s3:").rglob("*") if each.is_file()]


def test_what_would_stay_on_the_local_disk_is_refused(s3):
    with pytest.raises(hr.UsageError, match=r"cannot go to s3.*Continued\._save_checkpoint"):
        attached(s3, continued_by(os.listdir))
    with pytest.raises(hr.UsageError, match=r"cannot go to s3.*own _save_scaler"):
        attached(s3, type("Own", (transformers.Trainer,), {"_save_scaler": lambda *_: None}))
    with pytest.raises(hr.UsageError, match="save_model cannot write to s3"):
        attached(s3, transformers.Trainer, max_steps=1).save_model()


def machines_job(rank, size, folder, url):
    become_rank(rank, size)
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    (folder / f"machine {rank}").mkdir()
    os.chdir(folder / f"machine {rank}")
    kind = type("Declared", (Writer,), {"reads_checkpoints": False})
    arguments = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    whole = attached(url, kind, **arguments)
    assert {"before-1.txt", "after-1.pt", "own-rng-1.txt"} <= names_in(f"{url}/checkpoint-3")
    assert losses(attached(url, kind, f"{url}/checkpoint-2", **arguments)) == losses(whole)


def test_machines_that_share_only_the_store(tmp_path, s3):
    # A fork of this process could not use the store.
    launch(f"{__name__}:machines_job", 2, tmp_path, backend="gloo", url=s3)
