"""What kind of value a saved tree's node stands for, as docs/format.md defines them."""

from headrace import _values
from headrace._values import Node

MAPPING_TYPES = {name: kind for kind, name in _values.MAPPINGS.items()}
COLLECTION_TYPES = {name: kind for kind, name in _values.COLLECTIONS.items()}
# Whose adapter decodes each kind that is not Python's own. A tensor's node may name another.
FRAMEWORK_KINDS = {
    **dict.fromkeys(("tensor", "sparse", "size", "torch_dtype", "torch_device"), "torch"),
    **dict.fromkeys(("array", "scalar", "numpy_dtype"), "numpy"),
}
_KINDS = {
    "named_tuple",
    "generator",
    *MAPPING_TYPES,
    *COLLECTION_TYPES,
    *_values.DECODERS,
    *FRAMEWORK_KINDS,
}


def kind_of(node: Node) -> str:
    if type(node) is not dict:
        return "list" if type(node) is list else "value"
    for key in node:
        if key in _KINDS:
            return str(key)
    raise ValueError(f"no kind of value has the members {list(node)}")


def framework_of(tensor: Node) -> str:
    return "paddle" if tensor.get("framework") == "paddle" else "torch"
