"""Loops of Accelerate and Fabric, whose prepared objects are in the state as they are."""

import contextlib
import copy
import importlib
import itertools
import pickle
import re
import signal
import sys
import types
import warnings
from pathlib import Path

import loop_jobs
import pytest
import torch
from accelerate import DistributedType, skip_first_batches
from lightning.fabric import strategies
from lightning.fabric.plugins import MixedPrecision
from loop_jobs import Loop, ResumableStream, Setting, Stream, check_resumes
from private_names import private_names_outside
from support import assert_same
from torch.utils.data import DataLoader
from trainers import launch_forks

import headrace as hr
from headrace import _loops
from headrace._base._after_import import after_import
from headrace._base._loop_recording import recording
from headrace._loops import _compat, _passes
from headrace._state._type_registry import TYPES

pytestmark = pytest.mark.filterwarnings("ignore")

ALONE = [
    Setting(accumulation=3),
    Setting(stateful=True),
    Setting(order="own", dispatch=True),
    Setting(order="seedable", stateful=True, torchdata=True),
    Setting(order="eager", stateful=True, torchdata=True),
    Setting(dataset=Stream),
    Setting(dataset=ResumableStream, stateful=True),
    Setting("fabric", accumulation=3),
    Setting("fabric", order="own", stateful=True),
    Setting("fabric", dataset=ResumableStream, stateful=True),
]
WITH_WORKERS = [
    Setting(workers=2, persistent=True),
    Setting(workers=2, stateful=True, order="seedable"),
    Setting("fabric", ResumableStream, stateful=True, workers=2, persistent=True),
]
WITH_WORKERS += loop_jobs.SOAK * [
    Setting(workers=2, stateful=True, persistent=True, order="eager"),
    Setting(workers=2, dataset=Stream),
    Setting(workers=2, dataset=ResumableStream, stateful=True),
    Setting("fabric", workers=2),
]
ON_TWO_RANKS = [
    Setting(accumulation=3),
    Setting(stateful=True, split=True),
    Setting(dispatch=True, order="seedable", workers=1, persistent=True),
    Setting(dispatch=True, split=True, stateful=True),
    Setting(dataset=Stream, dispatch=False),
    Setting("fabric", accumulation=3),
]
ON_TWO_RANKS += loop_jobs.SOAK * [
    Setting(workers=2, stateful=True),
    Setting(dataset=ResumableStream, stateful=True, split=True),
    Setting("fabric", stateful=True, workers=2),
]


@pytest.fixture(autouse=True)
def _accelerate_is_reset():
    yield
    loop_jobs.forget_accelerators()


@pytest.mark.parametrize("setting", ALONE + WITH_WORKERS, ids=str)
def test_a_resume_is_exact_wherever_the_save_came(run, setting):
    check_resumes(setting, run, few=bool(setting.workers))


