"""The type handler for Paddle's tensors."""

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from headrace._base._errors import UsageError
from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import SavedEntry, TensorMetadata
from headrace._state._tensor_loader import TensorLoader
from headrace._state._type_registry import Node, TypeHandler, register_type, subclass_of
from headrace.paddle import _compat, _devices, _distributed, _memory
from headrace.paddle._compat import Parameter

LOADER = TensorLoader(
    Parameter, _memory.DTYPES, _distributed.local, _distributed.parts_of, _memory.unsupported_reason
)
fill_elements, fill_tensor = LOADER.fill_elements, LOADER.fill_tensor


def flatten_tensor(entry: FlatEntry, tensor: Tensor, path: str) -> Node:
    node = flatten_elements(entry, tensor, path)
    if isinstance(tensor, Parameter):
        entry.state.parameter_names.setdefault(id(tensor), entry.full_path(path))
        node["parameter"] = not tensor.stop_gradient
    elif not tensor.stop_gradient:
        node["requires_grad"] = True
    return node


def flatten_elements(entry: FlatEntry, tensor: Tensor, path: str) -> Node:
    piece = _distributed.local(tensor)
    if reason := _memory.unsupported_reason(piece):
        raise entry.refusal(path, f"it is {reason}")
    node: Node = {"tensor": entry.add(piece, path), "framework": "paddle"}
    if (device := _memory.device_of(piece)) != _devices.HOST:
        node["device"] = device.partition(":")[0]
    if piece is tensor:
        return node
    try:
        parts = _distributed.parts_of(tensor)
    except UsageError as error:
        raise entry.refusal(path, str(error)) from None
    mesh_size = len(tensor.process_mesh.process_ids)
    entry.parts[node["tensor"]] = parts.among(mesh_size, entry.state.ranks)
    piece._headrace_whole = tensor
    return node | {"sharded": True}


def whole_of(stored: Tensor) -> Tensor:
    """Returns the state's distributed tensor if `stored` is its local piece, or else `stored`."""
    return getattr(stored, "_headrace_whole", stored)


def dtype_of(stored: TensorMetadata, path: str) -> Any:
    if stored.dtype not in _memory.DTYPES:
        raise UsageError(f"{path} is {stored.dtype}, which Paddle lacks; read it with PyTorch")
    return _memory.DTYPES[stored.dtype]


def new_like(like: Any, shape: Sequence[int], dtype: Any, device: str) -> Tensor:
    """Makes a tensor. It is distributed as `like` is, if that has the same shape."""
    if not _distributed.is_distributed(like) or list(like.shape) != list(shape):
        return _memory.new(shape, dtype, device)
    spec = _distributed.spec_of(like)
    return _distributed.whole(_distributed.new_piece(spec, dtype, device), spec)


def _new_tensor(entry: SavedEntry, node: Node, _target: Any, path: str) -> Any:
    plan, stored = entry.plan, entry.stored(node)
    assert stored is not None
    key = (stored.id, "paddle", node.get("parameter"), node.get("requires_grad"))
    if key not in plan.made:
        device = _devices.current() if "device" in node and plan.in_place else _devices.HOST
        tensor = new_like(
            plan.sharding_templates.get(path), stored.shape, dtype_of(stored, path), device
        )
        if "sharded" in node and not tensor.is_dist():
            plan.made_whole.append(path)
        if "parameter" in node:
            tensor = _as_parameter(tensor, trainable=node["parameter"])
        elif "requires_grad" in node:
            tensor.stop_gradient = False
        fill_elements(entry, tensor, stored, path)
        plan.made[key] = tensor
    return plan.made[key]


def _as_parameter(tensor: Tensor, trainable: bool) -> Tensor:
    parameter = Parameter(tensor.shape, tensor.dtype, trainable=trainable)
    _compat.set_contents(parameter, tensor)
    return parameter


register_type(
    subclass_of(Tensor), TypeHandler(flatten_tensor, fill_tensor, {"tensor:paddle": _new_tensor})
)
