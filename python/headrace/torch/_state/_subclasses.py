"""Stores tensor subclasses that have `__tensor_flatten__`, such as torchao's quantized tensors.

Such a tensor consists of inner tensors, and a context that says how to interpret them. A restore
fills the inner tensors of a live one. It builds a new one only from a class that the program has
registered, with us or with `torch.serialization.add_safe_globals`, since that runs its code.

In a DTensor, inner tensors that have the shape of the rank's piece are sharded as the DTensor is.
The layout of others, such as the scales of blocks, is known only to their class. Each rank then
stores its piece in a "local" node, which only the same layout can restore.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from headrace import _native
from headrace._base._errors import UsageError
from headrace._state._flatten import FlatEntry, FlatState, join, to_json
from headrace._state._pickled import SUBCLASS_BUILDERS
from headrace._state._restore_plan import ABSENT, SavedEntry
from headrace._state._type_registry import Node, TypeHandler, kind_of, register_type
from headrace._state._unflatten import unflatten_for_loader
from headrace._state._user_types import _class_names
from headrace._state._user_types._instances import build_now
from headrace._state._user_types._named_values import substitute
from headrace.torch import _compat, _dtensor, _memory

TAGS = {"subclass", "local"}


@dataclasses.dataclass(frozen=True)
class RankPiece:
    """Stands for a DTensor of which each rank stores its own piece, in a "local" node."""

    dtensor: Any


@functools.cache
def _has_protocol(kind: type[Tensor]) -> bool:
    return hasattr(kind, "__tensor_flatten__") and _memory.is_wrapper(kind)


def _is_composite_class(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Tensor) and _has_protocol(kind)


def is_composite(tensor: Tensor) -> bool:
    """Whether the tensor, or its piece if it is a DTensor, consists of inner tensors."""
    if not _has_protocol(type(tensor)):
        return False
    piece: Tensor = _memory.local(tensor)
    return _has_protocol(type(piece)) and not tensor.is_nested


def _parts_of(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Returns the inner tensors and the context. Those of a DTensor's piece are DTensors too."""
    piece = _memory.local(tensor)
    names, context = piece.__tensor_flatten__()
    inner = {name: getattr(piece, name) for name in names}
    if piece is not tensor:
        inner = {name: _dtensor.with_piece(tensor, each) for name, each in inner.items()}
    return inner, context


def _can_reshard(piece: Any) -> bool:
    """Whether the inner tensors are elementwise, with a context that knows nothing of the shape."""
    names, context = piece.__tensor_flatten__()
    inner = [getattr(piece, name) for name in names]
    leaves = _compat.tree_leaves(context)
    return not any(type(each) in {int, torch.Size} for each in leaves) and all(
        isinstance(each, Tensor)
        and each.shape == piece.shape
        and (not _has_protocol(type(each)) or _can_reshard(each))
        for each in inner
    )


def _boxes_of(dtensor: Any) -> list[Any]:
    """Returns the whole shape, and then the origin and the extent of each box in the piece."""
    parts = _dtensor.parts_of(dtensor)
    return [list(parts.shape), *([list(origin), list(extent)] for origin, _, extent in parts.boxes)]


def _is_replicated(dtensor: Any) -> bool:
    sizes = zip(dtensor.placements, dtensor.device_mesh.shape, strict=True)
    return all(placement.is_replicate() or size == 1 for placement, size in sizes)


def flatten(entry: FlatEntry, tensor: Any, path: str) -> Node:
    piece = _memory.local(tensor)
    if type(piece).__name__ == "AsyncCollectiveTensor":
        done = piece.wait()
        return entry.flatten(done if piece is tensor else _dtensor.with_piece(tensor, done), path)
    if piece is not tensor and not _can_reshard(piece):
        if not _is_replicated(tensor):
            return _flatten_piece(entry, RankPiece(tensor), path)
        tensor = piece
    try:
        inner, context = _parts_of(tensor)
    except NotImplementedError as error:
        raise entry.refusal(path, f"a {type(piece).__name__} has no parts: {error}") from error
    if any(isinstance(each, Tensor) for each in _native.leaves_in(context)):
        raise entry.refusal(
            path,
            f"the context of a {type(piece).__name__} holds a tensor; make its __tensor_flatten__ "
            "list that among the inner tensors",
        )
    items: list[Node] = []
    for name, each in inner.items():
        items += [name, entry.flatten(each, join(path, name))]
    node: Node = {
        "subclass": {"dict": items},
        "class": _class_names.name_of(type(piece)),
        "context": entry.flatten(context, join(path, "context")),
        "shape": list(tensor.shape),
    }
    return node if tensor.is_contiguous() else node | {"strides": list(tensor.stride())}


