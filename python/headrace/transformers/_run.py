"""One call of `train`, which chooses the checkpoint to resume and falls back from a damaged one."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from headrace._base._errors import DamageError, UsageError
from headrace.transformers import _support
from headrace.transformers._folders import SavedCheckpoint, recover_set_aside, resumable_in
from headrace.transformers._object_store import local_copy, location_of, refuse_in_store
from headrace.transformers._progress import Progress
from headrace.transformers._ranks import from_each_rank
from headrace.transformers._saver import Saver


def train(
    saver: Saver,
    stock: Callable[..., Any],
    wanted: Any,
    trial: Any = None,
    ignore_keys_for_eval: list[str] | None = None,
    **others: Any,
) -> Any:
    """Calls `stock`, the stock `train`. `wanted` is its `resume_from_checkpoint`."""
    trainer = saver.trainer
    if reason := _support.unsupported_reason(trainer):
        refuse_in_store(trainer.args, reason)
        if saver.when_ready:
            raise UsageError(f"save_when_ready does not work with {reason}")
    if _support.pushes_checkpoints(trainer.args):
        refuse_in_store(trainer.args, "push_to_hub")
    *older, newest = _candidates(trainer.args, wanted)
    if SavedCheckpoint.is_ours(newest) and (engine := _support.foreign_engine(trainer)):
        raise UsageError(
            f"{newest} cannot be resumed with {engine}; its weights open with from_pretrained"
        )
    with saver.training():
        while True:
            saver.reset(Progress(trainer, newest, trial, ignore_keys_for_eval))
            try:
                if newest:
                    saver.checkpointer_for(trainer.args.output_dir).continue_from(
                        location_of(newest)
                    )
                with local_copy(newest) as folder:
                    return stock(folder, trial, ignore_keys_for_eval, **others)
            except DamageError as error:
                if saver.progress.has_begun or not older:
                    raise
                newest = older.pop()
                warnings.warn(f"{error}\nResuming from {newest} instead.", stacklevel=3)
                if trainer.neftune_noise_alpha is not None:
                    trainer.neftune_hook_handle.remove()


def _candidates(args: Any, wanted: Any) -> list[str | None]:
    """Returns the checkpoints that a run may start from, with the first choice last."""
    run = location_of(str(args.output_dir or ""))

    def look() -> list[str | None]:
        if args.process_index != 0:
            return []
        recover_set_aside(run)
        return list(map(str, resumable_in(run))) if wanted is True else []

    if wanted is None or wanted is False:
        return [None]
    found = from_each_rank(args.world_size, look)[0]
    if wanted is not True:
        return [os.path.expanduser(wanted)]  # noqa: PTH111 (Path would read "" as ".")
    if not found:
        raise UsageError(
            f"No valid checkpoint found in output directory ({run}). One that a rollback has "
            "abandoned is resumed only by its path"
        )
    return found
