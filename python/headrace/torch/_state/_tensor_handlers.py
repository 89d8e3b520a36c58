"""The type handlers for PyTorch's tensors, generators, sizes, dtypes and devices."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from headrace._base._errors import UsageError
from headrace._state._flatten import FlatEntry, join
from headrace._state._restore_plan import ABSENT, SavedEntry, TensorMetadata
from headrace._state._tensor_loader import TensorLoader
from headrace._state._type_registry import (
    Node,
    TypeHandler,
    kind_of,
    register_type,
    subclass_of,
    tagged,
)
from headrace._state._unflatten import restore_generator
from headrace._state._user_types import _instances
from headrace.torch import _compat, _dtensor, _memory
from headrace.torch._offload import _host_state
from headrace.torch._state import _bitsandbytes, _subclasses
from headrace.torch._state._strides import strides_for

LOADER = TensorLoader(
    Parameter, _memory.DTYPES, _memory.local, _dtensor.parts_of, _memory.unsupported_reason
)
fill_elements = LOADER.fill_elements
_HOST = torch.device("cpu")


def flatten_tensor(entry: FlatEntry, tensor: Tensor, path: str) -> Node:
    node = flatten_elements(entry, tensor, path)
    if isinstance(tensor, Parameter):
        if _bitsandbytes.is_quantized(tensor):
            raise entry.refusal(path, _bitsandbytes.NEEDS_ITS_LAYER)
        entry.state.parameter_names.setdefault(id(tensor), entry.full_path(path))
        node["parameter"] = tensor.requires_grad
    elif tensor.requires_grad:
        node["requires_grad"] = True
    return node


def flatten_elements(entry: FlatEntry, tensor: Tensor, path: str) -> Node:
    if _memory.unsupported_reason(tensor):
        if _subclasses.is_composite(tensor):
            return _subclasses.flatten(entry, tensor, path)
        if _dtensor.is_dtensor(tensor):
            return _flatten_shards(entry, tensor, path)
        if tensor.layout is torch.sparse_coo:
            indices, values = _compat.sparse_indices(tensor), _compat.sparse_values(tensor)
            parts = indices, values, tensor.shape, tensor.is_coalesced()
            return {"sparse": entry.flatten_all(parts, path)}
        if type(tensor) is Tensor and (tensor.is_conj() or tensor.is_neg()):
            tensor = tensor.resolve_conj().resolve_neg()
        if reason := _memory.unsupported_reason(tensor):
            lacks_parts = _memory.is_wrapper(type(tensor)) and not tensor.is_nested
            remedy = "; give its class __tensor_flatten__ and __tensor_unflatten__" * lacks_parts
            raise entry.refusal(path, f"it is {reason}{remedy}")
    name = entry.add(tensor, path)
    on_host = tensor.is_cpu and not _host_state.is_offloaded(tensor)
    node: Node = {"tensor": name} if on_host else {"tensor": name, "device": "cuda"}
    if not tensor.is_contiguous():
        node["strides"] = list(tensor.stride())
    return node


def _flatten_shards(entry: FlatEntry, tensor: Any, path: str) -> Node:
    local = _memory.local(tensor)
    try:
        parts = _dtensor.parts_of(tensor)
    except UsageError as error:
        raise entry.refusal(path, str(error)) from None
    if reason := _memory.unsupported_reason(local):
        raise entry.refusal(path, f"it is {reason}")
    node = flatten_elements(entry, local, path)
    node.pop("strides", None)  # The strides describe only this rank's shard.
    entry.parts[node["tensor"]] = parts.among(tensor.device_mesh.size(), entry.state.ranks)
    return node | {"sharded": True}


def fill_tensor(entry: SavedEntry, node: Node, tensor: Tensor, path: str) -> Any:
    if tensor.layout is torch.sparse_coo and kind_of(node) == "sparse":
        return _fill_sparse(entry, node, tensor, path)
    if _subclasses.is_composite(tensor) or (
        type(node) is dict and ("subclass" in node or "local" in node)
    ):
        return _subclasses.fill(entry, node, tensor, path)
    return LOADER.fill_tensor(entry, node, tensor, path)


def _device_for(entry: SavedEntry, device_type: str) -> str:
    """Returns the device for a new tensor: the current one of its saved type, or else the host."""
    usable = device_type == "cuda" and entry.plan.in_place and torch.cuda.is_available()
    return "cuda" if usable else "cpu"


def new_strided(
    shape: Sequence[int], saved: list[int] | None, dtype: torch.dtype, device: Any
) -> Tensor:
    """Makes a tensor with the saved strides, which can be updated outside inference mode too."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return new_strided(shape, saved, dtype, device)
    return torch.empty_strided(shape, strides_for(shape, saved), dtype=dtype, device=device)


