"""`attach`, and the Trainer that attaches itself."""

import functools
import types
from typing import Any, Literal, TypeVar

import transformers

from headrace._base._errors import UsageError, warn_caller
from headrace._checkpoint._checkpointer import Checkpointer
from headrace.transformers import _compat
from headrace.transformers._object_store import refuse_in_store
from headrace.transformers._overrides import Inner, Outer
from headrace.transformers._saver import Saver

T = TypeVar("T", bound=transformers.Trainer)


def attach(
    trainer: T,
    *,
    save_when_ready: bool = False,
    memory_budget: int | None = None,
    snapshot: Literal["auto", "fenced"] = "auto",
    incremental: bool = False,
) -> T:
    """Makes a trainer write its checkpoints while training goes on, and returns it.

    The trainer becomes an instance of a subclass of its class. A second call replaces the options.

    Args:
        trainer: An instance of `transformers.Trainer`, or of any subclass.
        save_when_ready: Also saves after any step at which the last checkpoint is done, and so as
            often as the disk allows.
        memory_budget: As for `Checkpointer`.
        snapshot: As for `Checkpointer`.
        incremental: As for `Checkpointer`.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise UsageError(f"attach takes an instance of transformers.Trainer, not {trainer!r}")
    options: dict[str, Any] = {
        "memory_budget": memory_budget,
        "snapshot": snapshot,
        "incremental": incremental,
    }
    Checkpointer(".", **options)  # This checks the options before any save.
    if save_when_ready and (trainer.args.save_total_limit or 0) < 1:
        raise UsageError("save_when_ready would fill the disk without a save_total_limit")
    if isinstance(trainer, Outer) and trainer._headrace.is_training:
        raise UsageError("attach cannot change a trainer's options while it trains")

    if change := _compat.changed_hook():
        reason = f"transformers {transformers.__version__}, where {change}"
        refuse_in_store(trainer.args, reason)
        if save_when_ready:
            raise UsageError(f"save_when_ready does not work with {reason}; upgrade headrace")
        warn_caller(
            f"with {reason}, the stock code writes the checkpoints, and cannot resume those of "
            "headrace; upgrade headrace, or install an earlier release of transformers"
        )
        return trainer
    if not isinstance(trainer, Outer):
        kind: type = type(trainer)
        trainer.__class__ = _with_overrides(kind)
    vars(trainer)["_headrace"] = Saver(trainer, options, when_ready=save_when_ready)
    return trainer


@functools.cache
def _with_overrides(kind: type) -> type:
    """Returns a subclass in which `Outer` precedes `kind`, and `Inner` the stock Trainer."""
    bases = (Outer, Inner) if kind is transformers.Trainer else (Outer, kind, Inner)
    # Model cards and loggers record the name of the class.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return types.new_class(kind.__name__, bases, exec_body=lambda body: body.update(names))


class Trainer(transformers.Trainer):
    """The stock Trainer after `attach`, whose options it takes beside the stock arguments."""

    def __init__(
        self,
        *args: Any,
        save_when_ready: bool = False,
        memory_budget: int | None = None,
        snapshot: Literal["auto", "fenced"] = "auto",
        incremental: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        attach(
            self,
            save_when_ready=save_when_ready,
            memory_budget=memory_budget,
            snapshot=snapshot,
            incremental=incremental,
        )
