"""Supplies a trace with this process's rank and with spans for PyTorch's optimizer steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from headrace import _native


def rank_among_several() -> int | None:
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.get_rank() if has_ranks else None


@contextlib.contextmanager
def steps_as_spans() -> Iterator[None]:
    begins: dict[int, int] = {}

    def begin(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            begins[id(optimizer)] = _native.begin_span()

    def end(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            name = f"{type(optimizer).__name__}.step"
            _native.end_span(name, begins.pop(id(optimizer), 0), False)

    with register_optimizer_step_pre_hook(begin), register_optimizer_step_post_hook(end):
        yield
