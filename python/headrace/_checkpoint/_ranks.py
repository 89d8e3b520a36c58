"""Connects a checkpointer to the job's other ranks."""

import weakref

from headrace import _native
from headrace._base._errors import RankError
from headrace._base._launcher import NotARankError
from headrace._framework import _frameworks

_ALL_RANKS_ADVICE = (
    "Every rank has to make this call, unless the checkpointer is made with distributed=False."
)


class Ranks:
    """The ranks that save together. It is this process alone until `join` finds others."""

    def __init__(self, timeout: float, *, may_join: bool) -> None:
        self.rank, self.size = 0, 1
        self.not_a_rank: str | None = None  # The reason, if this process is a rank's child.
        self._timeout = timeout
        self._may_join = may_join

    def join(self, saver: _native.Checkpointer, call: str) -> None:
        if not self._may_join or self.size > 1 or not _frameworks.may_have_ranks():
            return
        try:
            _native.call_in_wait_context(call, _ALL_RANKS_ADVICE, lambda: self._connect(saver))
        except NotARankError as error:
            self._may_join, self.not_a_rank = False, str(error)
        except RankError as error:
            raise RankError(
                f"in {call}, {error}; every rank has to make this call, unless the "
                "checkpointer is made with distributed=False",
                error.ranks,
            ) from None

    def _connect(self, saver: _native.Checkpointer) -> None:
        if group := _frameworks.launcher().join_to_save(self._timeout):
            saver.join(group)
            self.rank, self.size = group.rank, group.size
            # The native destructor would wait while it holds the GIL, which Gloo needs.
            weakref.finalize(self, saver.settle)
