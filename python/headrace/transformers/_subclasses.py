"""Finds out what a trainer's own classes do to the methods that save and load."""

import ast
import functools
import inspect
import textwrap
from typing import Any, Literal

import transformers

from headrace.transformers import _compat


def overrides(trainer: Any, name: str) -> list[tuple[type, Any]]:
    """Returns each override of a method, with the class that has it. Ours do not count."""
    kinds = type(trainer).__mro__
    found = [
        (kind, vars(kind)[name])
        for kind in kinds[: kinds.index(transformers.Trainer)]
        if name in vars(kind) and not kind.__module__.startswith("headrace.")
    ]
    return [(type(trainer), vars(trainer)[name]), *found] if name in vars(trainer) else found


def replaced_by(trainer: Any, name: str) -> type | None:
    """Returns the class, if any, whose override of a method never calls `super()`."""
    for kind, function in overrides(trainer, name):
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None or not {"super", name} <= set(code.co_names):
            return kind
    return None


def extends_state_saving(trainer: Any) -> bool:
    return any(overrides(trainer, name) for name in _compat.STATE_SAVERS)


def takes_part_in_saves(trainer: Any) -> bool:
    return bool(overrides(trainer, _compat.CHECKPOINT_SAVER)) or extends_state_saving(trainer)


def continuation(trainer: Any) -> Literal["writes", "may read", "reads"] | None:
    """Says what the code after `super()._save_checkpoint` does with the folder, if there is any."""
    kinds = [
        kind
        for kind, function in overrides(trainer, _compat.CHECKPOINT_SAVER)
        if not _ends_with_super(function)
    ]
    if not kinds:
        return None
    if hasattr(trainer, "reads_checkpoints"):
        return "reads" if trainer.reads_checkpoints else "writes"
    if all(kind.__module__.startswith("trl.") for kind in kinds):
        return "writes"
    # One rank cannot complete the checkpoint on demand while another is still adding to it.
    return "may read" if trainer.args.world_size == 1 else "reads"


@functools.cache
def _ends_with_super(function: Any) -> bool:
    """Whether the function's last statement is its only call of `super()`."""
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return False
    *before, last = map(ast.unparse, definition.body)
    is_call = last.removeprefix("return ").startswith(f"super().{definition.name}(")
    return is_call and not any("super(" in each for each in before)
