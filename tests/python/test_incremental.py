"""Incremental saves. What a save wrote is read from the files' inodes, and not from its stats."""

import collections
import copy
import itertools
import json
import os
import random
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from reuse import Disk, inodes, parts_of
from safetensors.torch import load_file
from support import Job, assert_same, flip, network

import headrace as hr

MIB = 1 << 20


def weights(count=4, size=MIB):
    return {f"w{i}": torch.randn(size // 1024, 256) for i in range(count)}


class Saver:
    """Saves, checks that the step has the state at the call, and says what was written."""

    def __init__(self, run, state, **options):
        self.ckpt = hr.Checkpointer(run, incremental=True, **options)
        self.state, self.disk, self.steps = state, Disk(run), itertools.count()

    def save(self, step=None, **arguments):
        step = next(self.steps) if step is None else step
        task = self.ckpt.save(step, self.state, **arguments)
        self.folder, self.stats = task.result(), task.stats()
        self.ckpt.wait()
        assert_same(hr.open(self.folder).load(), self.state)
        written = self.disk.new_bytes(self.folder)
        assert written == self.stats.written_bytes
        return written

    def settle(self):
        assert [self.save() for _ in range(4)][-1] < 64 << 10
        return self

    def assert_newest_share_nothing(self):
        newest = [inodes(self.ckpt.path(step)) for step in self.ckpt.steps()[-2:]]
        assert len(newest) < 2 or not newest[0] & newest[1]


@pytest.fixture
def saver(run):
    made = []

    def make(state=None, **options):
        made.append(Saver(run, {"model": weights()} if state is None else state, **options))
        return made[-1]

    yield make
    for each in made:
        each.ckpt.close()


def frozen_job():
    job = Job(torch.nn.Sequential(network(512), torch.nn.Linear(512, 2)))
    job.model[0].requires_grad_(False)
    return job


def test_each_version_is_written_twice_and_then_linked_in_turn(saver):
    job = saver()
    assert [job.save() // MIB for _ in range(5)] == [4, 4, 0, 0, 0]
    job.state["model"]["w2"].add_(1)
    assert [job.save() // MIB for _ in range(4)] == [1, 1, 0, 0]
    first, second, third = (set(parts_of(job.ckpt.path(step)).values()) for step in (6, 7, 8))
    assert first == third
    assert not first & second
    assert job.stats.reused_bytes > 4 * MIB


@pytest.mark.usefixtures("_slow_streams")
@pytest.mark.parametrize("budget", [None, 64 << 10])
def test_a_training_job_resumes_exactly_and_goes_on_reusing(run, budget):
    job, disk, expected = frozen_job(), Disk(run), {}
    with hr.Checkpointer(run, incremental=True, memory_budget=budget) as ckpt:
        for step in range(8):
            job.model[0][0].requires_grad_(step in {4, 5})
            expected[step] = job.train().snapshot()
            ckpt.save(step, job.state)
        job.train()
    assert min(disk.new_bytes(ckpt.path(step)) for step in range(4)) < 100 << 10
    for step, snapshot in expected.items():
        resumed = frozen_job()
        hr.open(run, step).restore(resumed.state)
        assert_same(resumed.snapshot(), snapshot)

    with hr.Checkpointer(run, incremental=True) as ckpt:
        assert ckpt.restore(resumed.state) == 7
        before = Disk(run)
        assert before.new_bytes(ckpt.save(8, resumed.train().state).result()) < 100 << 10
    assert not inodes(ckpt.path(7)) & inodes(ckpt.path(8))


def swap_rows(tensor):
    tensor[[3, 700]] = tensor[[700, 3]]


CHANGES = {
    "one bit": lambda t: t.view(torch.int32)[-1, -1].bitwise_xor_(1),
    "two signs": lambda t: t[5:7, 1].neg_(),
    "every sign": torch.Tensor.neg_,
    "swapped rows": swap_rows,
    "swapped halves": lambda t: t.copy_(t.roll(len(t) // 2, 0)),
    "through NumPy": lambda t: np.put(t.numpy(), 9, 0),
    "other strides": lambda t: t.as_strided_(t.shape, (1, len(t))),
    "other shape": lambda t: t.resize_(t.shape[::-1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_found_by_content(saver, change):
    job = saver().settle()
    CHANGES[change](job.state["model"]["w1"])
    assert job.save() // MIB == 1


def test_tensors_of_any_layout_are_reused(saver):
    base = torch.randn(1200, 600)
    state = {
        "transposed": torch.randn(700, 300).t(),
        "columns": base[:, 7:300],
        "odd": torch.randint(255, (MIB + 3,), dtype=torch.uint8)[1:],
        "array": np.arange(100_001, dtype=np.int16),
        "empty": torch.empty(0, 3),
        "list": [torch.randn(5001) for _ in range(20)],
    }
    state["tied"] = state["transposed"]
    job = saver(state).settle()
    for tensor in (state["transposed"], state["columns"], state["odd"], state["array"]):
        tensor[-1] += 1
        assert job.save() > tensor.nbytes


def test_a_state_that_keeps_changing_gets_the_usual_files_until_it_stops(saver):
    job = saver()
    for _ in range(3):
        for tensor in job.state["model"].values():
            tensor.add_(1)
        job.save()
    assert {each.name for each in job.folder.iterdir()} == {"manifest.json", "model.safetensors"}
    assert [job.save() // MIB for _ in range(3)] == [4, 4, 0]


def test_files_and_bytes_stay_bounded_as_tensors_change_at_random(saver):
    job, choice = saver({"model": weights(96, 64 << 10)}, keep=2), random.Random(0)
    written = []
    for _ in range(50):
        choice.choice(list(job.state["model"].values()))[0, 0] += 1
        written.append(job.save())
        assert len(parts_of(job.folder)) <= 40
        job.assert_newest_share_nothing()
    assert sum(written[-20:]) < 20 * 6 * MIB / 4


@pytest.mark.parametrize(
    "keep", [None, 1, 2, hr.Keep(last=1, every=4), hr.Keep(last=1, best="loss")], ids=str
)
def test_the_two_newest_steps_share_no_file(saver, keep):
    job, choice = saver(keep=keep), random.Random(1)
    step, written = 0, []
    for _ in range(24):
        step += choice.choice([0, 1, 1, 2, 5])
        written.append(job.save(step, metrics={"loss": choice.random()}) // MIB)
        job.assert_newest_share_nothing()
    assert sum(written) <= (8 if keep in {None, 1, 2} else 24)


@pytest.mark.parametrize("keep", [None, 1, 2])
def test_steps_that_are_pinned_deleted_failed_or_rolled_back_to(saver, keep):
    job = saver(keep=keep).settle()

    def fail():
        with pytest.raises(hr.Error):
            job.ckpt.save(next(job.steps), job.state, files={"x" * 300: ""}).wait()

    def roll_back():
        job.ckpt.restore(copy.deepcopy(job.state), step=job.ckpt.steps()[0])
        return job.ckpt.path(job.ckpt.steps()[0])

    for action in (
        fail,
        lambda: job.ckpt.pin(job.ckpt.steps()[-1]),
        lambda: job.ckpt.remove(job.ckpt.steps()[-1]),
        lambda: shutil.rmtree(job.folder),
    ):
        action()
        for _ in range(3):
            written = job.save()
            job.assert_newest_share_nothing()
        assert written < MIB
    parent = roll_back()
    job.save()
    assert not inodes(parent) & inodes(job.folder)


def keep_time(path):
    before = path.stat()
    flip(path, -5)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("keep", [1, 2])
@pytest.mark.parametrize("harm", [os.unlink, lambda p: flip(p, -5), lambda p: os.truncate(p, 5000)])
def test_a_file_that_was_deleted_or_written_is_never_reused(saver, keep, harm):
    job = saver(keep=keep).settle()
    harm(job.folder / "model.part2.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert sum(job.save() // MIB for _ in range(4)) == keep


@pytest.mark.parametrize("keep", [1, 2])
def test_silent_damage_is_found_and_written_anew(saver, keep, cli):
    job = saver(keep=keep).settle()
    keep_time(job.folder / "model.part2.safetensors")
    with pytest.warns(UserWarning, match=r"part2.safetensors is damaged.*written anew"):  # noqa: PT031
        for step in itertools.islice(job.steps, 30):
            job.ckpt.save(step, job.state)
        job.ckpt.wait()
    for step in job.ckpt.steps():
        cli("verify", job.ckpt.path(step))


@pytest.mark.parametrize("keep", [1, 2])
def test_a_resumed_job_reuses_what_it_has_checked(saver, keep):
    first = saver(keep=keep).settle()
    first.ckpt.close()
    if keep == 2:
        keep_time(first.folder / "model.part2.safetensors")
    job = saver(copy.deepcopy(first.state), keep=keep)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert job.ckpt.restore(job.state) == (2 if keep == 2 else 3)
        job.state["model"]["w3"][0, 0] += 1
        assert [job.save(step) // MIB for step in (3, 4, 5)] == (
            [2, 1, 0] if keep == 2 else [1, 0, 0]
        )


def test_a_parameter_with_nan_is_reported_by_every_step(saver, cli):
    job = saver()
    job.state["model"]["w1"][0, 0] = torch.nan
    with pytest.warns(UserWarning, match="NaN"):
        written = [job.save() // MIB for _ in range(5)]
    assert written[-1] == 1
    assert {each["nan"] for each in cli("ls", job.folder.parent, "--json")["checkpoints"]} == {
        "model.w1"
    }


def test_a_step_moves_opens_and_exports_on_its_own(saver, run, tmp_path, cli):
    job = saver().settle()
    moved = job.folder.rename(tmp_path / job.folder.name)
    job.ckpt.close()
    shutil.rmtree(run)
    cli("verify", moved)
    assert not (moved / "model.safetensors").exists()
    index = json.loads((moved / "model.safetensors.index.json").read_text())["weight_map"]
    loaded = {name: load_file(moved / file)[name] for name, file in index.items()}
    assert_same(loaded, job.state["model"])
    cli("export", moved, tmp_path / "out")
    assert_same(
        dict(sorted(load_file(tmp_path / "out/model.safetensors").items())), job.state["model"]
    )


def test_from_pretrained_loads_a_step(run):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=4000)
    model = transformers.GPT2LMHeadModel(config)
    with hr.Checkpointer(run, incremental=True) as ckpt:
        for step in range(4):
            model.transformer.ln_f.bias.data.add_(1)
            task = ckpt.save(step, {"model": model}, files={"config.json": config.to_json_string()})
        assert task.stats().written_bytes < task.stats().bytes / 20
    loaded = transformers.AutoModelForCausalLM.from_pretrained(task.result())
    assert_same(loaded.state_dict(), model.state_dict())


def test_the_command_counts_a_shared_file_once(saver, run, cli):
    saver().settle().save()
    report = cli("ls", run, "--json")
    assert [each["bytes"] // MIB for each in report["checkpoints"]] == [4] * 5
    assert [each["shared_bytes"] // MIB for each in report["checkpoints"]] == [4] * 5
    assert report["stored_bytes"] // MIB == 8
    assert "share files" in cli("ls", run)


def test_an_attached_file_cannot_have_the_name_of_a_part(saver):
    with pytest.raises(hr.UsageError, match="choose another"):
        saver().save(files={"model.part1.safetensors": b""})


@pytest.mark.parametrize("when", ["once", "always"])
def test_a_file_system_that_refuses_links(script, tmp_path, run, cli, when):
    library, source = tmp_path / "links.so", Path(__file__).with_name("refuse_links.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    said = script(
        """
        state = {"model": {"w": np.arange(1 << 18)}}
        with hr.Checkpointer(RUN, incremental=True) as ckpt:
            for step in range(8):
                if step == 4 or sys.argv[2] == "always":
                    open(os.environ["NO_LINKS"], "w").close()
                ckpt.save(step, state).wait()
                if os.path.exists(os.environ["NO_LINKS"]):
                    os.unlink(os.environ["NO_LINKS"])
        """,
        when,
        LD_PRELOAD=str(library),
        NO_LINKS=str(tmp_path / "gate"),
    )
    for folder in run.glob("step-*"):
        cli("verify", folder)
    copies = collections.Counter(
        inode for each in run.glob("step-*") for inode in parts_of(each).values()
    )
    assert sorted(copies.values()) == ([2, 2, 4] if when == "once" else [1, 1, 1])
    assert said.count("write its tensors every time") == (when == "always")


@pytest.mark.parametrize("budget", [None, 64 << 10])
def test_a_store_copies_on_the_server(s3, proxy, objects, budget, cli):
    frozen = torch.nn.ParameterDict(weights(2, 3 * MIB))
    state = {"model": frozen, "buffers": weights(2), "count": torch.zeros(50_000)}

    def uploaded(ckpt, step):
        state["count"] += 1
        before = len(proxy.requests)
        ckpt.save(step, state).wait()
        return sum(each.sent for each in proxy.requests[before:]) // MIB

    options = {"keep": 2, "incremental": True, "memory_budget": budget}
    with hr.Checkpointer(s3, **options) as ckpt:
        assert [uploaded(ckpt, step) for step in range(4)] == [8, 8, 0, 0]
    with hr.Checkpointer(s3, **options) as ckpt:
        assert ckpt.restore(state) == 3
        assert uploaded(ckpt, 4) == 0
        objects.delete("step-3/model.part1.safetensors")
        assert [uploaded(ckpt, step) for step in (5, 6)] == [3, 0]
    cli("verify", s3)
    assert_same(dict(hr.open(s3).load()["model"]), dict(frozen.state_dict()))


def test_a_local_tier_reuses_its_own_files(run, tmp_path, cli):
    state, written = {"model": weights()}, []
    for steps in (range(3), range(3, 5)):
        with hr.Checkpointer(run, keep=2, local=tmp_path / "node", incremental=True) as ckpt:
            ckpt.restore(state)
            tasks = [ckpt.save(step, state) for step in steps]
        written += [task.stats().written_bytes // MIB for task in tasks]
        assert not inodes(tasks[-2].result()) & inodes(tasks[-1].result())
    assert written == [4, 4, 0, 0, 0]
    cli("verify", run)
    assert_same(hr.open(run).load(), state)


def test_the_stored_parts_of_an_earlier_release_are_reused(run):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2-parts", run)
    state = {"model": {"frozen": torch.zeros(16_385), "trained": torch.zeros(3)}}
    with hr.Checkpointer(run, keep=1, incremental=True) as ckpt:
        assert ckpt.restore(state) == 2
        assert_same(state["model"]["frozen"], torch.arange(16_385.0) % 7)
        assert ckpt.save(3, state).stats().reused_bytes > 64 << 10


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("limit", [1, 2])
def test_the_trainer_reuses_frozen_layers_also_after_a_resume(run, limit):
    import transformers
    import transformers_jobs as jobs

    def train(steps, resume):
        config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=32)
        model = transformers.GPT2LMHeadModel(config)
        model.transformer.h.requires_grad_(False)
        options = {"incremental": True}
        jobs.trained(
            run, resume, model=model, options=options, max_steps=steps, save_total_limit=limit
        )
        return model

    train(5, None)
    disk = Disk(run)
    model = train(6, True)
    folder = run / "checkpoint-6"
    frozen = sum(each.nbytes for each in model.transformer.h.parameters())
    assert Disk(run / "nothing").new_bytes(folder) - disk.new_bytes(folder) > 0.9 * frozen
    jobs.assert_same_weights(transformers.GPT2LMHeadModel.from_pretrained(folder), model)