def _new_tensor(entry: SavedEntry, node: Node, _target: Any, path: str) -> Any:
    stored, made = entry.stored(node), entry.plan.made
    assert stored is not None
    if (elements := made.get(stored.id)) is None:
        make = _new_view if "view" in node else _new_elements
        elements = made[stored.id] = make(entry, node, stored, path)
    if "parameter" not in node and "requires_grad" not in node:
        return elements
    key = (stored.id, node.get("parameter"))
    if key not in made:
        with torch.inference_mode(False):
            made[key] = (
                Parameter(elements, requires_grad=node["parameter"])
                if "parameter" in node
                else elements.detach().requires_grad_()
            )
    return made[key]


def _new_elements(entry: SavedEntry, node: Node, stored: TensorMetadata, path: str) -> Tensor:
    dtype = _memory.DTYPES[stored.dtype]
    like = entry.plan.sharding_templates.get(path)
    if like is not None and isinstance(like, Tensor) and _dtensor.is_dtensor(like):
        tensor = _memory.trainable_empty(torch.Size(stored.shape), dtype, like.device, like)
        fill_elements(entry, tensor, stored, path)
        return tensor
    if "sharded" in node:
        entry.plan.made_whole.append(path)
    device = _device_for(entry, node["device"]) if "device" in node else _HOST
    if "strides" in node:
        tensor = new_strided(stored.shape, node["strides"], dtype, device)
    else:
        tensor = _memory.trainable_empty(stored.shape, dtype, device)
    entry.fill(tensor, stored, path)
    return tensor


def _new_view(entry: SavedEntry, node: Node, _stored: TensorMetadata, _path: str) -> Tensor:
    whole = {key: node[key] for key in ("tensor", "device") if key in node}
    base: Tensor = _new_tensor(entry, whole, ABSENT, node["tensor"])
    offset, shape, strides = node["view"]
    with torch.inference_mode(False):
        return base.as_strided(shape, strides, offset).detach()


def _new_sparse(entry: SavedEntry, node: Node, _target: Any, path: str) -> Tensor:
    indices, values, shape, coalesced = entry.unflatten(node["sparse"], ABSENT, path)
    build = functools.partial(
        torch.sparse_coo_tensor, indices, values, shape, is_coalesced=coalesced
    )
    # The tensor shares its indices and values, which can be checked only once they are filled.
    entry.plan.then(path, lambda: build(check_invariants=True))
    return build(check_invariants=False, requires_grad="requires_grad" in node)


def _fill_sparse(entry: SavedEntry, node: Node, tensor: Tensor, path: str) -> Tensor:
    saved = _new_sparse(entry, node, ABSENT, join(path, "parts"))
    if (saved.shape, saved.dtype) == (tensor.shape, tensor.dtype):
        entry.plan.then(path, torch.no_grad()(lambda: tensor.copy_(saved)))
    else:
        entry.plan.mismatch(
            path,
            f"was saved as {saved.dtype} of shape {list(saved.shape)}, "
            f"but is {tensor.dtype} of shape {list(tensor.shape)}",
        )
    return tensor


def _flatten_generator(entry: FlatEntry, generator: torch.Generator, path: str) -> Node:
    state = entry.flatten(generator.get_state(), path)
    return {"generator": state, "type": f"torch:{generator.device.type}"}


def fill_generator(entry: SavedEntry, node: Node, generator: torch.Generator, path: str) -> Any:
    name = f"torch:{generator.device.type}"
    return restore_generator(entry, node, path, name, generator, generator.set_state)


def _new_generator(entry: SavedEntry, node: Node, _target: Any, path: str) -> Any:
    device_type = node["type"].partition(":")[2]
    if device_type != "cpu" and not torch.cuda.is_available():
        # Without that device, only the generator's state can be returned.
        return entry.unflatten(node["generator"], ABSENT, path)
    return fill_generator(entry, node, torch.Generator(device_type), path)


def _constant_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _constant_named(kind: type, name: str) -> Any:
    constant = vars(torch)[name]
    if not isinstance(constant, kind):
        raise TypeError(f"{name} is not a {kind.__name__}")
    return constant


_BUILDERS = {"tensor:torch": _new_tensor, "sparse": _new_sparse}
_GENERATORS = TypeHandler(_flatten_generator, fill_generator, {"generator:torch": _new_generator})
register_type(Tensor, TypeHandler(flatten_tensor, fill_tensor, _BUILDERS))
register_type(subclass_of(Tensor), TypeHandler(flatten_tensor, fill_tensor))
register_type(torch.Generator, _GENERATORS)
register_type(torch.Size, tagged("size", list, torch.Size))
register_type(
    torch.dtype,
    tagged("torch_dtype", _constant_name, functools.partial(_constant_named, torch.dtype)),
)
for _kind in (torch.layout, torch.memory_format, torch.qscheme):
    _instances.register_conversion(_kind, _constant_name, functools.partial(_constant_named, _kind))
register_type(torch.device, tagged("torch_device", str, torch.device))
