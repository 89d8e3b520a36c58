"""Checkpoints for Lightning's Trainer."""

from headrace.lightning import _stock_saves, _store
from headrace.lightning._callback import ModelCheckpoint, wait
from headrace.lightning._compat import wrap_choice_of_last, wrap_pl_load
from headrace.lightning._loading import load, load_file_or_folder, load_from_checkpoint

wrap_pl_load(load_file_or_folder)
wrap_choice_of_last(_store.files_of_candidate)
_stock_saves.guard()

__all__ = ["ModelCheckpoint", "load", "load_from_checkpoint", "wait"]