def _flatten_piece(entry: FlatEntry, piece: RankPiece, path: str) -> Node:
    try:
        boxes = _boxes_of(piece.dtensor)
    except UsageError as error:
        raise entry.refusal(path, str(error)) from None
    return {"local": entry.flatten(_memory.local(piece.dtensor), path), "boxes": boxes}


def with_rank_pieces(optimizer: Any, states: dict[Any, Any]) -> dict[Any, Any]:
    """Marks the state that some ranks may have quantized and others not, so all store it alike.

    torchao's optimizers decide that by the size of the rank's piece, which uneven shards differ in.
    """
    is_torchao = any(base.__module__.startswith("torchao.") for base in type(optimizer).__mro__)
    if not (is_torchao and isinstance(getattr(optimizer, "block_size", None), int)):
        return states
    return {
        number: {key: RankPiece(each) if _is_uneven(each) else each for key, each in state.items()}
        for number, state in states.items()
    }


def _is_uneven(value: Any) -> bool:
    if not _dtensor.is_dtensor(value):
        return False
    cuts = [1] * value.ndim
    for placement, size in zip(value.placements, value.device_mesh.shape, strict=True):
        if hasattr(placement, "dim"):
            cuts[placement.dim] *= size
    return any(length % count for length, count in zip(value.shape, cuts, strict=True))


def refill_or_build(entry: SavedEntry, node: Node, live: Any, parameter: Any, path: str) -> Any:
    """Restores composite optimizer state into `live` if that fits, or else like its parameter."""
    content = node.get("local", node)
    held = _memory.local(live) if "local" in node else live
    if isinstance(held, Tensor) and not misfit(entry, content, held, path):
        return fill(entry, node, live, path)
    entry.plan.sharding_templates[path] = parameter
    return unflatten_for_loader(entry, node, None, path)


def fill(entry: SavedEntry, node: Node, tensor: Any, path: str) -> Any:
    """Fills a live tensor, where either it or the node is composite."""
    plan, kind = entry.plan, kind_of(node)
    if isinstance(tensor, Parameter):
        plan.parameters[path] = tensor
    if kind == "local":
        if _has_layout(entry, node, tensor, path):
            entry.unflatten(node["local"], _memory.local(tensor), path)
    elif kind == "tensor":
        _fill_from_plain(entry, node, tensor, path)
    elif complaint := misfit(entry, node, tensor, path):
        plan.mismatch(path, complaint)
        plan.unfit.add(id(tensor))
    else:
        piece = _memory.local(tensor)
        inner = _parts_of(tensor if piece is not tensor and _can_reshard(piece) else piece)[0]
        for name, item in (entry.items(node["subclass"]) or {}).items():
            entry.unflatten(item, inner[name], join(path, name))
    return tensor


def misfit(entry: SavedEntry, node: Node, tensor: Any, path: str) -> str | None:
    """Says why a node's inner tensors cannot fill those of a live tensor, or returns None."""
    piece = _memory.local(tensor)
    live = type(piece).__name__
    if kind_of(node) != "subclass":
        return f"is a {live}, but was saved as a {kind_of(node)}"
    if not (is_composite(tensor) and _class_names.has_name(type(piece), node["class"])):
        return f"is a {live}, but was saved as a {node['class']}; convert it before restoring"
    if list(tensor.shape) != node["shape"]:
        return f"has the shape {list(tensor.shape)}, but was saved with {node['shape']}"
    if piece is not tensor and not (_can_reshard(piece) or _is_replicated(tensor)):
        return f"is a sharded {live}, which cannot be cut from the whole one that was saved"
    inner, context = _parts_of(piece)
    if inner.keys() != (names := (entry.items(node["subclass"]) or {}).keys()):
        return f"has the parts {sorted(inner)}, but was saved with {sorted(names)}"
    saved = build_now(entry, node["context"], lambda value: value, context, path)
    if _text_of(saved) != _text_of(context):
        return f"has the settings {context}, but was saved with {saved}"
    return None


def _text_of(context: Any) -> str:
    """Returns text that is the same for equal contexts, even if their classes define no `==`."""
    entry = FlatEntry(FlatState(), "the context")
    entry.is_key = True  # This keeps long values in the text.
    return to_json(entry.flatten(context, ""))


def _fill_from_plain(entry: SavedEntry, node: Node, tensor: Any, path: str) -> None:
    """Reads an ordinary tensor aside, and has the subclass copy it, as `load_state_dict` does."""
    piece, stored = _memory.local(tensor), entry.stored(node)
    assert stored is not None
    dtype = _memory.DTYPES[stored.dtype]
    if (stored.shape, dtype) != (list(tensor.shape), tensor.dtype):
        entry.plan.mismatch(
            path,
            f"is a {type(piece).__name__} of {tensor.dtype} and shape {list(tensor.shape)}, but "
            f"was saved as a tensor of {dtype} and shape {stored.shape}",
        )
        return
    plain = _memory.trainable_empty(tensor.shape, dtype, piece.device, tensor)
    entry.unflatten(node, plain, path)
    entry.plan.then(path, torch.no_grad()(lambda: piece.copy_(_memory.local(plain))))


