"""Produces the files that go beside the tensors, by running the stock code that writes them."""

import dataclasses
import functools
import io
import tempfile
from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from headrace.transformers._compat import bare_model, save_model
from headrace.transformers._draft import files_in
from headrace.transformers._support import has_adapters

_ADVICE = (
    "headrace wrote this checkpoint, so resume it with hr.transformers.Trainer, or after "
    "hr.transformers.attach(trainer). To go on with the stock Trainer and a new optimizer and "
    f"schedule, delete its {OPTIMIZER_NAME}"
)


class SidecarFiles:
    """Gathers the configuration, tokenizer, arguments, Trainer state and any adapters.

    Writing a tokenizer takes longer than the rest of a save, so files that rarely change are
    cached.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._cached_files: dict[str, bytes] = {}
        self._cached_for: list[Any] | None = None

    def gather(self, adapters: dict[str, Any] | None, *, of_model: bool) -> dict[str, bytes]:
        """Returns the contents of the files by name.

        `adapters` has the adapters' tensors, if the model has only their shards. Without
        `of_model`, the only file is the Trainer's state.
        """
        trainer = self._trainer
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            if of_model and has_adapters(bare_model(trainer)):
                save_model(trainer, scratch, adapters)
            elif of_model and self._cache_key() != self._cached_for:
                save_model(trainer, scratch, state_dict={})
                for weights in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
                    (scratch / weights).unlink(missing_ok=True)
                self._cached_files, self._cached_for = _contents(scratch), self._cache_key()
            self._note_callbacks()
            trainer.state.save_to_json(str(scratch / TRAINER_STATE_NAME))
            return self._cached_files | _contents(scratch)

    def _cache_key(self) -> list[Any]:
        """Returns a value that changes when the cached files have to be written again."""
        trainer = self._trainer
        model, processor = bare_model(trainer), trainer.processing_class
        configs = (getattr(model, name, None) for name in ("config", "generation_config"))
        return [
            *(repr(vars(each)) for each in configs if hasattr(each, "__dict__")),
            *(repr(getattr(trainer.args, each.name)) for each in dataclasses.fields(trainer.args)),
            id(processor),
            len(processor) if isinstance(processor, Sized) else None,
            getattr(processor, "chat_template", None),
        ]

    def _note_callbacks(self) -> None:
        trainer = self._trainer
        states: dict[str, list[Any]] = {}
        for each in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(each, ExportableState):
                states.setdefault(type(each).__name__, []).append(each.state())
        for name, alike in states.items():
            trainer.state.stateful_callbacks[name] = alike if len(alike) > 1 else alike[0]


def _contents(folder: Path) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in files_in(folder).items()}


class _ResumeBlocker:
    """Makes `torch.load` fail with an error that contains the advice."""

    def __reduce__(self) -> Any:
        # The weights-only loader allows this call, and its error quotes the argument.
        return torch.device, (_ADVICE,)


@functools.cache
def resume_blockers() -> dict[str, bytes]:
    """Returns files that stop the stock Trainer from silently resuming with a new optimizer.

    They have the names of the optimizer's and the scheduler's, which it reads only as a pair.
    """
    content = io.BytesIO()
    torch.save(_ResumeBlocker(), content)
    return dict.fromkeys((OPTIMIZER_NAME, SCHEDULER_NAME), content.getvalue())
