"""Checkpoints for Lightning's Trainer."""

from headrace.lightning._callback import ModelCheckpoint, wait
from headrace.lightning._loading import extend_load_from_checkpoint, load, load_from_checkpoint

extend_load_from_checkpoint()

__all__ = ["ModelCheckpoint", "load", "load_from_checkpoint", "wait"]
