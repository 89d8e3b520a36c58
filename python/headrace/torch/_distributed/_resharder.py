"""Keeps the job's resharder. Its groups form through PyTorch's store, without the other ranks."""

import functools
import weakref

import torch.distributed as dist
from torch.distributed import PrefixStore

from headrace import _native
from headrace._base import _exit
from headrace._base._errors import UsageError
from headrace._distributed._resharding import rendezvous_prefix
from headrace.torch import _compat
from headrace.torch._distributed import _rendezvous

_resharders: "weakref.WeakKeyDictionary[dist.ProcessGroup, _native.Resharder]" = (
    weakref.WeakKeyDictionary()
)


def current() -> _native.Resharder:
    """Returns the resharder, which has the lifetime and timeout of the default process group."""
    job = dist.group.WORLD
    if job is None:
        raise UsageError(
            "a copy between ranks needs torch.distributed.init_process_group; call that first"
        )
    if job not in _resharders:
        store = _compat.default_store()
        form = functools.partial(_form, (store, job.rank(), job.size()), _compat.timeout_of(job))
        _resharders[job] = _native.Resharder(job.rank(), form)
        weakref.finalize(job, _resharders[job].close).atexit = False
    return _resharders[job]


def _form(job: _rendezvous.Membership, timeout: float, ranks: list[int]) -> _native.Group:
    _rendezvous.refuse_forked_child()
    store, rank, size = job
    membership = PrefixStore(rendezvous_prefix(ranks, size), store), ranks.index(rank), len(ranks)
    return _rendezvous.join(membership, timeout, ranks)


@_exit.before_draining
def _close_all() -> None:
    for resharder in list(_resharders.values()):
        resharder.close()
