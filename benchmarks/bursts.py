"""Measures the training time that a saver costs.

The cost is small beside the noise of a step, and the machine's speed drifts. So saves come in
short bursts, and each burst is compared with the quiet steps just before and just after it:

    quiet quiet | save step ... save step ... (until idle) | quiet quiet

Within a burst, a save starts at the first step boundary after the last is durable. The burst goes
on until the old checkpoint is deleted too, so that no work is left to slow a quiet step. All the
time by which it exceeds as many quiet steps is charged to the saver.
"""

import itertools
import statistics
import time
from dataclasses import dataclass

from benchmarks.saver import Saver, Trainable
from benchmarks.timing import timed


@dataclass(frozen=True)
class Burst:
    saves: int
    steps: int
    saving_steps: int  # without those that only outwait the last deletion
    seconds: float
    quiet_step: float

    @property
    def lost_per_save(self) -> float:
        return (self.seconds - self.steps * self.quiet_step) / self.saves

    @property
    def steps_per_save(self) -> float:
        return self.saving_steps / self.saves

    @property
    def slowdown(self) -> float:
        """Of a job that saves back to back."""
        return self.lost_per_save / (self.steps_per_save * self.quiet_step)


class Bursts:
    def __init__(self, job: Trainable, quiet_steps: int = 2) -> None:
        self._job = job
        self._quiet_steps = quiet_steps
        self._save_numbers = itertools.count()
        for _ in range(2):  # the optimizer makes its state, and the allocator settles
            self._step()
        self.rest()

    def rest(self) -> None:
        """Takes new quiet steps. Call it after any other work between two bursts."""
        self._quiet = statistics.fmean(timed(self._step) for _ in range(self._quiet_steps))

    def run(self, saver: Saver, saves: int) -> Burst:
        start = time.perf_counter()
        started = steps = saving_steps = 0
        while started < saves or not saver.idle():
            if not saver.durable():
                saving_steps += 1
            elif started < saves:
                saver.save(next(self._save_numbers))
                started += 1
                saving_steps += 1
            self._step(saver)
            steps += 1
        saver.finish()
        seconds = time.perf_counter() - start

        before = self._quiet
        self.rest()
        return Burst(saves, steps, saving_steps, seconds, (before + self._quiet) / 2)

    def _step(self, saver: Saver | None = None) -> None:
        loss = self._job.backward()
        if saver is None:
            self._job.update()
        else:
            with saver.fence():
                self._job.update()
        loss.item()  # on a GPU, waits for the whole step
