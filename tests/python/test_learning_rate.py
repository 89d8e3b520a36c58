"""A run that resumes with another learning rate."""

import pytest
import torch
import transformers
from accelerate.scheduler import AcceleratedScheduler
from torch.optim import lr_scheduler as schedules

import headrace as hr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Each takes the optimizer, and the factor by which all of its rates differ from the first run's.
SCHEDULERS = {
    "step": lambda optim, _: schedules.StepLR(optim, 3, 0.5),
    "cosine": lambda optim, k: schedules.CosineAnnealingLR(optim, 7, eta_min=0.01 * k),
    "restarts": lambda optim, k: schedules.CosineAnnealingWarmRestarts(optim, 5, eta_min=0.01 * k),
    "one cycle": lambda optim, k: schedules.OneCycleLR(optim, [0.1 * k, 0.2 * k], total_steps=13),
    "cyclic": lambda optim, k: schedules.CyclicLR(optim, [0.1 * k, 0.2 * k], 0.5 * k, 2),
    "plateau": lambda optim, k: schedules.ReduceLROnPlateau(optim, "min", 0.5, 4, min_lr=0.04 * k),
    "sequential": lambda optim, k: schedules.SequentialLR(
        optim,
        [schedules.LinearLR(optim, 0.1, 1, 5), schedules.CosineAnnealingLR(optim, 7, 0.01 * k)],
        [5],
    ),
    "chained": lambda optim, _: schedules.ChainedScheduler(
        [schedules.ConstantLR(optim, 0.5, 5), schedules.ExponentialLR(optim, 0.9)]
    ),
    "transformers": lambda optim, _: transformers.get_cosine_schedule_with_warmup(optim, 5, 13),
}


class Run:
    def __init__(self, kind, factor=1.0, rate=float):
        self.model = torch.nn.Linear(2, 2)
        groups = [
            {"params": [self.model.weight], "lr": rate(0.1 * factor)},
            {"params": [self.model.bias], "lr": rate(0.2 * factor)},
        ]
        self.optim = torch.optim.SGD(groups, momentum=0.9)
        self.sched = SCHEDULERS[kind](self.optim, factor) if kind else None
        self.state = {"model": self.model, "optim": self.optim, "sched": self.sched}

    def rates(self, steps):
        """Trains, and gives the rates that each step used."""
        used = []
        for _ in range(steps):
            used += [float(group["lr"]) for group in self.optim.param_groups]
            self.optim.step()
            self.sched.step(*[1.0] * isinstance(self.sched, schedules.ReduceLROnPlateau))
        return used


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_the_schedule_goes_on_as_if_it_had_begun_with_the_new_rate(ckpt, kind):
    first = Run(kind)
    first.rates(3)
    ckpt.save(3, first.state)
    used = []
    for step in (7, 11):  # The same script resumes twice.
        run = Run(kind)
        ckpt.restore(run.state)
        hr.torch.set_lr(run.optim, [0.025, 0.05], run.sched)
        assert run.sched.get_last_lr() == [group["lr"] for group in run.optim.param_groups]
        used += run.rates(4)
        ckpt.save(step, run.state)
    assert used == pytest.approx(Run(kind, 0.25).rates(11)[6:], rel=1e-9)


def test_groups_change_by_their_own_factors_behind_a_wrapper():
    run, old = Run("transformers"), Run("transformers").rates(6)
    hr.torch.set_lr(run.optim, [0.1, 0.4], AcceleratedScheduler(run.sched, run.optim))
    assert run.rates(6) == pytest.approx([rate * (1 + i % 2) for i, rate in enumerate(old)])


def test_a_rate_that_is_a_tensor_changes_in_place():
    run = Run("restarts", rate=torch.tensor)
    live = run.optim.param_groups[0]["lr"]
    hr.torch.set_lr(run.optim, [0.2, 0.4], run.sched)
    assert run.optim.param_groups[0]["lr"] is live
    assert run.rates(6) == pytest.approx(Run("restarts", 2).rates(6))


def test_with_no_scheduler_the_rate_is_simply_set():
    optim = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), 0.0)
    for rate in (0.5, 0.25):
        hr.torch.set_lr(optim, rate)
        assert optim.param_groups[0]["lr"] == rate
    run = Run("sequential")
    hr.torch.set_lr(run.optim, [1, 2], [])
    assert run.rates(1) == [1, 2]


class OwnPeak(schedules.LRScheduler):
    def get_lr(self):
        return [0.3, 0.3]


@pytest.mark.parametrize(
    ("lr", "scheduler", "words"),
    [
        ([1, 2], lambda _: None, "would undo the new rate"),
        (1, lambda run: run.sched, r"base rates \[0.1, 0.2\].*one rate for each"),
        ([1], lambda run: run.sched, "one rate for each"),
        ([1, -2], lambda run: run.sched, "at least 0"),
        ([1, 1], lambda run: run.sched, "one eta_min"),
        ([1, 2], lambda _: Run("step").sched, "another optimizer"),
        ([1, 2], lambda _: object(), "where a object keeps"),
        ([1, 2], lambda run: OwnPeak(run.optim), "where a OwnPeak keeps"),
    ],
)
def test_what_would_not_hold_is_refused_and_changes_nothing(lr, scheduler, words):
    run = Run("cosine")
    given = scheduler(run)
    before = run.optim.state_dict(), run.sched.state_dict()
    with pytest.raises(hr.UsageError, match=words):
        hr.torch.set_lr(run.optim, lr, given)
    assert (run.optim.state_dict(), run.sched.state_dict()) == before
