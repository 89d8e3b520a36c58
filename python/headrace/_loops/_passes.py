"""Records a pass over a PyTorch loader as it goes, and resumes one from that record.

A resume sets the variables that the pass began with, so the sampler draws the same order. It then
goes to the latest *start*: a point from which the loader can go on without the batches before it.
From there it repeats the fetches up to the latest, each with the variables that it had, and checks
that they give the same batches.

| The dataset | Its starts |
|---|---|
| Has an index | Each batch that goes to the first worker. Earlier indices are skipped. |
| Is iterable, with a state dict that the loader saves | Each of the loader's snapshots |
| Is any other iterable | The beginning |
"""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from headrace._loops import _compat, _fingerprint, _workers
from headrace._loops._variables import Values, Variables
from headrace._state._type_registry import is_stateful


class Source:
    """What the passes over one loader share. `settings` are its arguments, or its attributes."""

    def __init__(self, settings: Mapping[str, Any], *, is_stateful_loader: bool) -> None:
        dataset = settings["dataset"]
        saves_dataset = is_stateful_loader and is_stateful(type(dataset))
        self.is_indexed = not isinstance(dataset, torch.utils.data.IterableDataset)
        self.has_snapshots = saves_dataset and not self.is_indexed
        self.workers: int = settings.get("num_workers", 0)
        self.is_persistent = bool(self.workers and settings.get("persistent_workers"))
        self._whole_dataset = saves_dataset and self.is_indexed
        self.variables = Variables(settings, whole_dataset=self._whole_dataset)
        self.reports: _workers.Reports = {}
        self.has_unrecorded_workers = False

    def end_pass(self, loader: Any) -> None:
        """Brings the reports up to date, since persistent workers run ahead of the loop."""
        if self.is_persistent and not _compat.has_unused_iterator(loader):
            _compat.receive_prefetched(vars(loader).get(_compat.ITERATOR))

    def reporting_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        whole_dataset = self._whole_dataset
        return _workers.reporting_settings(settings, self.reports, whole_dataset=whole_dataset)


