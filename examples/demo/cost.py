"""Times the checkpoints of this job beside `torch.save`.

Both times are read directly from the clock. The training time that a save costs is a difference
between noisy steps, and needs the many samples of `make bench`.
"""

import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate
from tqdm import trange

import headrace as hr
from examples.demo.training import FineTuning, Recipe

SAVES = 5


class Timing(NamedTuple):
    """Seconds from the call until it returned, and until the checkpoint was synced to disk."""

    returned: float
    durable: float


def time_headrace(job: FineTuning, ckpt: hr.Checkpointer, step: int) -> Timing:
    """Saves the job, and trains on until the checkpoint is committed."""

    def seconds_until_commit() -> float:
        task.wait()
        return time.perf_counter() - start

    start = time.perf_counter()
    task = ckpt.save(step, {"model": job.model, "optim": job.optim})
    returned = time.perf_counter() - start
    with ThreadPoolExecutor(max_workers=1) as watcher:
        durable = watcher.submit(seconds_until_commit)
        while not durable.done():
            job.step()
    ckpt.wait()  # Deleting the previous checkpoint must not slow torch.save down.
    return Timing(returned, durable.result())


def time_torch_save(job: FineTuning, path: Path) -> Timing:
    with path.open("wb") as file:
        start = time.perf_counter()
        torch.save({"model": job.model.state_dict(), "optim": job.optim.state_dict()}, file)
        returned = time.perf_counter() - start
        file.flush()
        os.fsync(file.fileno())
        return Timing(returned, time.perf_counter() - start)


def median_and_range(seconds: tuple[float, ...]) -> str:
    return f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"


def describe_cost(recipe: Recipe, directory: Path) -> Iterator[str]:
    job = FineTuning(recipe)
    baseline = directory / "torch.pt"
    timings: dict[str, list[Timing]] = {"headrace": [], "torch.save": []}
    with hr.Checkpointer(directory / "headrace", keep=1) as ckpt:
        for step in trange(SAVES, desc=f"{'timing':12}", unit="save"):
            job.step()
            timings["headrace"].append(time_headrace(job, ckpt, step))
            timings["torch.save"].append(time_torch_save(job, baseline))

    gigabytes = baseline.stat().st_size / 1e9
    yield f"\nSeconds for a checkpoint of {gigabytes:.2f} GB (median and range of {SAVES} saves):\n"
    rows = [
        (saver, *map(median_and_range, zip(*samples, strict=True)))
        for saver, samples in timings.items()
    ]
    yield tabulate(rows, headers=["", "inside the call", "until durable"])
    yield (
        "\nTraining went on while headrace wrote, and shared the cores with it."
        "\n`make bench` measures the training time that this costs."
    )
