"""What DDP and FSDP2 keep of a module's parameters, which a guard would take for foreign aliases.

These are private. Where they have changed, the counts do not come out, and the parameters are
copied at the call.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from headrace._state._flatten import FlatState


def note_users(module: Module, state: FlatState) -> None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for each in module.modules():
        if isinstance(each, DistributedDataParallel):
            # Its reducer has each in a list and in a bucket, and later in the order of rebuilding.
            holders = 3 if each._has_rebuilt_buckets else 2
            state.known_holders.update(dict.fromkeys(map(id, each._module_parameters), holders))
        elif fsdp and isinstance(each, fsdp.FSDPModule):
            for shard in _shards_of(each):
                local, flat = shard.sharded_param._local_tensor, shard._sharded_param_data
                storage = local.untyped_storage()
                views = (
                    view
                    for view in (local._base, flat, flat._base)
                    if view is not None and view is not local
                )
                state.known_views[id(local)] = len(
                    {id(view) for view in views if view.untyped_storage() is storage}
                )


def _shards_of(module: Any) -> Iterator[Any]:
    state = module._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or [
        getattr(state, "_fsdp_param_group", None)
    ]:
        yield from (
            each
            for each in getattr(group, "fsdp_params", ())
            if hasattr(each, "_sharded_param_data")
        )
