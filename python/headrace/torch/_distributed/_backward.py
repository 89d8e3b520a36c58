"""Finds the end of a backward pass from inside it."""

from collections.abc import Callable
from typing import Any

from headrace.torch import _compat


def is_running() -> bool:
    return bool(_compat.backward_pass_id() != -1)


def call_at_end(callback: Callable[[], None]) -> None:
    """Calls back when the outermost backward pass ends. Re-entrant checkpointing nests passes."""

    def ended() -> None:
        enclosing = _compat.running_node()
        later = [node for node, _ in enclosing.next_functions if node] if enclosing else []
        if not later:
            callback()
            return

        def resume(_: Any) -> None:
            for handle in handles:
                handle.remove()
            call_at_end(callback)

        handles = [node.register_prehook(resume) for node in dict.fromkeys(later)]

    _compat.queue_backward_callback(ended)
