"""Sums sparse tensors over ranks, by gathering their indices and values."""

import torch
from torch import Tensor

from headrace._base._errors import RankError, UsageError
from headrace._distributed._group import Group


def all_reduce(group: Group, own: Tensor | None, like: Tensor) -> Tensor:
    """Returns the sum of the ranks' sparse tensors, with the same bits on each. None is zero."""
    if own is not None and own.layout is not torch.sparse_coo:
        raise UsageError(
            f"a sparse tensor must be of torch.sparse_coo, not of {own.layout}; "
            "convert it with to_sparse_coo()"
        )
    own = None if own is None else own.detach().coalesce()
    header = [0, 0] if own is None else [len(own.values()), own.sparse_dim()]
    headers = torch.empty(group.size, 2 + like.dim(), dtype=torch.int64, device="cpu")
    group.all_gather_into_tensor(headers, headers.new_tensor([*header, *like.shape]), blocking=True)

    rows = headers.tolist()
    counts = [row[0] for row in rows]
    axes = max(rows, key=lambda row: (row[0] > 0, row[1]))[1]
    for rank, (count, its_axes, *shape) in enumerate(rows):
        if shape != rows[0][2:] or (count and its_axes != axes):
            raise RankError(
                f"the ranks disagree: rank {rank} has a sparse tensor of {shape} with {its_axes} "
                f"sparse axes, and others one of {rows[0][2:]} with {axes}"
            )

    indices = torch.empty(sum(counts), axes, dtype=torch.int64, device=like.device)
    values = torch.empty(sum(counts), *like.shape[axes:], dtype=like.dtype, device=like.device)
    parts = (
        (own.indices().t(), own.values())
        if own is not None and header[0]
        else (indices[:0], values[:0])
    )
    for whole, part in zip((indices, values), parts, strict=True):
        group.all_gather(whole.split(counts), part).result()
    return torch.sparse_coo_tensor(
        indices.t(), values, like.shape, check_invariants=False
    ).coalesce()
