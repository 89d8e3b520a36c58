"""The type handlers for what `Accelerator.prepare` returns.

Its models, schedulers and scalers need none, since they are PyTorch's or have a state dict.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from headrace._loops import _compat, _gradients, _workers
from headrace._loops._loaders import UNTRACKED, LoaderTracker, Progress
from headrace._loops._passes import Pass, Source
from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import SavedEntry
from headrace._state._type_registry import Node, TypeHandler, register_type, subclass_of

# The accelerator of each prepared optimizer. It counts the batches of an accumulation.
_accelerators: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def watch(module: Any) -> None:
    """Watches Accelerate's classes. `module` is `accelerate.accelerator`."""
    from accelerate import data_loader

    _ShardTracker.watch(data_loader.DataLoaderShard)
    _DispatchTracker.watch(data_loader.DataLoaderDispatcher)
    if hasattr(data_loader, "DataLoaderAdapter"):
        _watch_early_iterators(data_loader.DataLoaderAdapter, data_loader.DataLoaderDispatcher)
    optimizer = module.AcceleratedOptimizer
    _gradients.watch_steps(optimizer, lambda each: each.gradient_state.sync_gradients)
    _watch_owners(module.Accelerator)
    register_type(
        subclass_of(optimizer), TypeHandler(_flatten_optimizer, _fill_optimizer), first=True
    )


# Loaders


class _LeftLoader:
    """Stands in for a loader that the saved run had left early, as in a short evaluation.

    Accelerate takes such a loader for the active one, and so ends no accumulation with the epoch.
    """

    dataset = None

    def __init__(self, end_of_dataloader: bool, remainder: int) -> None:
        self.end_of_dataloader, self.remainder = end_of_dataloader, remainder


class _ShardTracker(LoaderTracker):
    INNER, EPOCH, LOOKS_AHEAD = "base_dataloader", "iteration", True
    # What held the sampler when a stateful loader made its first iterator, and that sampler.
    early_samplers: tuple[tuple[Any, Any], ...] = ()

    def has_given_last_batch(self, wrapper: Any) -> bool:
        return bool(wrapper.end_of_dataloader)

    def is_set_to_other_epoch(self, wrapper: Any, saved: int) -> bool:
        return bool(wrapper.iteration != saved)

    @classmethod
    def obstacle(cls, wrapper: Any, *, is_tracked: bool) -> str | None:
        active = wrapper.gradient_state.active_dataloader
        if active is wrapper and not is_tracked:
            return UNTRACKED
        is_skipping = type(getattr(active, "batch_sampler", None)).__name__ == "SkipBatchSampler"
        is_copy = active is not None and active.dataset is wrapper.dataset
        if is_copy and (is_skipping or active.skip_batches):
            return (
                "the loop uses skip_first_batches; remove that, since a restore sets the position"
            )
        return None

    def surroundings(self, wrapper: Any) -> Any:
        active = wrapper.gradient_state.active_dataloader
        is_own = active is None or active is wrapper
        return None if is_own else (active.end_of_dataloader, active.remainder)

    def put_surroundings(self, wrapper: Any, saved: Any) -> None:
        if saved:
            self._left_loader = _LeftLoader(*saved)  # Accelerate refers to it weakly.
            _compat.make_active(wrapper.gradient_state, self._left_loader)

    @contextlib.contextmanager
    def while_creating(self, progress: Progress) -> Iterator[None]:
        """Puts back the sampler of an early iterator, which `prepare` may since have replaced."""
        holders = self.early_samplers if progress.extra.get("is_early") else ()
        present = [(holder, holder.sampler) for holder, _ in holders]
        for holder, sampler in holders:
            holder.sampler = sampler
        try:
            yield
        finally:
            for holder, sampler in present:
                holder.sampler = sampler


