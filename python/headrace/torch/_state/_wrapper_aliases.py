"""What DDP and FSDP2 keep of a module's parameters, which a guard would take for foreign aliases.

These are private. Where they have changed, the counts do not come out, and the parameters are
copied at the call.
"""

import sys

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from headrace._state._flatten import FlatState
from headrace.torch import _compat


def note_users(module: Module, state: FlatState) -> None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for each in module.modules():
        if isinstance(each, DistributedDataParallel):
            # Its reducer has each in a list and in a bucket, and later in the order of rebuilding.
            holders = 3 if _compat.ddp_has_rebuilt_buckets(each) else 2
            ids = map(id, _compat.ddp_parameters(each))
            state.known_holders.update(dict.fromkeys(ids, holders))
        elif fsdp and isinstance(each, fsdp.FSDPModule):
            for local, views in _compat.fsdp_shards(each):
                storage = local.untyped_storage()
                sharing = {id(view) for view in views if view.untyped_storage() is storage}
                state.known_views[id(local)] = len(sharing - {id(local)})
