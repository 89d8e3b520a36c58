"""Savers that take turns on one job, and what each has cost it."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.bursts import Burst, Bursts
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure, Target
from benchmarks.saver import Saver, Trainable
from benchmarks.settings import rotated

SAVES_IN_A_BURST = 2


class Contest:
    def __init__(
        self,
        label: str,
        job: Trainable,
        ours: Saver,
        others: Iterable[Saver],
        saves_in_a_burst: int = SAVES_IN_A_BURST,
    ) -> None:
        self._saves_in_a_burst = saves_in_a_burst
        self._label = label
        self._ours = ours
        self._bursts = Bursts(job)
        self._taken: dict[Saver, list[Burst]] = {saver: [] for saver in (ours, *others)}

    def first_saves(self, savers: Iterable[Saver]) -> Iterator[Figure]:
        """They set up threads and memory, and count towards nothing else."""
        for saver in savers:
            lost = Estimate(self._bursts.run(saver, saves=1).lost_per_save)
            yield Figure(f"{self._label}: lost to the first save, {saver.name}", lost, "s")

    def play(self, turns: Sequence[Saver], round_index: int) -> None:
        for saver in rotated(turns, round_index):
            self._taken[saver].append(self._bursts.run(saver, self._saves_in_a_burst))

    def lost(self, saver: Saver) -> Estimate:
        return Estimate.mean([burst.lost_per_save for burst in self._taken[saver]])

    def results(self) -> Iterator[Figure]:
        quiet = Estimate.median([burst.quiet_step for burst in self._taken[self._ours]])
        yield Figure(f"{self._label}: a step with no save", quiet, "s")
        for saver, bursts in self._taken.items():
            yield Figure(f"{self._label}: lost per checkpoint, {saver.name}", self.lost(saver), "s")
            steps = Estimate.mean([burst.steps_per_save for burst in bursts])
            yield Figure(f"{self._label}: steps per checkpoint, {saver.name}", steps, "")

    def ratio(self, peer: Saver, target: Target | None) -> Figure:
        ratio = self.lost(self._ours).over(self.lost(peer))
        return Figure(f"{self._label}: time lost, ours / {peer.name}", ratio, "x", target)
