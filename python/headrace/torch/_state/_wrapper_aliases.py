"""Counts the references that DDP and FSDP2 keep to a module's parameters.

A write guard would otherwise take them for the user's aliases. If a release changes these private
details, the counts no longer match, and the parameters are copied during the call to `save`.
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
            # DDP holds each parameter in a list and in a bucket, and once more after rebuilding.
            holders = 3 if _compat.ddp_has_rebuilt_buckets(each) else 2
            ids = map(id, _compat.ddp_parameters(each))
            state.known_holders.update(dict.fromkeys(ids, holders))
        elif fsdp and isinstance(each, fsdp.FSDPModule):
            for local, views in _compat.fsdp_shards(each):
                storage = local.untyped_storage()
                sharing = {id(view) for view in views if view.untyped_storage() is storage}
                state.known_views[id(local)] = len(sharing - {id(local)})