class ShortPasses(Loop):
    """It looks at the first batch, takes three steps an epoch, and evaluates on two batches."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        is_fabric = self.setting.library == "fabric"
        prepare = self.fabric.setup_dataloaders if is_fabric else self.accelerator.prepare
        self.state["held_out"] = prepare(self.setting.loader())
        next(iter(self.state["data"]))

    def run(self, epochs, at_each_chance=lambda: None):
        at_each_chance()
        while self.state["epoch"] < epochs:
            left = 3 * (self.state["epoch"] + 1) - self.state["batches"]
            for batch in itertools.islice(self.state["data"], left):
                self.train_on(batch)
                self.seen += itertools.islice(self.state["held_out"], 2)
                if self.state["batches"] % 3:
                    at_each_chance()
            self.state["epoch"] += 1
            at_each_chance()
        return self


LEFT_EARLY = [Setting(), Setting("fabric", order="own"), Setting(workers=1, persistent=True)]
LEFT_EARLY += loop_jobs.SOAK * [
    Setting(stateful=True),
    Setting(dispatch=True, order="eager"),
    Setting(workers=2, persistent=True, stateful=True),
    Setting("fabric", Stream, workers=2, persistent=True),
    Setting("fabric", ResumableStream, stateful=True),
    Setting("fabric", ResumableStream, stateful=True, workers=2, persistent=True),
]


@pytest.mark.parametrize("setting", LEFT_EARLY, ids=str)
def test_a_pass_that_the_loop_has_left_is_not_continued(run, setting):
    check_resumes(setting, run, few=bool(setting.workers), kind=ShortPasses)


def test_a_short_evaluation_keeps_its_effect_on_accumulation(run):
    class Evaluating(Loop):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.state["held_out"] = self.accelerator.prepare(self.setting.loader())

        def train_on(self, batch):
            super().train_on(batch)
            if self.state["batches"] == 2:
                self.seen += itertools.islice(self.state["held_out"], 2)

    check_resumes(Setting(accumulation=3), run, few=True, kind=Evaluating)


def resume_on_ranks(rank, size, folder):
    loop_jobs.as_launched(rank, size)
    for number, setting in enumerate(ON_TWO_RANKS):
        check_resumes(setting, folder / str(number), few=True)
    for library in ("accelerate", "fabric"):
        with hr.Checkpointer(folder / library) as ckpt:
            ckpt.save(0, Loop(Setting(library)).state).wait()
            assert list(ckpt.load()["model"]) == list(loop_jobs.network().state_dict())
        loop_jobs.save_sharded(rank, size, made(folder / f"sharded {library}"), library)
    refuse_unreduced_gradients(folder)


def refuse_unreduced_gradients(folder):
    state, fabric = loop_jobs.sharded_state("fabric")
    with hr.Checkpointer(folder / "unreduced") as ckpt:
        fabric.backward(state["model"](torch.ones(4)).sum())
        ckpt.save(0, state)
        resumed, _ = loop_jobs.sharded_state("fabric")
        ckpt.restore(resumed)
        gradients = ([p.grad.to_local() for p in s["model"].parameters()] for s in (state, resumed))
        assert_same(*gradients)
        with fabric.no_backward_sync(state["model"]):
            fabric.backward(state["model"](torch.ones(4)).sum())
        with pytest.raises(hr.UsageError, match="cannot save optim: FSDP2 holds gradients"):
            ckpt.save(1, state)


def resume_on_other_ranks(rank, size, folder):
    for library in ("accelerate", "fabric"):
        loop_jobs.resume_resized(rank, size, folder / f"sharded {library}", library)


def made(folder):
    folder.mkdir(exist_ok=True)
    return folder


def test_two_ranks_resume_exactly_and_fsdp2_resumes_on_other_ranks(tmp_path):
    launch_forks(resume_on_ranks, 2, tmp_path, backend="gloo")
    launch_forks(resume_on_other_ranks, 3 if loop_jobs.SOAK else 1, tmp_path, backend="gloo")


@pytest.mark.parametrize(
    "setting",
    [Setting(stateful=True, workers=1), Setting(dataset=Stream), Setting("fabric")],
    ids=str,
)
@pytest.mark.usefixtures("ckpt")
def test_watching_a_loader_changes_no_batch(monkeypatch, setting):
    watched = Loop(setting).run(2)
    for kind in type(watched.state["data"]).__mro__:
        for name in ("__init__", "__iter__"):
            if stock := getattr(vars(kind).get(name), "__wrapped__", None):
                monkeypatch.setattr(kind, name, stock)
    assert_same(Loop(setting).run(2).seen, watched.seen)


def test_a_library_is_watched_whenever_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "later_library.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []

    class Asking:
        """Another library's hook, which also lets the other finders search."""

        @classmethod
        def find_spec(cls, name, *args):
            others = sys.meta_path if name == "later_library" else ()
            specs = (each.find_spec(name, *args) for each in others if each is not cls)
            return next(filter(None, specs), None)

    monkeypatch.setattr(sys, "meta_path", [Asking, *sys.meta_path])
    after_import("later_library", lambda module: seen.append(module.VALUE))
    assert seen == []
    importlib.import_module("later_library")
    after_import("later_library", lambda module: seen.append(module.VALUE + 1))
    assert seen == [1, 2]


class Counting(torch.utils.data.Dataset):
    def __init__(self, offset=0):
        self.values, self.loaded = torch.arange(100) + offset, []

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.loaded.append(index)
        return self.values[index]


def prepared(dataset, **options):
    return loop_jobs.new_accelerator().prepare(DataLoader(dataset, **options))


def saved_after(ckpt, count):
    loader = prepared(Counting())
    for number, _ in enumerate(loader, 1):
        if number == 2:
            next(iter(loader))  # A look at the first batch is no new position.
        if number in {2, count}:
            ckpt.save(number, {"data": loader})
        if number == count:
            break
    return loader


