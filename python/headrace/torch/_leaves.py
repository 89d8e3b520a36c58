"""Tensors, generators and PyTorch's small values, in a tree."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from headrace._capture import Encoder, Entry, join
from headrace._decoding import restore_generator
from headrace._errors import UsageError
from headrace._filling import Filler
from headrace._nodes import kind_of
from headrace._plan import ABSENT, Decoder, SavedEntry
from headrace._values import Node
from headrace.torch import _dtensor, _memory
from headrace.torch._strides import strides_for

_FILLER = Filler(Parameter, _memory.DTYPES, _memory.local, _dtensor.parts_of, _memory.obstacle)
fill_elements = _FILLER.fill_elements


def encode_tensor(entry: Entry, tensor: Tensor, path: str) -> Node:
    node = encode_elements(entry, tensor, path)
    if isinstance(tensor, Parameter):
        entry.capture.parameter_names.setdefault(id(tensor), entry.full_path(path))
        node["parameter"] = tensor.requires_grad
    return node


def encode_elements(entry: Entry, tensor: Tensor, path: str) -> Node:
    if _memory.obstacle(tensor):
        if _dtensor.is_dtensor(tensor):
            return _encode_shards(entry, tensor, path)
        if tensor.layout is torch.sparse_coo:
            parts = tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced()
            return {"sparse": entry.encode_all(parts, path)}
        if type(tensor) is Tensor and (tensor.is_conj() or tensor.is_neg()):
            tensor = tensor.resolve_conj().resolve_neg()
        if reason := _memory.obstacle(tensor):
            raise entry.refusal(path, f"it is {reason}")
    name = entry.add(tensor, path)
    node: Node = {"tensor": name} if tensor.is_cpu else {"tensor": name, "device": "cuda"}
    if not tensor.is_contiguous():
        node["strides"] = list(tensor.stride())
    return node


def _encode_shards(entry: Entry, tensor: Any, path: str) -> Node:
    local = _memory.local(tensor)
    try:
        parts = _dtensor.parts_of(tensor)
    except UsageError as error:
        raise entry.refusal(path, str(error)) from None
    if reason := _memory.obstacle(local):
        raise entry.refusal(path, f"it is {reason}")
    node = encode_elements(entry, local, path)
    node.pop("strides", None)  # they are those of this rank's shard
    entry.parts[node["tensor"]] = parts.among(tensor.device_mesh.size(), entry.capture.ranks)
    return node | {"sharded": True}


def fill_tensor(entry: SavedEntry, node: Node, tensor: Tensor, path: str) -> Any:
    if tensor.layout is torch.sparse_coo and kind_of(node) == "sparse":
        return _fill_sparse(entry, node, tensor, path)
    return _FILLER.fill_tensor(entry, node, tensor, path)


def _home_of(entry: SavedEntry, device_type: str) -> str:
    """Where a value with no template goes: to the current device of its type, if there is one."""
    usable = device_type == "cuda" and entry.plan.in_place and torch.cuda.is_available()
    return "cuda" if usable else "cpu"


def new_strided(
    shape: torch.Size, saved: list[int] | None, dtype: torch.dtype, device: Any
) -> Tensor:
    """Makes a tensor with the saved strides, which can be updated outside inference mode too."""
    with torch.inference_mode(False):
        return torch.empty_strided(shape, strides_for(shape, saved), dtype=dtype, device=device)


def _new_tensor(entry: SavedEntry, node: Node, _template: Any, path: str) -> Any:
    stored = entry.stored(node)
    assert stored is not None
    key = (stored.id, node.get("parameter"))
    if key not in entry.plan.made:
        if "parameter" in node:
            elements = _new_tensor(
                entry, {k: v for k, v in node.items() if k != "parameter"}, ABSENT, path
            )
            entry.plan.made[key] = Parameter(elements, requires_grad=node["parameter"])
        else:
            device = _home_of(entry, node.get("device", "cpu"))
            like = entry.plan.likes.get(path)
            like = like if isinstance(like, Tensor) and _dtensor.is_dtensor(like) else None
            if like is None and "sharded" in node:
                entry.plan.made_whole.append(path)
            shape, dtype = torch.Size(stored.shape), _memory.DTYPES[stored.dtype]
            if like is not None:
                tensor = _memory.trainable_empty(shape, dtype, like.device, like)
            elif "strides" in node:
                tensor = new_strided(shape, node["strides"], dtype, device)
            else:
                tensor = _memory.trainable_empty(shape, dtype, device)
            fill_elements(entry, tensor, stored, path)
            entry.plan.made[key] = tensor
    return entry.plan.made[key]


def _new_sparse(entry: SavedEntry, node: Node, _template: Any, path: str) -> Tensor:
    indices, values, shape, coalesced = entry.decode(node["sparse"], ABSENT, path)
    build = functools.partial(
        torch.sparse_coo_tensor, indices, values, shape, is_coalesced=coalesced
    )
    # It shares its parts, which are filled later; only then can they be checked.
    entry.plan.then(path, lambda: build(check_invariants=True))
    return build(check_invariants=False)


def _fill_sparse(entry: SavedEntry, node: Node, tensor: Tensor, path: str) -> Tensor:
    saved = _new_sparse(entry, node, ABSENT, join(path, "parts"))
    if (saved.shape, saved.dtype) == (tensor.shape, tensor.dtype):
        entry.plan.then(path, torch.no_grad()(lambda: tensor.copy_(saved)))
    else:
        entry.plan.mismatch(path, f"was saved as {saved.dtype} of shape {list(saved.shape)}")
    return tensor


def _encode_generator(entry: Entry, generator: torch.Generator, path: str) -> Node:
    state = entry.encode(generator.get_state(), path)
    return {"generator": state, "type": f"torch:{generator.device.type}"}


def fill_generator(entry: SavedEntry, node: Node, generator: torch.Generator, path: str) -> Any:
    name = f"torch:{generator.device.type}"
    return restore_generator(entry, node, path, name, generator, generator.set_state)


def _new_generator(entry: SavedEntry, node: Node, _template: Any, path: str) -> Any:
    device_type = node["type"].partition(":")[2]
    if device_type != "cpu" and not torch.cuda.is_available():
        return entry.decode(node["generator"], ABSENT, path)  # its state is all that can be given
    return fill_generator(entry, node, torch.Generator(device_type), path)


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} is not a dtype")
    return dtype


ENCODERS: dict[type, Encoder] = {
    torch.Size: lambda _entry, size, _path: {"size": list(size)},
    torch.dtype: lambda _entry, dtype, _path: {"torch_dtype": str(dtype).removeprefix("torch.")},
    torch.device: lambda _entry, device, _path: {"torch_device": str(device)},
    torch.Generator: _encode_generator,
}

DECODERS: dict[str, Decoder] = {
    "tensor": _new_tensor,
    "sparse": _new_sparse,
    "size": lambda _entry, node, _template, _path: torch.Size(node["size"]),
    "torch_dtype": lambda _entry, node, _template, _path: _dtype_named(node["torch_dtype"]),
    "torch_device": lambda _entry, node, _template, _path: torch.device(node["torch_device"]),
    "generator": _new_generator,
}
