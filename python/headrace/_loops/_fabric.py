"""The type handlers for what Fabric's `setup` and `setup_dataloaders` return."""

from typing import Any

from headrace._loops import _compat, _gradients
from headrace._loops._loaders import UNTRACKED, LoaderTracker
from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import SavedEntry
from headrace._state._type_registry import Node, TypeHandler, register_type, subclass_of

# The strategies whose state is not in PyTorch's modules and optimizers.
_UNSUPPORTED = {"FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy"}


def watch(wrappers: Any) -> None:
    """Watches Fabric's classes. `wrappers` is the module of that name in either of its packages."""
    module, optimizer, loader = _compat.FABRIC_CLASSES(wrappers)
    _Tracker.watch(loader)
    _gradients.watch_steps(optimizer, lambda _: True)
    register_type(subclass_of(module), TypeHandler(_flatten_module, _fill_module), first=True)
    register_type(
        subclass_of(optimizer), TypeHandler(_flatten_optimizer, _fill_optimizer), first=True
    )


class _Tracker(LoaderTracker):
    INNER, EPOCH, LOOKS_AHEAD = _compat.FABRIC_LOADER, _compat.FABRIC_EPOCH, False

    def has_given_last_batch(self, _wrapper: Any) -> bool:
        return False

    def is_set_to_other_epoch(self, _wrapper: Any, _saved: int) -> bool:
        return False

    @classmethod
    def obstacle(cls, wrapper: Any, *, is_tracked: bool) -> str | None:
        return UNTRACKED if getattr(wrapper, cls.EPOCH) and not is_tracked else None


def _unsupported(wrapper: Any) -> str | None:
    names = (kind.__name__ for kind in type(_compat.strategy_of(wrapper)).__mro__)
    if name := next(filter(_UNSUPPORTED.__contains__, names), None):
        return f"is set up for {name}; use ModelParallelStrategy, or fabric.save and fabric.load"
    return None


def _flatten_module(entry: FlatEntry, module: Any, path: str) -> Node:
    from headrace.torch._state import _wrapper_aliases

    if reason := _unsupported(module):
        raise entry.refusal(path, f"it {reason}")
    _wrapper_aliases.note_users(module, entry.state)
    return entry.flatten(_compat.original_module(module), path)


def _fill_module(entry: SavedEntry, node: Node, module: Any, path: str) -> Any:
    if reason := _unsupported(module):
        entry.plan.mismatch(path, reason)
    else:
        entry.unflatten(node, _compat.original_module(module), path)
    return module


def _flatten_optimizer(entry: FlatEntry, optimizer: Any, path: str) -> Node:
    if reason := _unsupported(optimizer):
        raise entry.refusal(path, f"it {reason}")
    return _gradients.flatten(entry, optimizer.optimizer, path)


def _fill_optimizer(entry: SavedEntry, node: Node, optimizer: Any, path: str) -> Any:
    if reason := _unsupported(optimizer):
        entry.plan.mismatch(path, reason)
    else:
        _gradients.fill(entry, node, optimizer.optimizer, path, lambda _: None)
    return optimizer
