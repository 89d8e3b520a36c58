"""Keeps the job's resharder. Each of its groups forms without the other ranks."""

import functools

from headrace import _native
from headrace._base import _exit
from headrace._base._launcher import LauncherEnv
from headrace._distributed import _resharding
from headrace.paddle import _rendezvous

_TIMEOUT = 600.0


def current() -> _native.Resharder:
    return _of(_rendezvous.required_job())


@functools.cache
def _of(job: LauncherEnv) -> _native.Resharder:
    def form(ranks: list[int]) -> _native.Group:
        return _rendezvous.join_among(
            ranks, _resharding.rendezvous_prefix(ranks, job.size), _TIMEOUT
        )

    # This rank may have to serve the store for groups that it is not in.
    _rendezvous.store_of(job, _TIMEOUT)
    resharder = _native.Resharder(job.rank, form)
    _exit.before_draining(resharder.close)
    return resharder
