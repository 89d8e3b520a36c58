"""The type handler for learning-rate schedulers."""

from collections.abc import Iterator
from typing import Any

from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import SavedEntry
from headrace._state._type_registry import Node
from headrace._state._unflatten import fill_stateful

_CYCLES = "headrace_cycles"


class _SchedulerState:
    """Adds the cycle of `CosineAnnealingWarmRestarts`, which Paddle omits, to a state dict."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> dict[str, Any]:
        cycles = [(each.T_cur, each.T_i) for each in self._restarting()]
        return dict(self._scheduler.state_dict()) | ({_CYCLES: cycles} if cycles else {})

    def set_state_dict(self, state: dict[str, Any]) -> None:
        cycles = state.pop(_CYCLES, ())
        self._scheduler.set_state_dict(state)
        for each, cycle in zip(self._restarting(), cycles, strict=False):
            each.T_cur, each.T_i = cycle

    def _restarting(self) -> Iterator[Any]:
        """Yields the schedulers with restarts, including those that a warm-up scheduler holds."""
        scheduler = self._scheduler
        while isinstance(scheduler, LRScheduler):
            if isinstance(scheduler, CosineAnnealingWarmRestarts):
                yield scheduler
            scheduler = getattr(scheduler, "learning_rate", None)


def flatten_scheduler(entry: FlatEntry, scheduler: LRScheduler, path: str) -> Node:
    return entry.flatten(_SchedulerState(scheduler).state_dict(), path)


def fill_scheduler(entry: SavedEntry, node: Node, scheduler: LRScheduler, path: str) -> Any:
    fill_stateful(entry, node, _SchedulerState(scheduler), path)
    return scheduler
