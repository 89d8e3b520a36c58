"""PyTorch's own ways to copy and save."""

from functools import partial

import torch

from benchmarks.wide.library import Library

TORCH = Library(
    "PyTorch",
    tensor=torch.tensor,
    clear=torch.Tensor.zero_,
    clone=partial(torch.clone, memory_format=torch.contiguous_format),
    copy=torch.Tensor.copy_,
    copy_all=torch._foreach_copy_,
    concat=torch.cat,
    split=lambda whole, sizes, axis, outs: torch.split_with_sizes_copy(
        whole, sizes, axis, out=outs
    ),
    add_to=torch.Tensor.add_,
    sin=torch.sin,
    save=torch.save,
    load=partial(torch.load, weights_only=False),  # The default unpickler is several times slower.
)
