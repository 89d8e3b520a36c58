"""The Trainer while a save is in flight, or fails."""

import pytest
from support import watch_staging
from transformers import GPT2LMHeadModel, TrainerCallback
from transformers_jobs import (
    At,
    BreakError,
    _cheap_collections,  # noqa: F401 (a fixture)
    assert_same_weights,
    interrupt,
    make,
    needs_transformers_5,
    obstruct,
    steps_in,
    trained,
)

import headrace as hr

pytestmark = pytest.mark.filterwarnings("ignore:training waits", "ignore:fan_in_fan_out")


def test_saving_when_ready_trains_on_and_keeps_the_older_meanwhile(script, stalling, run):
    code = """
        from pathlib import Path
        from transformers_jobs import At, make, steps_in

        def stall():
            trainer._checkpointer.wait()
            open(os.environ["STALL"], "w").close()

        def release():
            print("meanwhile", steps_in(Path(RUN)))
            os.remove(os.environ["STALL"])
            trainer._checkpointer.wait()

        trainer = make(RUN, callbacks=[At(2, stall), At(6, release)], max_steps=6,
            options={"save_when_ready": True}, save_strategy="no", save_total_limit=1)
        trainer.train()
    """
    assert "meanwhile [1]" in script(code, **stalling)
    assert steps_in(run) == [6]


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
def test_a_failed_save_is_raised_and_costs_no_older_one(run, max_steps):
    obstruct(run, 2)
    with pytest.raises(hr.StorageError, match="checkpoint-2"):
        trained(run, max_steps=max_steps, save_total_limit=1)
    assert steps_in(run) == [1]


@needs_transformers_5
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


def test_the_checkpointer_that_will_save_reserves_its_staging_first(run, monkeypatch):
    calls = watch_staging(monkeypatch)
    trained(run, save_strategy="no")
    assert calls == []
    trained(run)
    assert [call for call, _ in calls[:3]] == ["reserve", "save", "save"]
    assert len({saver for _, saver in calls}) == 1


def test_a_checkpointer_loads_from_the_trainers_directory(run):
    trainer = make(run, max_steps=2)
    trainer.train()
    weights = hr.Checkpointer(run).load(only="model")["model"]
    assert weights["transformer.wpe.weight"].equal(trainer.model.transformer.wpe.weight)