class _DispatchTracker(_ShardTracker):
    """Rank 0 fetches the batches of all ranks, and the others fetch none."""

    def fetches_per_batch(self, wrapper: Any) -> int:
        if wrapper.state.process_index != 0:
            return 0
        is_one_fetch = wrapper.split_batches or getattr(wrapper, "submesh_tp", None)
        return 1 if is_one_fetch else int(wrapper.state.num_processes)

    @contextlib.contextmanager
    def while_starting(self, wrapper: Any, progress: Progress) -> Iterator[None]:
        """Keeps the first samples of the pass, with which the wrapper pads its last batch."""
        from accelerate.utils import recursively_apply

        stock = wrapper.slice_fn

        def take_padding(*args: Any, **kwargs: Any) -> Any:
            wrapper.slice_fn = stock
            padding = stock(*args, **kwargs)
            if "padding" in progress.extra:
                saved = iter(progress.extra["padding"])
                return recursively_apply(lambda each: next(saved).to(each.device), padding)
            kept = progress.extra["padding"] = []
            recursively_apply(lambda each: kept.append(each.to("cpu", copy=True)), padding)
            return padding

        if wrapper.state.num_processes > 1 and not _compat.drops_last(wrapper):
            wrapper.slice_fn = take_padding
        try:
            yield
        finally:
            wrapper.slice_fn = stock


def _watch_early_iterators(adapter: Any, dispatcher: type) -> None:
    """Records the first pass of a stateful loader, whose iterator the constructor makes."""
    stock = adapter.__init__

    @functools.wraps(stock)
    def initialize(wrapper: Any, dataset: Any, *args: Any, **settings: Any) -> None:
        if args or not settings.get("use_stateful_dataloader"):
            stock(wrapper, dataset, *args, **settings)
            return
        source = Source(settings | {"dataset": dataset}, is_stateful_loader=True)
        is_dispatched = issubclass(type(wrapper), dispatcher)
        tracker = (_DispatchTracker if is_dispatched else _ShardTracker)(source)
        tracker.early_samplers = tuple(_samplers_in(settings))
        tracker.progress = Progress(Pass(source), settings.get("iteration", 0))
        tracker.progress.extra["is_early"] = True
        tracker.progress.inner.note_creation()
        changes = source.reporting_settings(settings)
        stock(wrapper, dataset, **settings | changes)
        loader = vars(wrapper.base_dataloader)
        if changes:
            loader.update({name: settings.get(name) for name in changes})
            _workers.receive_reports(loader[_compat.ITERATOR], source.reports)
        tracker.attach(wrapper)

    adapter.__init__ = initialize


def _samplers_in(settings: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    holder = settings.get("batch_sampler")
    holder = settings.get("sampler") if holder is None else holder
    while holder is not None:
        if hasattr(holder, "sampler"):
            yield holder, holder.sampler
        holder = getattr(holder, "batch_sampler", None)


# Optimizers


def _watch_owners(accelerator: Any) -> None:
    stock = accelerator.prepare_optimizer

    @functools.wraps(stock)
    def prepare_optimizer(owner: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = stock(owner, *args, **kwargs)
        _accelerators[optimizer] = weakref.ref(owner)
        return optimizer

    accelerator.prepare_optimizer = prepare_optimizer


def _owner_of(optimizer: Any) -> Any:
    return _accelerators[optimizer]() if optimizer in _accelerators else None


def _unsupported(optimizer: Any) -> str | None:
    state = optimizer.accelerator_state
    kind = state.distributed_type.value
    if kind == "FSDP" and getattr(state.fsdp_plugin, "fsdp_version", 1) == 1:
        return "is prepared for FSDP1; set fsdp_version=2, or use accelerator.save_state"
    if kind in {"DEEPSPEED", "MEGATRON_LM", "XLA"}:
        return f"is prepared for {kind}, which has its own state; use accelerator.save_state"
    return None


def _flatten_optimizer(entry: FlatEntry, optimizer: Any, path: str) -> Node:
    if reason := _unsupported(optimizer):
        raise entry.refusal(path, f"it {reason}")
    owner, accumulation = _owner_of(optimizer), optimizer.gradient_state
    if owner is None and not accumulation.sync_gradients:
        raise entry.refusal(path, f"it is in the middle of an accumulation, and {UNTRACKED}")
    batches = 0 if owner is None else owner.step % accumulation.num_steps
    return _gradients.flatten(entry, optimizer.optimizer, path, batches)


def _fill_optimizer(entry: SavedEntry, node: Node, optimizer: Any, path: str) -> Any:
    def set_batches(count: int) -> None:
        if (owner := _owner_of(optimizer)) is not None:
            owner.step, owner.sync_gradients = count, count == 0
        elif count:
            raise ValueError(f"it was saved in the middle of an accumulation, and {UNTRACKED}")

    if reason := _unsupported(optimizer):
        entry.plan.mismatch(path, reason)
    else:
        _gradients.fill(entry, node, optimizer.optimizer, path, set_batches)
    return optimizer