def _has_layout(entry: SavedEntry, node: Node, template: Any, path: str) -> bool:
    """Whether the template has the layout of a "local" node. If not, it records a mismatch."""
    entry.needs_same_ranks = True
    if _dtensor.is_dtensor(template) and _boxes_of(template) == node["boxes"]:
        return True
    entry.plan.mismatch(
        path,
        "was saved as each rank's own piece of a quantized tensor, which cannot be resharded; "
        "restore it on the same number of ranks, sharded in the same way",
    )
    return False


def _as_parameter(node: Node, tensor: Any) -> Any:
    return Parameter(tensor, requires_grad=node["parameter"]) if "parameter" in node else tensor


def _new_piece(entry: SavedEntry, node: Node, _target: Any, path: str) -> Any:
    plan = entry.plan
    template = plan.sharding_templates.pop(path, None)  # The piece itself is not distributed.
    piece = entry.unflatten(node["local"], ABSENT, path)
    if not plan.in_place:
        plan.warn("quantized tensors that were sharded come as one rank's pieces, and not whole")
    elif _has_layout(entry, node, template, path):
        return _as_parameter(node, _dtensor.with_piece(template, piece))
    return piece


def _new_subclass(entry: SavedEntry, node: Node, target: Any, path: str) -> Any:
    templates, name = entry.plan.sharding_templates, node["class"]
    saved = entry.items(node["subclass"]) or {}
    template: Any = templates.get(path)
    is_distributed = _dtensor.is_dtensor(template) and list(template.shape) == node["shape"]
    if is_distributed and not _is_replicated(template):
        if not all(_is_elementwise(entry, each, node["shape"]) for each in saved.values()):
            entry.plan.mismatch(path, f"was saved as a whole {name}, which cannot be sharded")
            return None
        templates.update({join(path, key): template for key in saved})
    inner = {key: entry.unflatten(item, ABSENT, join(path, key)) for key, item in saved.items()}

    kind = _class_names.registered(name)
    if not _is_composite_class(kind):
        context = entry.unflatten(node["context"], ABSENT, join(path, "context"))
        return substitute(entry, name, inner | {"context": context}, target, path)

    def build(context: Any) -> Any:
        like = torch.empty(node["shape"], device="meta")
        like = _memory.local(template) if is_distributed else like
        strides = like.stride() if is_distributed else node.get("strides", like.stride())
        pieces = {key: _memory.local(each) for key, each in inner.items()}
        with torch.inference_mode(False):
            tensor = kind.__tensor_unflatten__(dict(pieces), context, like.shape, tuple(strides))
        for key, each in pieces.items():  # The class may have copied one that is not filled yet.
            if isinstance(each, Tensor) and (own := getattr(tensor, key)) is not each:
                entry.plan.then(path, torch.no_grad()(functools.partial(own.copy_, each)))
        return _as_parameter(
            node, _dtensor.with_piece(template, tensor) if is_distributed else tensor
        )

    return build_now(entry, node["context"], build, target, path)


def _new_from_pickle(entry: SavedEntry, node: Node, _target: Any, path: str) -> Any:
    """Builds a registered class from the attributes that `torch.save` took, as PyTorch does."""
    kind = _class_names.registered(node["pickled"])
    if not _is_composite_class(kind) or any(
        "__setstate__" in vars(base) for base in kind.__mro__ if base is not Tensor
    ):
        return ABSENT
    if _dtensor.is_dtensor(entry.plan.sharding_templates.get(path)):
        entry.plan.mismatch(path, f"was saved as a whole {kind.__name__}, which cannot be sharded")
        return None
    members = entry.unflatten(node["members"], ABSENT, path)
    dtype, shape, strides = entry.unflatten(node["form"], ABSENT, path)
    inner = next((each for each in members.values() if isinstance(each, Tensor)), torch.empty(0))
    with torch.inference_mode(False):
        tensor = _compat.blank_wrapper(kind, dtype, shape, strides, inner.device)
    vars(tensor).update(members)
    return tensor


def _is_elementwise(entry: SavedEntry, node: Node, shape: list[int]) -> bool:
    stored = entry.stored(node)
    return shape == (node["shape"] if kind_of(node) == "subclass" else stored and stored.shape)


register_type(
    RankPiece,
    TypeHandler(_flatten_piece, builders={"local": _new_piece, "subclass": _new_subclass}),
)
SUBCLASS_BUILDERS.append(_new_from_pickle)
_class_names.ALLOW_LISTS.append(torch.serialization.get_safe_globals)
