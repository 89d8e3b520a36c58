"""The host's global random generators, in this process and in a loader's workers."""

import pickle
import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

_PROBED_SAMPLES = 16


def host_generators() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002


def set_host_generators(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])  # noqa: NPY002
    torch.set_rng_state(states[2])


def workers_draw(loader: Any) -> bool:
    """Whether the loader's workers draw random numbers, as judged by one batch in a new worker."""
    if not getattr(loader, "num_workers", 0):
        return False
    if isinstance(loader.dataset, IterableDataset):
        return False  # Its skipped batches are loaded in any case.
    probe = _Probe(loader.collate_fn, loader.worker_init_fn)
    try:
        [has_drawn] = DataLoader(
            loader.dataset,
            batch_sampler=[list(range(min(len(loader.dataset), _PROBED_SAMPLES)))],
            num_workers=1,
            collate_fn=probe.collate,
            worker_init_fn=probe.start,
            multiprocessing_context=loader.multiprocessing_context,
        )
    except Exception:  # The dataset may take other indices, or the collator other batches.
        return True
    return bool(has_drawn)


class _Probe:
    """Runs in a worker, and gives in place of a batch whether the generators have moved."""

    def __init__(self, collate: Any, start: Any) -> None:
        self._collate, self._start = collate, start
        self._at_start = b""

    def start(self, worker: int) -> None:
        if self._start:
            self._start(worker)
        self._at_start = _generators_as_bytes()

    def collate(self, samples: Any) -> bool:
        self._collate(samples)
        return _generators_as_bytes() != self._at_start


def _generators_as_bytes() -> bytes:
    python, numpy, ours = host_generators()
    return pickle.dumps((python, numpy)) + bytes(ours.numpy())
