"""Moves a training job's bytes beside its computation."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from headrace import _loops
from headrace._base import _loader_workers
from headrace._base._errors import (
    DamageError,
    DeviceError,
    Error,
    MismatchError,
    OperationError,
    OutOfMemoryError,
    RankError,
    StorageError,
    TornError,
    UsageError,
    WaitTimeoutError,
)
from headrace._checkpoint._checkpointer import Checkpointer
from headrace._checkpoint._follow import follow
from headrace._checkpoint._keep import Keep
from headrace._checkpoint._open import Checkpoint, open  # noqa: A004
from headrace._checkpoint._save_task import SaveStats, SaveTask
from headrace._distributed._group import Group
from headrace._program._program import Graph, Operation, Program
from headrace._runtime._devices import devices
from headrace._runtime._merge_traces import merge_traces
from headrace._runtime._stream import Stream
from headrace._runtime._task import Task
from headrace._runtime._trace import trace
from headrace._runtime._transfer import concat, copy, offload, reload, set_pinned_budget, split
from headrace._state import _pickled, _values  # noqa: F401  These register their type handlers.
from headrace._state._user_types import _omegaconf, _standard_values  # noqa: F401  So do these.
from headrace._state._user_types._instances import register_type

if TYPE_CHECKING:
    from headrace import lightning as lightning
    from headrace import paddle as paddle
    from headrace import torch as torch
    from headrace import transformers as transformers

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "DamageError",
    "DeviceError",
    "Error",
    "Graph",
    "Group",
    "Keep",
    "MismatchError",
    "Operation",
    "OperationError",
    "OutOfMemoryError",
    "Program",
    "RankError",
    "SaveStats",
    "SaveTask",
    "StorageError",
    "Stream",
    "Task",
    "TornError",
    "UsageError",
    "WaitTimeoutError",
    "concat",
    "copy",
    "devices",
    "follow",
    "merge_traces",
    "offload",
    "open",
    "register_type",
    "reload",
    "set_pinned_budget",
    "split",
    "trace",
]

_loader_workers.protect_future_workers()
_loops.watch_libraries()


def __getattr__(name: str) -> ModuleType:
    # Each imports its framework, so it waits until it is asked for.
    if name in {"torch", "paddle", "lightning", "transformers"}:
        try:
            return importlib.import_module(f"headrace.{name}")
        except ModuleNotFoundError as error:
            raise AttributeError(
                f"hr.{name} needs {error.name}, which is not installed; install headrace[{name}]"
            ) from error
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")
