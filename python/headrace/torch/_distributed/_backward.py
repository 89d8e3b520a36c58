"""Finds the end of a backward pass from inside it."""

from collections.abc import Callable
from typing import Any

import torch


def is_running() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def accumulates() -> bool:
    """Whether the running pass fills `.grad` throughout, as `autograd.grad` does not."""
    return bool(torch.autograd._is_checkpoint_valid())


def at_its_end(callback: Callable[[], None]) -> None:
    """Calls back when the outermost pass ends. Re-entrant checkpointing runs others within it."""

    def ended() -> None:
        enclosing = torch._C._current_autograd_node()
        later = [node for node, _ in enclosing.next_functions if node] if enclosing else []
        if not later:
            callback()
            return

        def resume(_: Any) -> None:
            for handle in handles:
                handle.remove()
            at_its_end(callback)

        handles = [node.register_prehook(resume) for node in dict.fromkeys(later)]

    torch.autograd.Variable._execution_engine.queue_callback(ended)