def test_a_resume_loads_no_skipped_sample_and_can_be_saved_again(ckpt):
    saved_after(ckpt, 90)
    for _ in range(2):
        loader = prepared(dataset := Counting())
        step = ckpt.restore({"data": loader})
        ckpt.save(step + 1, {"data": loader})
    assert list(map(int, loader)) == dataset.loaded == [*range(90, 100)]
    ckpt.restore({"data": loader}, step=2)
    assert int(next(iter(loader))) == 2


def first_after_restore(ckpt):
    ckpt.restore(state := {"data": prepared(Counting())})
    return int(next(iter(state["data"])))


def test_a_pass_is_continued_if_the_job_was_stopped(run):
    with hr.Checkpointer(run, signals=["SIGUSR1"]) as ckpt:
        with contextlib.suppress(ZeroDivisionError):
            try:
                for batch in (loader := prepared(Counting())):
                    1 / (int(batch) - 2)
            finally:
                ckpt.save(0, {"data": loader})
        assert first_after_restore(ckpt) == 3
        for batch in loader:
            if batch == 4:
                signal.raise_signal(signal.SIGUSR1)
            if ckpt.stopping():
                break
        ckpt.save(1, {"data": loader})
        assert first_after_restore(ckpt) == int(batch) + 1


def test_a_break_that_may_have_been_a_stop_is_reported(ckpt):
    loader = prepared(Counting())
    list(itertools.islice(loader, 5))
    ckpt.save(0, {"data": loader})
    with pytest.warns(UserWarning, match="data starts a new pass.* at batch 5"):
        assert first_after_restore(ckpt) == 0
    list(itertools.islice(loader, 5))
    ckpt.save(1, {"data": loader})
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert first_after_restore(ckpt) == 0


def test_a_look_after_the_restore_is_refused(ckpt):
    def job():
        loader = prepared(Counting())
        ckpt.restore({"data": loader})
        next(iter(loader))
        next(batches := iter(loader))
        ckpt.save(0, {"data": loader})
        batches.close()

    job()
    with pytest.raises(hr.MismatchError, match="data has lost its restored position to a look"):
        job()


def test_nothing_is_recorded_until_there_is_a_checkpointer(run, monkeypatch):
    class Proxy:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError(name)

    monkeypatch.setattr(recording, "has_checkpointer", False)
    monkeypatch.setattr(_passes.Pass, "begin", None)
    model = Loop(Setting("fabric")).run(1).state["model"]
    assert not any(vars(each.grad) for each in model.parameters())
    loader, persistent = prepared(Counting()), prepared([0], num_workers=1, persistent_workers=True)
    loader.dataset.remote = Proxy()
    next(batches := iter(loader))
    list(persistent)
    with hr.Checkpointer(run) as ckpt:
        for each, what in ((loader, "pass"), (persistent, "persistent workers")):
            with pytest.raises(hr.UsageError, match=f"its {what} began before there was a Check"):
                ckpt.save(0, {"data": each})
        batches.close()
        ckpt.save(0, {"data": loader})


@pytest.mark.usefixtures("ckpt")
def test_a_recorded_loader_can_be_copied():
    list(loader := prepared(Counting()))
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 100
    loader = loop_jobs.new_fabric().setup_dataloaders(DataLoader(Counting()))
    next(batches := iter(loader))
    for each in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert list(map(int, each)) == [*range(100)]
    assert int(next(batches)) == 1


def test_an_unknown_release_can_still_be_imported(monkeypatch):
    name = "lightning_fabric.wrappers"
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    monkeypatch.setattr(_loops, "_WATCHERS", {name: "_fabric"})
    with pytest.warns(UserWarning, match=f"does not know this release of {name}"):
        _loops.watch_libraries()


def test_another_epoch_starts_from_its_beginning(ckpt):
    loader = saved_after(ckpt, 5)
    ckpt.restore({"data": loader})
    loader.set_epoch(1)
    assert len(list(loader)) == 100


def test_other_batches_than_before_the_save_are_refused(ckpt):
    saved_after(ckpt, 5)
    state = {"data": prepared(Counting(offset=1))}
    ckpt.restore(state)
    with pytest.raises(hr.MismatchError, match=r"data gives another batch 5 .*strict=False"):
        next(iter(state["data"]))
    ckpt.restore(state, strict=False)
    with pytest.warns(UserWarning, match="data gives another batch"):
        assert int(next(iter(state["data"]))) == 6


