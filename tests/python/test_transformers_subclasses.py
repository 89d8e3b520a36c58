"""`attach` on subclasses that take part in saving."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from support import flip
from trainers import launch_forks
from transformers import GPT2LMHeadModel
from transformers_jobs import (
    BreakError,
    Samples,
    _cheap_collections,  # noqa: F401 (a fixture)
    assert_same_weights,
    become_rank,
    losses,
    make,
    steps_in,
    tiny_model,
    trained,
)

import headrace as hr
from headrace.transformers import _read_watch
from headrace.transformers._read_watch import watch_for_reads

pytestmark = pytest.mark.filterwarnings("error:training waits", "error:.*the stock code writes")


def attached(run, kind, resume=None, **arguments):
    trainer = hr.transformers.attach(make(run, kind=kind, **{"max_steps": 3} | arguments))
    trainer.train(resume)
    return trainer


def folder_of(trainer):
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


def listed_in(folder):
    return {name for name, *_ in hr._native.CheckpointSource(folder).files()}


def continued_by(action, **members):
    """Returns a Trainer that calls `action` with the checkpoint's folder after `super()`."""

    class Continued(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            action(folder_of(self))

    return type("Continued", (Continued,), members)


class Writer(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        folder, rank = folder_of(self), self.args.process_index
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"before-{rank}.txt").write_text(str(self.state.global_step))
        super()._save_checkpoint(model, trial)
        torch.save(self.state.global_step, folder / f"after-{rank}.pt")
        if self.args.should_save:
            self.model.save_pretrained(folder / "copy")

    def _save_rng_state(self, output_dir):
        super()._save_rng_state(output_dir)
        time.sleep(0.2 * self.args.process_index)  # Rank 0 has to wait for the others' files.
        Path(output_dir, f"own-rng-{self.args.process_index}.txt").write_text("7")


def assert_has_the_writers_files(folder, step, ranks=1):
    for rank in range(ranks):
        assert {f"before-{rank}.txt", f"after-{rank}.pt", f"own-rng-{rank}.txt"} <= listed_in(
            folder
        )
        assert (folder / f"before-{rank}.txt").read_text() == str(step)
        assert torch.load(folder / f"after-{rank}.pt") == step
    assert_same_weights(*map(GPT2LMHeadModel.from_pretrained, (folder, folder / "copy")))


@pytest.mark.parametrize(
    "bases",
    [(Writer,), (hr.transformers.Trainer, Writer), (Writer, hr.transformers.Trainer)],
    ids=["attach", "ours first", "ours last"],
)
def test_what_a_subclass_writes_is_in_the_commit(run, bases):
    kind = type("Both", bases, {})
    trainer = make(run, kind=kind, max_steps=3, save_total_limit=2)
    if bases == (Writer,):
        assert hr.transformers.attach(trainer) is trainer
    assert (isinstance(trainer, kind), type(trainer).__name__) == (True, "Both")
    trainer.train()
    assert steps_in(run) == [2, 3]
    assert_has_the_writers_files(run / "checkpoint-2", 2)
    assert [each.name for each in (run / "_headrace").iterdir()] == ["lock"]

    # The second run writes step 3 again, over the first one's folder.
    (run / "checkpoint-3/stale.txt").touch()
    resumed = attached(run, kind, run / "checkpoint-2", model=tiny_model(1))
    assert losses(resumed) == losses(trainer)
    assert_has_the_writers_files(run / "checkpoint-3", 3)
    assert not (run / "checkpoint-3/stale.txt").exists()


def test_a_subclass_that_only_writes_does_not_wait_for_the_disk(script, stalling):
    code = """
        from pathlib import Path
        from test_transformers_subclasses import Writer, attached
        from transformers_jobs import At, steps_in

        def release():
            print("meanwhile", steps_in(Path(RUN)))
            os.remove(os.environ["STALL"])

        stall = At(2, lambda: open(os.environ["STALL"], "w").close())
        Path(RUN, "_headrace").mkdir(parents=True)
        attached(RUN, Writer, callbacks=[stall, At(3, release)], save_steps=2)
    """
    assert "meanwhile []" in script(code, **stalling)


def test_the_state_is_that_at_the_call_of_super(run):
    class Swapping(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            weight = self.model.transformer.wpe.weight.data
            usual = weight.clone()
            weight.fill_(5)
            super()._save_checkpoint(model, trial)
            weight.copy_(usual)

    attached(run, Swapping, max_steps=1)
    assert GPT2LMHeadModel.from_pretrained(run / "checkpoint-1").transformer.wpe.weight.eq(5).all()


def test_a_subclass_that_fails_after_super_commits_nothing(run):
    def fail(folder):
        (folder / "half.txt").touch()
        if folder.name == "checkpoint-2":
            raise BreakError

    with pytest.raises(BreakError):
        attached(run, continued_by(fail), save_total_limit=1)
    assert steps_in(run) == [1]


@pytest.mark.parametrize(
    "read",
    [
        lambda folder: "model.safetensors" in os.listdir(folder),  # noqa: PTH208
        lambda folder: (folder / "model.safetensors").exists(),
        lambda folder: json.loads((folder / "trainer_state.json").read_text()),
        lambda folder: GPT2LMHeadModel.from_pretrained(folder),
        lambda folder: "manifest.json" in names_in_a_copy(folder),
        lambda folder: b"manifest.json" in subprocess.check_output(["ls", folder]),
    ],
    ids=["list", "exists", "open", "from_pretrained", "copy", "command"],
)
def test_a_subclass_that_reads_after_super_finds_the_whole_checkpoint(run, read):
    def action(folder):
        with (folder / "note.txt").open("w") as note:
            note.write("begun")
            note.flush()
            assert read(folder)
            note.write(" and ended")

    with pytest.warns(UserWarning, match=r"waits for each checkpoint, for Continued\._save_"):
        attached(run, continued_by(action), max_steps=1)
    assert (run / "checkpoint-1/note.txt").read_text() == "begun and ended"
    hr.open(run).load()


def test_threads_watch_for_reads_independently(tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    reads, theirs, stat = [], contextlib.ExitStack(), os.stat
    with ThreadPoolExecutor(1) as other:
        watch = watch_for_reads(tmp_path / "b", (), lambda: reads.append("b"))
        other.submit(int).result()  # This starts the thread.
        with watch_for_reads(tmp_path / "a", (), lambda: reads.append("a")):
            shutil.copy2(tmp_path / "link", tmp_path / "copy", follow_symlinks=False)
            other.submit(theirs.enter_context, watch).result()
        other.submit((tmp_path / "b/manifest.json").exists).result()
        other.submit(theirs.close).result()
    assert reads == ["b"]
    assert os.stat is stat


def test_no_python_runs_for_audit_events_outside_a_watch(tmp_path, monkeypatch):
    """`id` raises one, so a hook in Python would slow `copy.deepcopy` for good."""
    events = []

    class Events(set):
        def __contains__(self, event):
            events.append(event)
            return False

    monkeypatch.setattr(_read_watch, "_EVENTS", Events())
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # This starts the thread.
        with watch_for_reads(tmp_path, (), lambda: None):
            sys.audit("test.within")
            other.submit(sys.audit, "test.other_thread").result()
    sys.audit("test.after")
    assert [each for each in events if each.startswith("test.")] == ["test.within"]


def names_in_a_copy(folder):
    return [each.name for each in shutil.copytree(folder, folder.parent / "backup").iterdir()]


def test_a_read_by_native_code_has_to_be_declared(run):
    def read(folder):
        from safetensors.torch import load_file

        load_file(f"{folder}/model.safetensors")

    with pytest.raises(FileNotFoundError, match="reads_checkpoints = True"):
        attached(run, continued_by(read))
    with pytest.warns(UserWarning, match="training waits"):
        attached(run, continued_by(read, reads_checkpoints=True))
    assert steps_in(run) == [1, 2, 3]


class OwnLayout(transformers.Trainer):
    """Its file has half the precision, so a resume from that alone would not be exact."""

    def _save(self, output_dir=None, state_dict=None):  # noqa: ARG002
        weights = {name: each.half() for name, each in self.model.state_dict().items()}
        torch.save(weights, Path(output_dir, "half.pt"))

    def _load_from_checkpoint(self, folder):
        self.model.load_state_dict(torch.load(Path(folder, "half.pt")))


def test_a_subclass_writes_the_weights_in_its_own_layout(tmp_path, run):
    whole = attached(run, OwnLayout)
    assert not (run / "checkpoint-1/model.safetensors").exists()
    resumed = attached(tmp_path / "b", OwnLayout, run / "checkpoint-1", model=tiny_model(1))
    assert losses(resumed) == losses(whole)
    assert_same_weights(resumed.model, whole.model)

    flip(run / "checkpoint-3/half.pt", 2000)
    with pytest.warns(UserWarning, match=r"(?s)half\.pt.*Resuming from .*checkpoint-2"):
        attached(run, OwnLayout, True, save_strategy="no")
    attached(tmp_path / "c", OwnLayout, save_only_model=True, max_steps=1)
    assert hr.open(tmp_path / "c").load() == {}


def test_a_subclass_that_bypasses_super_saves_as_before(run):
    class Bypassing(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            transformers.Trainer._save_checkpoint(self, model, trial)

    with pytest.warns(UserWarning, match="Bypassing's own _save_checkpoint, the stock code"):
        whole = attached(run, Bypassing, data=Samples(noisy=False))
    resumed = attached(
        run, Bypassing, run / "checkpoint-1", data=Samples(noisy=False), save_strategy="no"
    )
    assert losses(resumed) == losses(whole)


def test_seq2seq(tmp_path, run):
    def job(folder, resume=None):
        torch.manual_seed(int(bool(resume)))
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
        model, kind = transformers.T5ForConditionalGeneration(config), transformers.Seq2SeqTrainer
        settings = transformers.Seq2SeqTrainingArguments
        return attached(folder, kind, resume, model=model, settings=settings)

    whole = job(run)
    assert losses(job(tmp_path / "b", run / "checkpoint-1")) == losses(whole)
    opened = transformers.AutoModelForSeq2SeqLM.from_pretrained(run / "checkpoint-3")
    assert_same_weights(opened, whole.model)


def test_attach_checks_its_arguments(run):
    with pytest.raises(hr.UsageError, match="instance of transformers"):
        hr.transformers.attach(transformers.Trainer)
    with pytest.raises(hr.UsageError, match="save_total_limit"):
        hr.transformers.attach(trained(run, max_steps=1), save_when_ready=True)


def writers_job(rank, size, folder):
    become_rank(rank, size)
    arguments = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "max_steps": 2}
    attached(folder / "a", type("Declared", (Writer,), {"reads_checkpoints": False}), **arguments)
    assert_has_the_writers_files(folder / "a/checkpoint-2", 2, size)

    def upload(checkpoint):
        assert rank == 0 or (checkpoint / "manifest.json").exists()
        torch.distributed.barrier()

    with pytest.warns(UserWarning, match="training waits"):
        attached(folder / "b", continued_by(upload), **arguments)

    def fail(_checkpoint):
        if rank == 1:
            raise BreakError

    with pytest.raises(BreakError if rank else hr.RankError):
        attached(folder / "c", continued_by(fail, reads_checkpoints=False), **arguments)

    class Early(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            fail(None)
            super()._save_checkpoint(model, trial)

    with pytest.raises(BreakError if rank else hr.RankError):
        attached(folder / "c", Early, **arguments)

    class OnlyOne(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            if rank == 0:
                super()._save_checkpoint(model, trial)

    with pytest.raises(hr.UsageError, match="on only some ranks"):
        attached(folder / "c", OnlyOne, **arguments)


def test_subclasses_on_two_ranks(tmp_path):
    launch_forks(writers_job, 2, tmp_path, backend="gloo")
    assert steps_in(tmp_path / "c") == []
