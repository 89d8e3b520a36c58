"""The `headrace` command, called in this process unless the process is what is tested."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import CHUNK, FIXTURES, HEADER, SHARDED, contents, exported, listed, save
from support import HAS_GUARDS, flip

import headrace as hr
from headrace import _native


def test_ls_gives_commit_order_sizes_and_metrics(cli, run):
    folder = save(run, 10, 9, metrics={"loss": 0.25, "odd": float("nan")})
    first, last = cli("ls", run, "--json")["checkpoints"]
    assert (first["step"], last["step"], last["ranks"]) == (10, 9, 1)
    assert last["metrics"] == {"loss": 0.25, "odd": "nan"}
    assert last["bytes"] == sum(each.stat().st_size for each in folder.iterdir())
    assert "loss=0.25 odd=nan" in cli("ls", run)
    assert cli("show", run, "--json")["step"] == 9
    assert cli("show", run, "--json", "--step", 10)["step"] == 10


def test_ls_goes_by_content_two_levels_down_and_lists_none_twice(cli, tmp_path):
    step, root = save(tmp_path / "run", 1), tmp_path / "all"
    wanted = ["checkpoint-7", "a/epoch=1.ckpt", "b/step-1", "c/step-1.replaced"]
    for name in [*wanted, "b/step-1.replaced", "b/.headrace/saving-step-2", "d/too/deep"]:
        shutil.copytree(step, root / name)
    (root / "a/a-link.ckpt").symlink_to("epoch=1.ckpt")
    (root / "0-latest").symlink_to("b")
    (root / "loop").symlink_to("loop")
    (root / "d/manifest.json").write_text('{"name": "of another program"}')
    cli("export", step, root / "exported")
    assert listed(cli, root) == wanted
    assert "a/epoch=1.ckpt (a-link.ckpt)" in cli("ls", root)
    assert "several folders" in cli("show", root, status=2)


def test_what_cannot_be_read_is_named(cli, run, out):
    (run / "checkpoint-20").mkdir(parents=True)
    (run / "checkpoint-20/trainer_state.json").touch()
    (run / "gone.ckpt").symlink_to("step-9")
    assert "cannot read: checkpoint-20" in cli("ls", run, status=3)
    assert "from a stock trainer" in cli("show", run / "checkpoint-20", status=3)
    assert "a link to step-9, which does not" in cli("show", run / "gone.ckpt", status=3)
    ours = save(run, 10, files={"trainer_state.json": "{}"}).rename(run / "checkpoint-10")
    for words in (["ls", run], ["verify", run], ["export", run, out]):
        assert "cannot read: checkpoint-20\n" in cli(*words)
    assert "warning" not in cli("ls", ours) + cli("show", run, "--step", 10)


@pytest.mark.parametrize(
    "typed", ["mon été", "./mon été/", "~/mon été/step-4/", "link", "copy", "copy/manifest.json"]
)
def test_paths_as_people_type_them(cli, tmp_path, monkeypatch, typed):
    save(tmp_path / "elsewhere", 4).parent.rename(tmp_path / "mon été")
    shutil.copytree(tmp_path / "mon été/step-4", tmp_path / "copy")
    (tmp_path / "link").symlink_to("mon été")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli("show", typed, "--json")["step"] == 4
    assert cli("verify", typed).endswith(": whole\n")
    cli("export", typed, "~/new/résultat/")
    assert exported(tmp_path / "new/résultat")["w"].tolist() == [[4] * 3] * 2


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ([], 2, "COMMAND"),
        (["ls", ""], 2, "empty"),
        (["ls", "hdfs://cluster/run"], 2, "mounted"),
        (["ls", "absent"], 3, "does not exist"),
        (["ls", "."], 3, "no checkpoint"),
        (["verify", SHARDED / "step-3/model-rank0.safetensors"], 3, "not a folder"),
        (["show", SHARDED, "--step", "4"], 3, "step 4"),
        (["show", SHARDED, "--step", "-1"], 2, "whole number"),
        (["show", SHARDED, "--rank", "2"], 2, "last rank is 1"),
        (["export", SHARDED, "out", "--entry", "optim"], 3, "model, position"),
        (["export", SHARDED, "out", "--entry", "position"], 3, "no tensors"),
        (["export", SHARDED, "out", "--prefix", "none"], 3, "'none.'"),
        (["export", SHARDED, "."], 2, "new folder"),
        (["doctor", "--size", "1,5GB"], 2, "not a size"),
    ],
)
def test_bad_input_is_named(cli, tmp_path, monkeypatch, words, status, said):
    monkeypatch.chdir(tmp_path)
    assert said in cli(*words, status=status)
    assert said in cli(*words, "--json", status=status)["error"]
    assert not list(tmp_path.iterdir())


def test_help_has_the_exit_codes(cli):
    assert "damage was found" in cli("--help")
    assert "--dtype" in cli("export", "--help")


def test_version_is_that_of_the_package(cli):
    assert cli("--version").split() == ["headrace", importlib.metadata.version("headrace")]


def test_show_gives_shapes_layouts_and_values(cli):
    def lines(*words):
        return {" ".join(line.split()) for line in cli("show", *words).splitlines()}

    assert lines(SHARDED, "--rank", 1) >= {
        "rows F32[3, 5] 60 bytes axis 0 in 2 shards",
        "columns F32[3, 5] 60 bytes axis 1 in 2 shards",
        "own I64[] 8 bytes differs by rank",
        "position 11 as on rank 1",
    }
    assert lines(FIXTURES / "format-1") >= {
        "attached config.json",
        "1.weight BF16[2, 2] 8 bytes tied to 0.weight",
        "lr 0.25",
    }
    assert "lr 0.25" not in lines(FIXTURES / "format-1", "--depth", 1)
    entries = cli("show", SHARDED, "--entry", "model", "--json")["entries"]
    assert list(entries) == ["model"]
    assert entries["model"]["tensors"]["columns"]["parts"] == [1, 2]


def test_names_stay_text(cli, tmp_path, out):
    name = "é\x1b[2J\n\x9b\u202e"
    state = {name: {name: torch.ones(2)}}
    run = tmp_path / os.fsdecode(b"\x1b\xff")
    folder = save(run, 1, state=state, metrics={name: 1}, files={name: "x"})
    printed = [cli("ls", run), cli("show", run), cli("export", run, out)]
    flip(folder / "state.safetensors", -1)
    printed += [cli("verify", run, status=1), cli("show", run, "--entry", "x", status=3)]
    for each in printed:
        assert r"é\x1b[2J\n\x9b\u202e" in each
        assert each.replace("\n", "").isprintable()


def test_every_fixture_is_whole(cli):
    verdicts = cli("verify", FIXTURES, "--json")["checkpoints"]
    states = {Path(each["path"]): each["state"] for each in verdicts}
    assert states == dict.fromkeys(FIXTURES.glob("format-*/step-*"), "whole")
    assert len(states) >= 3


def test_verify_names_every_damaged_file_and_tensor(cli, run):
    big = {name: torch.zeros(CHUNK, dtype=torch.uint8) for name in "abcd"}
    small = {name: {"w": torch.ones(2)} for name in ("gone", "header", "whole")}
    state = {"model": big, "cut": {name: each + 1 for name, each in big.items()}, **small}
    save(run, 1, 2, 3, 4)
    folder = save(run, 5, state=state, files={"config.json": "{}"})
    flip(folder / "model.safetensors", HEADER + CHUNK)
    flip(folder / "model.safetensors", -1)
    os.truncate(folder / "cut.safetensors", HEADER + 2 * CHUNK + 5)
    (folder / "gone.safetensors").unlink()
    flip(folder / "header.safetensors", 100)
    flip(folder / "config.json", 0)
    flip(run / "step-1/manifest.json", 3)
    (run / "step-2/manifest.json").unlink()
    flip(run / "step-3/manifest.json", -5)

    damage = {
        Path(each["path"]).name: {
            file["name"]: [tensor["name"] for tensor in file["tensors"]] for file in each["files"]
        }
        for each in cli("verify", run, "--json", status=1)["checkpoints"]
    }
    assert damage == {
        **{f"step-{step}": {"manifest.json": []} for step in (1, 2, 3)},
        "step-4": {},
        "step-5": {
            "model.safetensors": ["b", "d"],
            "cut.safetensors": ["c", "d"],
            "gone.safetensors": ["w"],
            "header.safetensors": [],
            "config.json": [],
        },
    }
    assert "tensor model.b" in cli("verify", folder, status=1)
    assert "whole" in cli("verify", run, "--step", 4)
    assert len(listed(cli, run, status=1)) == 5
    assert "skipped a checkpoint" in cli("show", run)
    assert "manifest.json is damaged" in cli("show", run, "--step", 3, status=1)


def test_reading_writes_nothing(cli, run, out):
    shutil.copytree(SHARDED, run)
    before = contents(run)
    for each in before:
        each.chmod(0o555)
    for words in (["ls", run], ["show", run], ["verify", run], ["export", run, out]):
        cli(*words)
    assert contents(run) == before


@pytest.mark.parametrize("command", ["show", "verify", "export"])
def test_a_checkpoint_that_goes_is_not_damage(cli, run, out, monkeypatch, command):
    save(run, 1)
    opener = "Checkpoint" if command == "export" else "CheckpointSource"
    inspect = getattr(_native, opener)

    def after_the_next_save(folder):
        if folder.name == "step-1":
            with hr.Checkpointer(run, keep=1, overwrite=True) as ckpt:
                ckpt.save(2, {"model": {"w": np.ones(1)}})
        return inspect(folder)

    monkeypatch.setattr(_native, opener, after_the_next_save)
    facts = cli(command, run, *[out] * (command == "export"), "--json")
    assert facts.get("checkpoints", [facts])[0]["step"] == 2


def test_reading_beside_a_job_that_saves_and_deletes(cli, run, out):
    turns = threading.Semaphore(0)

    def job():
        for step in range(1, 21):
            turns.acquire()
            ckpt.save(step, {"model": {"w": np.full(4, step)}}).wait()

    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.save(0, {"model": {"w": np.full(4, 0)}}).wait()
        writer = threading.Thread(target=job)
        writer.start()
        try:
            for i in range(5):
                turns.release(4)
                assert listed(cli, run)
                assert "whole" in cli("verify", run)
                step = cli("export", run, out / str(i), "--json")["step"]
                assert exported(out / str(i))["w"].tolist() == [step] * 4
        finally:
            turns.release(20)
            writer.join()


def test_doctor_reports_and_leaves_nothing(cli, tmp_path):
    facts = cli("doctor", tmp_path / "not/yet", "--size", "2GB", "--sample", "1MB", "--json")
    assert facts["devices"] == hr.devices()
    assert facts["torch"]["guard"] is HAS_GUARDS
    assert facts["torch"]["holds_memory"] is facts["collectives"]["Gloo"] is True
    storage = facts["storage"]
    written = storage["seconds_per_checkpoint"] * storage["bytes_per_second"]
    assert (storage["sample_bytes"], written) == (10**6, pytest.approx(2e9, rel=0.01))
    assert "one every" in cli("doctor", tmp_path, "--size", "1MB")
    assert not list(tmp_path.iterdir())


def test_doctor_goes_on_where_it_cannot_save(cli, tmp_path, monkeypatch):
    def refuse(*_):
        raise hr.StorageError(28, "No space left on device")

    monkeypatch.setattr(hr.Checkpointer, "save", refuse)
    printed = cli("doctor", tmp_path, "--size", "1MB", status=4)
    assert "No space left" in printed
    assert "Devices" in printed
    assert not list(tmp_path.iterdir())


def test_the_module_runs_with_no_framework(script, out):
    printed = script(
        """
        import runpy
        sys.modules["torch"] = sys.modules["paddle"] = None
        from headrace.cli import main
        assert main(["doctor", RUN, "--size", "1MB"]) == 0
        sys.argv[1:] = ["export", *sys.argv[2:], "--entry", "half", "--dtype", "float32"]
        runpy.run_module("headrace", run_name="__main__")
        """,
        FIXTURES / "format-1-paddle",
        out,
    )
    assert "PyTorch is not installed" in printed
    assert "'half' of step 5" in printed
    assert exported(out)["weight"].tolist() == [[1.5, -2], [2.0**100, 0]]


def test_listing_and_verifying_import_no_array_library_or_foreign_parser(run):
    save(run, 1)
    code = """if True:
        import sys
        from headrace.cli import main
        assert [main([command, sys.argv[1]]) for command in ("ls", "show", "verify")] == [0, 0, 0]
        assert not {"numpy", "torch", "tqdm", "headrace._foreign._pickles"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code, run], check=True, stdout=subprocess.DEVNULL)