class Pass:
    """One pass over a loader."""

    def __init__(self, source: Source) -> None:
        self.ahead = 0  # How many batches the loader's wrapper fetches before it needs them.
        self._source = source
        self._fetches = 0
        # The variables when the iterator was made, and at the first fetch if that draws the order.
        self._at_creation: Values | None = None
        self._at_first_fetch: Values | None = None
        self._reuses_workers = False
        self._starts: collections.deque[dict[str, Any]] = collections.deque()
        self._latest: collections.deque[dict[str, Any]] = collections.deque()

    def note_creation(self) -> None:
        """Records the variables. Call this just before the loader makes its iterator."""
        self._source.variables.search()
        self._at_creation = self._source.variables.get()

    def begin(self, loader: Any, resumed_workers: _workers.Reports | None = None) -> Iterator[Any]:
        """Begins the pass, with persistent workers as an earlier process left them, if given."""
        source, is_resumed = self._source, resumed_workers is not None
        if self._at_creation is None or not _compat.has_unused_iterator(loader):
            source.end_pass(loader)
            self.note_creation()
            has_workers = source.is_persistent and vars(loader).get(_compat.ITERATOR) is not None
            self._reuses_workers = has_workers or is_resumed
            if not has_workers:
                source.reports = dict(resumed_workers or {})
        return self._batches(loader, self._iterator(loader, 0 if is_resumed else None))

    def state(self, position: int) -> dict[str, Any]:
        """Returns the record for a resume whose first batch is the fetch number `position`."""
        position = min(position, self._fetches)
        repeated = max(0, min(position, self._fetches - 1))
        starts = [each for each in self._starts if each["fetch"] <= repeated]
        start = starts[-1] if starts else {"fetch": 0, "workers": {}, "loader": None}
        kept = self._source.variables.without_settings
        return {
            "position": position,
            "at_creation": kept(self._at_creation or {}),
            "at_first_fetch": self._at_first_fetch and kept(self._at_first_fetch),
            "reuses_workers": self._reuses_workers,
            "start": start | {"workers": _workers.to_state(start["workers"])},
            "latest": [
                each | {"variables": kept(each["variables"])}
                for each in self._latest
                if each["fetch"] >= repeated
            ],
        }

    def resume(
        self,
        loader: Any,
        saved: dict[str, Any],
        while_creating: contextlib.AbstractContextManager[object],
        on_difference: Callable[[int], None],
    ) -> Iterator[Any]:
        """Resumes the pass. It leaves the variables as they were after the latest fetch."""
        source, start = self._source, saved["start"]
        self._at_creation, self._at_first_fetch = saved["at_creation"], saved["at_first_fetch"]
        self._reuses_workers, self._fetches = saved["reuses_workers"], start["fetch"]
        source.reports = _workers.from_state(start["workers"])
        _compat.drop_iterator(loader)
        if start["loader"] is not None:
            loader.load_state_dict(copy.deepcopy(start["loader"]))
        with while_creating:
            source.variables.put(saved["at_creation"])
            iterator = self._iterator(loader, start["fetch"])
        if not source.workers and self._at_first_fetch:
            source.variables.put(self._at_first_fetch)
        elif not source.workers and saved["position"]:
            self._at_first_fetch = source.variables.get()

        latest = {each["fetch"]: each for each in saved["latest"]}
        ahead = []
        for number in range(start["fetch"], max(saved["position"], max(latest, default=-1) + 1)):
            if number in latest:
                source.variables.put(latest[number]["variables"])
            with contextlib.suppress(StopIteration):
                batch = self._fetch(loader, iterator)
                ahead += [batch] * (number >= saved["position"])
            now = self._latest[-1]["batch"]
            if number in latest and not _fingerprint.agree(latest[number]["batch"], now):
                on_difference(number)
                latest = {}
        return self._batches(loader, iterator, ahead)

    def _batches(self, loader: Any, iterator: Any, ahead: list[Any] | None = None) -> Iterator[Any]:
        while ahead:
            yield ahead.pop(0)
        with contextlib.suppress(StopIteration):
            while True:
                yield self._fetch(loader, iterator)

    def _fetch(self, loader: Any, iterator: Any) -> Any:
        source, number = self._source, self._fetches
        record = {"fetch": number, "variables": source.variables.get(), "batch": None}
        if number == 0 and not source.workers:
            self._at_first_fetch = record["variables"]  # type: ignore[assignment]
        snapshot = loader.state_dict() if source.has_snapshots else None
        if snapshot is not None:
            is_start = _compat.is_at_snapshot(snapshot)
            snapshot = snapshot if source.workers else copy.deepcopy(snapshot)
        else:
            is_start = number % (source.workers or 1) == 0 if source.is_indexed else number == 0
        if is_start:
            start = {"fetch": number, "workers": dict(source.reports), "loader": snapshot}
            self._starts.append(start)
        self._latest.append(record)
        for records in (self._starts, self._latest):
            if len(records) > self.ahead + 2:
                records.popleft()
        self._fetches += 1
        batch = next(iterator)
        record["batch"] = _fingerprint.fingerprint(batch)
        if number == 0:
            source.variables.search()
        return batch

    def _iterator(self, loader: Any, skipped: int | None) -> Any:
        """Returns the loader's iterator. `skipped` is None unless it resumes earlier work."""
        source, settings = self._source, vars(loader)
        changes = source.reporting_settings(settings)
        sampler = None
        if skipped is not None and source.is_indexed:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            sampler = changes[name] = _SkippingSampler(settings[name], skipped, source.variables)
            sampler.at_skip = None if source.workers else lambda: self._at_first_fetch
        if skipped is not None and self._reuses_workers:
            # Persistent workers had their seed already, so its draw must not affect the order.
            changes["generator"] = torch.Generator()
            if sampler is not None:
                sampler.at_iter = self._at_creation
        before = {name: settings[name] for name in changes}
        settings.update(changes)
        try:
            iterator = iter(loader)
        finally:
            settings.update(before)
        if sampler is not None:
            sampler.at_iter = None
        if "collate_fn" in changes:
            _workers.receive_reports(iterator, source.reports)
        return iterator


class _SkippingSampler:
    """Leaves out a sampler's first items, once. Persistent workers use it in later passes too."""

    def __init__(self, sampler: Any, count: int, variables: Variables) -> None:
        self._sampler, self._count, self._variables = sampler, count, variables
        # The variables to set as the sampler's iterator is made, and while it is advanced.
        self.at_iter: Values | None = None
        self.at_skip: Callable[[], Values | None] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.at_iter is not None:
            self._variables.put(self.at_iter)
        indices = iter(self._sampler)
        return self._after_skipping(indices) if self._count else indices

    def _after_skipping(self, indices: Iterator[Any]) -> Iterator[Any]:
        count, self._count = self._count, 0
        before = self._variables.get()
        if during := self.at_skip and self.at_skip():
            self._variables.put(during)
        collections.deque(itertools.islice(indices, count), maxlen=0)
        if during:
            self._variables.put(before)
        yield from indices
