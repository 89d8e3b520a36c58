"""The Trainer while a save is in flight, or fails."""

import threading

import pytest
from transformers import GPT2LMHeadModel, TrainerCallback
from transformers_jobs import (
    At,
    BreakError,
    _cheap_collections,  # noqa: F401 (a fixture)
    assert_same_weights,
    fail_to_publish,
    interrupt,
    make,
    steps_in,
    trained,
)

import headrace as hr
from headrace.transformers._output import Output

pytestmark = pytest.mark.filterwarnings("ignore:training waits", "ignore:fan_in_fan_out")


def hold_publication(monkeypatch, step):
    """That step's checkpoint appears only once the event is set."""
    release, publish = threading.Event(), Output.publish

    def held(self, staged, number, files):
        if number == step:
            assert release.wait(60)
        publish(self, staged, number, files)

    monkeypatch.setattr(Output, "publish", held)
    return release


def test_saving_when_ready_trains_on_and_keeps_the_older_meanwhile(run, monkeypatch):
    release, seen = hold_publication(monkeypatch, 2), []
    trainer = make(
        run,
        callbacks=[
            At(2, lambda: trainer._writer.wait()),
            At(6, lambda: (seen.extend(steps_in(run)), release.set(), trainer._writer.wait())),
        ],
        options={"save_when_ready": True},
        max_steps=6,
        save_strategy="no",
        save_total_limit=1,
    )
    trainer.train()
    assert (seen, steps_in(run)) == ([1], [6])


def test_on_save_finds_the_whole_checkpoint(run):
    found = []

    class Reader(TrainerCallback):
        def on_save(self, _args, state, _control, model, **_):
            folder = run / f"checkpoint-{state.global_step}"
            assert_same_weights(GPT2LMHeadModel.from_pretrained(folder), model)
            found.append(steps_in(run))

    with pytest.warns(UserWarning, match=r"waits for each checkpoint, for Reader\.on_save"):
        trained(run, callbacks=[Reader()], max_steps=3, save_total_limit=1)
    assert found == [[1], [2], [3]]


def test_an_exception_still_finishes_the_save(run):
    with pytest.raises(BreakError):
        trained(run, callbacks=[At(3, interrupt)], save_steps=2)
    assert steps_in(run) == [2]
    assert [each.name for each in (run / "_headrace").iterdir()] == ["lock"]


@pytest.mark.parametrize("max_steps", [2, 4])
def test_a_failed_save_is_raised_and_costs_no_older_one(run, monkeypatch, max_steps):
    monkeypatch.setattr(Output, "publish", fail_to_publish(2))
    with pytest.raises(hr.StorageError, match="the disk is full"):
        trained(run, max_steps=max_steps, save_total_limit=1)
    assert steps_in(run) == [1]


def test_a_just_in_time_checkpoint_is_whole_on_return(run):
    def request():
        callbacks = trainer.callback_handler.callbacks
        manager = next(each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))
        manager.is_checkpoint_requested = True

    trainer = make(run, callbacks=[At(2, request)], enable_jit_checkpoint=True, save_strategy="no")
    trainer.train()
    [folder] = run.glob("checkpoint-*")
    assert (folder / "manifest.json").exists()
    assert not (folder / "checkpoint-is-incomplete.txt").exists()
