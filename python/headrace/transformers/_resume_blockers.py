"""Files that stop the stock Trainer, which would resume from ours with a new optimizer."""

import functools
import io
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

_ADVICE = (
    "headrace wrote this checkpoint, so resume it with hr.transformers.Trainer. To go on with the "
    f"stock Trainer and a new optimizer and schedule, delete its {OPTIMIZER_NAME}"
)


class _ResumeBlocker:
    def __reduce__(self) -> Any:
        # One of the few calls that the safe loader makes, and its error quotes the argument.
        return torch.device, (_ADVICE,)


@functools.cache
def resume_blockers() -> dict[str, bytes]:
    """The stock code reads neither unless it finds both."""
    content = io.BytesIO()
    torch.save(_ResumeBlocker(), content)
    return dict.fromkeys((OPTIMIZER_NAME, SCHEDULER_NAME), content.getvalue())
