"""The private names of Accelerate, Fabric, PyTorch's loaders and FSDP2 that this package uses.

The resumes of tests/python/test_loops.py depend on each, and fail when a release changes one.
"""

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

# Fabric

FABRIC_CLASSES = attrgetter("_FabricModule", "_FabricOptimizer", "_FabricDataLoader")
FABRIC_LOADER, FABRIC_EPOCH = "_dataloader", "_num_iter_calls"
original_module = attrgetter("_original_module")
strategy_of = attrgetter("_strategy")

# Accelerate

drops_last = attrgetter("_drop_last")


def make_active(gradient_state: Any, loader: Any) -> None:
    gradient_state._add_dataloader(loader)


# Loaders

# A loader keeps its iterator here if its workers are persistent, or if it is stateful.
ITERATOR = "_iterator"
MAKE_ITERATOR = "_get_iterator"


def iterates_as_stock(loader: Any) -> bool:
    """Whether the loader makes its iterators as that of PyTorch or torchdata does."""
    methods = (getattr(type(loader), name, None) for name in ("__iter__", MAKE_ITERATOR))
    modules = (str(getattr(each, "__module__", "")) for each in methods)
    return all(each.startswith(("torch.", "torchdata.stateful_dataloader.")) for each in modules)


def has_unused_iterator(loader: Any) -> bool:
    """Whether a stateful loader has made its next iterator already, to give a state dict."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


def drop_iterator(loader: Any) -> None:
    """Makes the loader's next pass start with a new iterator, and from the beginning."""
    vars(loader).pop(MAKE_ITERATOR, None)  # The restore of a bare loader leaves an override.
    vars(loader)[ITERATOR] = None
    if hasattr(loader, "next_iter_state"):
        loader.next_iter_state = None
        loader.load_state_dict({})


def receive_prefetched(iterator: Any) -> None:
    """Takes the batches that an iterator has asked its workers for, and asks for no others."""
    if getattr(iterator, "_tasks_outstanding", 0) or getattr(iterator, "_task_info", None):
        iterator._sampler_iter = iter(())
        for _ in range(iterator._send_idx - iterator._rcvd_idx):
            # The program has left these batches, so it would not see their errors.
            with contextlib.suppress(Exception):
                next(iterator)


def is_at_snapshot(state: dict[str, Any]) -> bool:
    """Whether a stateful loader would resume from this state dict with the batch after it.

    It would repeat the batches since its snapshot, and restart a worker that has ended.
    """
    workers = state.get("_snapshot", {}).get("_worker_snapshots", {}).values()
    has_ended = any((each.get("fetcher_state") or {}).get("fetcher_ended") for each in workers)
    return not (has_ended or state.get("_steps_since_snapshot"))


def dataset_states(iterator: Any) -> dict[int, Any]:
    """Returns the state dict of each worker's dataset, after all that the loader has read."""
    snapshots = iterator._worker_snapshots.values()
    return {worker: each.get_state()["dataset_state"] for worker, each in enumerate(snapshots)}


# Gradients


def version_of(gradient: Any) -> int:
    """Returns a number that grows with each write. FSDP2 writes to a gradient's local shard."""
    return int(getattr(gradient, "_local_tensor", gradient)._version)


def unreduced_gradients(module: Any) -> Iterator[Any]:
    """Yields each sharded parameter of an FSDP2 module whose gradient FSDP still holds whole."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in groups or [getattr(state, "_fsdp_param_group", None)]:
        for each in getattr(group, "fsdp_params", ()):
            held = (
                getattr(group, "_partial_reduce_output", None),
                getattr(each, "unsharded_accumulated_grad", None),
                getattr(getattr(each, "_unsharded_param", None), "grad", None),
            )
            if any(tensor is not None for tensor in held):
                yield each.sharded_param
