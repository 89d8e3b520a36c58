"""Brings the variables of a loader's workers to the training process, and back on a resume.

A worker attaches its variables to a batch whenever they have changed, and the loader's iterator
takes them off again. Random augmentations then resume exactly without loading the skipped batches.
"""

import functools
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from headrace._loops._variables import Values, Variables

# By worker, its seed and its variables after its latest batch, pickled. No checkpoint has a pickle.
Reports = dict[int, bytes]


class _Reported(NamedTuple):
    batch: Any
    worker: int
    report: bytes


class _WorkerHooks:
    """Stands in for a loader's `worker_init_fn` and `collate_fn`. Each worker has its own copy."""

    def __init__(self, settings: Mapping[str, Any], reports: Reports, whole_dataset: bool) -> None:
        self._init: Callable[[int], None] | None = settings.get("worker_init_fn")
        self._collate = settings["collate_fn"]
        self._resumed = dict(reports)
        self._whole_dataset = whole_dataset
        self._sent = b""

    def start(self, worker: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        resumed = pickle.loads(self._resumed[worker]) if worker in self._resumed else None
        if resumed:
            object.__setattr__(info, "seed", resumed["seed"])  # It is frozen.
            torch.manual_seed(resumed["seed"])
        if self._init is not None:
            self._init(worker)
        parts = {"dataset": info.dataset, "collate_fn": self._collate}
        self._worker, self._seed = worker, info.seed
        self._variables = Variables(parts, whole_dataset=self._whole_dataset)
        if resumed:
            self._variables.put(resumed["variables"])

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if not self._sent:
            self._variables.search()
        values: Values = self._variables.without_settings(self._variables.get())
        report = pickle.dumps({"seed": self._seed, "variables": values})
        if report == self._sent:
            return batch
        self._sent = report
        return _Reported(batch, self._worker, report)


def reporting_settings(
    settings: Mapping[str, Any], resumed: Reports, *, whole_dataset: bool
) -> dict[str, Any]:
    """Returns the settings to change in a loader, so that its workers report and resume."""
    are_processes = settings.get("worker_method", "multiprocessing") == "multiprocessing"
    if not (settings.get("num_workers") and settings.get("collate_fn") and are_processes):
        return {}
    hooks = _WorkerHooks(settings, resumed, whole_dataset)
    return {"worker_init_fn": hooks.start, "collate_fn": hooks.collate}


def receive_reports(iterator: Any, reports: Reports) -> None:
    """Makes the iterator put the workers' reports in `reports`, and give plain batches.

    The iterator itself is changed, because persistent workers also serve the unprepared loader.
    """
    if not hasattr(iterator, "headrace_reports"):
        iterator.__class__ = _receiving(iterator.__class__)
    iterator.headrace_reports = reports


@functools.cache
def _receiving(kind: Any) -> type:
    def next_batch(iterator: Any) -> Any:
        item = kind.__next__(iterator)
        if type(item) is not _Reported:
            return item
        iterator.headrace_reports[item.worker] = item.report
        return item.batch

    return type(kind.__name__, (kind,), {"__next__": next_batch})


def to_state(reports: Reports) -> dict[int, Any]:
    return {worker: pickle.loads(report) for worker, report in sorted(reports.items())}


def from_state(state: Mapping[int, Any]) -> Reports:
    return {worker: pickle.dumps(each) for worker, each in state.items()}
