"""The parts of headrace's public interface that are specific to PaddlePaddle."""

from headrace.paddle._copy_to import copy_to
from headrace.paddle._parallel import DataParallel
from headrace.paddle._rng import Rng

__all__ = ["DataParallel", "Rng", "copy_to"]