def test_a_cache_of_the_dataset_is_left_alone(ckpt):
    class Cached(Counting):
        shard = None

        def __init__(self):
            self.number = -1

        def __getitem__(self, index):
            if self.number != index // 10:
                self.number, self.shard = index // 10, torch.arange(10) + index // 10 * 10
            return self.shard[index % 10]

    old, new = prepared(Cached()), prepared(Cached())
    next(batches := iter(old)).resize_(1000)
    ckpt.save(0, {"data": old})
    ckpt.restore({"data": new})
    assert list(map(int, new)) == list(map(int, batches)) == [*range(1, 100)]


def test_a_loader_with_its_own_iterator_keeps_its_own_state(ckpt):
    class Own(DataLoader):
        position = 0

        def __iter__(self):
            yield from range(self.position, 3)

    loader = loop_jobs.new_fabric().setup_dataloaders(Own(range(3), num_workers=1))
    assert list(loader) == [0, 1, 2]
    with pytest.raises(hr.UsageError, match=r"save data: a .*Own iterates in a way of its own"):
        ckpt.save(0, {"data": loader})
    Own.state_dict = lambda _: {"position": 2}
    Own.load_state_dict = lambda self, state: vars(self).update(state)
    TYPES.clear()
    ckpt.save(0, {"data": loader})
    ckpt.restore({"data": loader})
    assert list(loader) == [2]


def test_gradients_that_a_step_has_used_are_not_saved(ckpt):
    loop = Loop(Setting("fabric")).run(1)
    assert all(each.grad is not None for each in loop.state["model"].parameters())
    ckpt.save(0, loop.state).wait()
    assert "accumulation" not in ckpt.load()["optim"]


def test_what_cannot_be_resumed_is_refused_by_name(ckpt):
    loader = prepared(Counting())
    for _ in skip_first_batches(loader, 99):
        with pytest.raises(hr.UsageError, match=r"save data: the loop uses skip_first_batches"):
            ckpt.save(0, {"data": loader})
    for _ in type(loader).__iter__.__wrapped__(loader := prepared(range(1))):
        with pytest.raises(hr.UsageError, match="save data: it began before headrace was imported"):
            ckpt.save(0, {"data": loader})

    loop = Loop(Setting())
    ckpt.save(0, loop.state)
    loop.accelerator.state.distributed_type = DistributedType.FSDP
    loop.accelerator.state.fsdp_plugin = types.SimpleNamespace(fsdp_version=1)
    with pytest.raises(hr.UsageError, match="save optim: it is prepared for FSDP1"):
        ckpt.save(1, loop.state)
    with pytest.raises(hr.MismatchError, match="optim is prepared for FSDP1"):
        ckpt.restore(loop.state)

    model = Loop(Setting("fabric")).state["model"]
    model._strategy = strategies.FSDPStrategy()
    with pytest.raises(hr.UsageError, match="save model: it is set up for FSDPStrategy"):
        ckpt.save(1, {"model": model})


ACCELERATE, FABRIC = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/loops.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize("example", [ACCELERATE, FABRIC], ids=["Accelerate", "Fabric"])
def test_the_examples_resume_exactly(tmp_path, monkeypatch, example):
    def run_example(folder, epochs):
        monkeypatch.chdir(made(tmp_path / folder))
        loop_jobs.seed(0)
        model, scaler = loop_jobs.network(), torch.amp.GradScaler("cpu", growth_interval=2)
        optim = torch.optim.AdamW(model.parameters())
        names = {"hr": hr, "model": model, "optim": optim, "loader": Setting().loader()}
        names |= {"sched": torch.optim.lr_scheduler.StepLR(optim, 2), "epochs": epochs}
        names["fabric"] = loop_jobs.new_fabric(plugins=MixedPrecision("16-mixed", "cpu", scaler))
        names["accelerator"] = loop_jobs.new_accelerator(gradient_accumulation_steps=2)
        names["accelerator"].scaler = scaler
        exec(example, names | {"steps": 7 * epochs})
        return dict(model.state_dict()), scaler.get_scale()

    run_example("resumed", 2)
    assert_same(run_example("resumed", 3), run_example("unbroken", 3))


def test_private_names_are_used_only_in_compat():
    found = set().union(*private_names_outside(_compat).values())
    own = {"_accelerate", "_fabric", "_flatten", "_fill", "_iterate", "_load", "_state"}
    assert found <= own | {"_is_unrecorded"}
