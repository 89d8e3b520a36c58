"""Checkpoints for Lightning's Trainer."""

from headrace.lightning import _stock_saves
from headrace.lightning._callback import ModelCheckpoint, wait
from headrace.lightning._compat import wrap_pl_load
from headrace.lightning._loading import load, load_file_or_folder, load_from_checkpoint

wrap_pl_load(load_file_or_folder)
_stock_saves.guard()

__all__ = ["ModelCheckpoint", "load", "load_from_checkpoint", "wait"]
