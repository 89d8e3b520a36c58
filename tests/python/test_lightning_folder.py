"""Links and steps, through kills, failures and copies."""

import shutil
import subprocess

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch
from lightning_jobs import BATCHES, Model, Stock, contents, fit, names, snapshot, steps
from support import assert_same, flip

import headrace as hr
from headrace.cli import main
from headrace.lightning import ModelCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def unnamed(run):
    linked = {(run / name).resolve() for name in names(run)}
    return sorted(step.name for step in run.glob("step-*") if step not in linked)


def killed_before_the_links(run):
    """Leaves the folder as a kill just after the first commit does."""
    fit(ModelCheckpoint(run, save_last=True))
    for name in names(run):
        (run / name).unlink()
    (run / ".headrace/relinking-step-2").touch()


def test_the_next_job_deletes_what_a_kill_left_with_no_name(run):
    killed_before_the_links(run)
    fit(ModelCheckpoint(run, save_last=True), epochs=2, resume="last")
    assert unnamed(run) == []
    assert [each.name for each in (run / ".headrace").iterdir()] == ["lock"]


@pytest.mark.parametrize("start", [".", "step-2"])
def test_a_step_with_no_name_stays_if_a_job_starts_from_it(run, start):
    killed_before_the_links(run)
    fit(ModelCheckpoint(run), epochs=2, resume=run / start)
    assert unnamed(run) == ["step-2"]


def test_a_copy_that_followed_the_links_trains_on(run, tmp_path):
    options = {"monitor": "score", "save_last": True}
    fit(ModelCheckpoint(run, **options))
    shutil.copytree(run.rename(tmp_path / "original"), run)
    trainer = fit(ModelCheckpoint(run, **options), epochs=2, resume="last")
    assert names(run) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert_same(contents(run / "last.ckpt"), snapshot(trainer))


def test_a_copy_with_no_links_or_only_links_does_not_start_afresh(run, tmp_path):
    fit(ModelCheckpoint(run, save_last=True))
    (links := tmp_path / "links").mkdir()
    for name in names(run):
        (run / name).rename(links / name)
    with pytest.raises(hr.UsageError, match="step-2 was saved as the last checkpoint"):
        fit(ModelCheckpoint(run, save_last=True), resume="last")
    for path in ("last", links / "last.ckpt"):
        with pytest.raises(hr.UsageError, match="a link to step-2, which is not there"):
            fit(ModelCheckpoint(links, save_last=True), resume=path)
    fit(ModelCheckpoint(run, save_last=True))
    assert unnamed(run) == ["step-2"]


def test_the_command_reads_a_run(run, tmp_path, capsys):
    fit(Stock(run, "stock"))
    trainer = fit(ModelCheckpoint(run, save_last=True))
    assert main(["ls", str(run)]) == main(["verify", str(run)]) == 0
    out = capsys.readouterr().out
    assert "step-2 (epoch=0-step=2.ckpt, last.ckpt)" in out
    assert "stock.ckpt [foreign]" in out
    assert "stock.ckpt: whole" in out
    assert main(["export", str(run / "last.ckpt"), str(tmp_path / "out"), "--prefix", "net"]) == 0
    weights = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(weights, dict(trainer.model.net.state_dict()), rtol=0, atol=0)


def test_a_failed_save_is_raised_and_the_older_checkpoint_stays(run, monkeypatch):
    fit(ModelCheckpoint(run, save_last=True))
    before = names(run)
    save = hr.Checkpointer._save

    def save_onto_a_file(self, step, *arguments):
        self.path(step).touch()  # the commit cannot rename a folder over it
        return save(self, step, *arguments)

    monkeypatch.setattr(hr.Checkpointer, "_save", save_onto_a_file)
    with pytest.raises(hr.StorageError, match="step-4"):
        fit(ModelCheckpoint(run, save_last=True), epochs=2, resume="last")
    assert names(run) == before
    assert hr.lightning.load(run / "last.ckpt")["global_step"] == 2


