"""Files that stop the stock Trainer from silently resuming our checkpoint with a new optimizer."""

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
    """Makes `torch.load` fail with an error that contains the advice."""

    def __reduce__(self) -> Any:
        # The weights-only loader allows this call, and its error quotes the argument.
        return torch.device, (_ADVICE,)


@functools.cache
def resume_blockers() -> dict[str, bytes]:
    """Returns the optimizer's and scheduler's files. The stock code reads them only as a pair."""
    content = io.BytesIO()
    torch.save(_ResumeBlocker(), content)
    return dict.fromkeys((OPTIMIZER_NAME, SCHEDULER_NAME), content.getvalue())
