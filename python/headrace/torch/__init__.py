"""The parts of headrace's public interface that are specific to PyTorch."""

import _headrace_entry
from headrace.torch._capture._function import Captured, capture
from headrace.torch._distributed._copy_to import copy_to, describe_copy
from headrace.torch._learning_rate import set_lr
from headrace.torch._offload._activations import offload_activations
from headrace.torch._offload._optimizer import offload_optimizer
from headrace.torch._parallel import DataParallel
from headrace.torch._state._rng import Rng

__all__ = [
    "Captured",
    "DataParallel",
    "Rng",
    "capture",
    "copy_to",
    "describe_copy",
    "offload_activations",
    "offload_optimizer",
    "set_lr",
]

# PyTorch has done this already, unless it was told to load no extensions.
_headrace_entry.register()