def test_callbacks_share_a_folder_also_with_a_stock_one(run):
    fit(
        ModelCheckpoint(run, "best", monitor="score"),
        ModelCheckpoint(run, "weights", every_n_epochs=2, save_weights_only=True),
        Stock(run, "newest-{epoch}", save_last="link"),
        epochs=3,
    )
    saved = {name: hr.lightning.load(run / name) for name in names(run)}
    assert {name: (each["epoch"], "callbacks" in each) for name, each in saved.items()} == {
        "best.ckpt": (1, True),
        "weights.ckpt": (1, False),
        "newest-epoch=2.ckpt": (2, True),
        "last.ckpt": (2, True),
    }
    assert len(steps(run)) == 3


def test_steps_that_a_user_saved_or_linked_are_never_deleted(tmp_path, run):
    with hr.Checkpointer(run) as own:
        own.save(2, {"mine": 1})
    trainer = fit(ModelCheckpoint(run, save_top_k=0))
    trainer.save_checkpoint(run / "a.ckpt")
    (run / "kept").symlink_to((run / "a.ckpt").readlink())
    trainer.save_checkpoint(run / "a.ckpt")
    (tmp_path / "b").mkdir()
    (run / "a.ckpt").unlink()
    (tmp_path / "b/b.ckpt").symlink_to(run / "step-4")
    trainer.save_checkpoint(tmp_path / "b/b.ckpt")
    assert steps(run) == [2, 3, 4]
    assert own.load(2) == {"mine": 1}


def test_moved_runs_and_copied_checkpoints_open_and_damage_is_found(tmp_path, run):
    wanted = snapshot(fit(ModelCheckpoint(run, save_last=True)))
    moved = run.rename(tmp_path / "moved é")
    copied = shutil.copytree(moved / "last.ckpt", tmp_path / "copy.ckpt")
    for path in (moved, moved / "last.ckpt", moved / "step-2", copied):
        assert_same(contents(path), wanted)
    flip(moved / "last.ckpt/model.safetensors", -1)
    with pytest.raises(hr.DamageError, match=r"model\.safetensors"):
        fit(ModelCheckpoint(moved), resume="last")


def test_a_stock_save_replaces_one_of_our_names(run):
    fit(ModelCheckpoint(run, save_last=True))
    stock = fit(epochs=3, enable_checkpointing=False)
    stock.save_checkpoint(run / "last.ckpt")
    assert torch.load(run / "last.ckpt", weights_only=False)["global_step"] == 3 * BATCHES
    assert fit(ModelCheckpoint(run), epochs=3, resume="last").ckpt_path == str(run / "last.ckpt")
    with pytest.raises(hr.UsageError, match="this stock save cannot replace"):
        stock.save_checkpoint(run / f"step-{BATCHES}")


def test_a_stock_save_of_a_process_without_headrace_is_found(run):
    fit(ModelCheckpoint(run, save_last=True))
    plugin = pl.plugins.TorchCheckpointIO()
    plugin.save_checkpoint.__wrapped__(plugin, {"global_step": 9}, run / "last.ckpt")
    with pytest.raises(hr.UsageError, match="stock Lightning has saved to a name") as raised:
        fit(ModelCheckpoint(run), resume="last")
    command = str(raised.value).split("`")[1].replace("NAME", str(run / "last.ckpt"))
    subprocess.run(command.split(), check=True)
    assert hr.lightning.load(run / "last.ckpt") == {"global_step": 9}


def test_an_incremental_job_links_to_its_frozen_weights(run):
    model = Model()
    model.frozen = torch.nn.Linear(1024, 1024).requires_grad_(False)
    callback = ModelCheckpoint(run, save_top_k=-1, save_last=True, incremental=True)
    trainer = fit(callback, model=model, epochs=4)
    largest = max((run / "last.ckpt").iterdir(), key=lambda file: file.stat().st_size)
    assert largest.stat().st_nlink > 1
    assert_same(contents(run / "last.ckpt"), snapshot(trainer))
