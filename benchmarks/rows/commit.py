"""How the metadata of a commit and of a restore grows with the ranks: see commit_timer.cpp."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.estimate import Estimate
from benchmarks.figure import Figure, Target
from benchmarks.settings import Settings, rotated

TIMER = Path(__file__).parents[2] / "build/dev/benchmarks/commit_timer"
FEW, MANY, TENSORS = 512, 4096, 1000
# The numbers that the timer prints, each with its unit.
COSTS = {
    "commit": "s",
    "messages to rank 0": "MB",
    "manifest": "MB",
    "a rank's time on metadata at a restore": "s",
    "a rank's reads of metadata at a restore": "MB",
    "a rank's time on metadata at a resized restore": "s",
    "a rank's reads of metadata at a resized restore": "MB",
}


def measure(settings: Settings) -> Iterator[Figure]:
    if not TIMER.exists():
        raise FileNotFoundError(f"{TIMER} is missing; `make bench` builds it")
    costs: dict[int, dict[str, list[float]]] = {
        ranks: {name: [] for name in COSTS} for ranks in (FEW, MANY)
    }
    for index in settings.each_round():
        for ranks in rotated([FEW, MANY], index):
            with TemporaryDirectory(dir=settings.directory) as folder:
                command = [TIMER, max(settings.size(ranks), 4), TENSORS, folder]
                printed = subprocess.check_output(list(map(str, command))).split()
            for (name, unit), number in zip(COSTS.items(), printed, strict=True):
                costs[ranks][name].append(float(number) / (1e6 if unit == "MB" else 1))

    for ranks, samples in costs.items():
        for name, unit in COSTS.items():
            target: Target | None = ("<=", 1) if (name, ranks) == ("commit", MANY) else None
            yield Figure(f"{name}, {ranks:,} ranks", Estimate.median(samples[name]), unit, target)
    # A tenth is allowed for the longer numbers, and for the caches.
    what, most = f"{MANY // FEW} times the ranks", 1.1 * MANY / FEW
    for name in ("commit", "manifest"):
        ratio = Estimate.paired_ratio(costs[MANY][name], costs[FEW][name])
        yield Figure(f"{name}, {what}", ratio, "x", ("<=", most))
