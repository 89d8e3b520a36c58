"""Shows an entry's tree as indented rows of name, content, size and layout."""

import reprlib
from collections.abc import Iterator
from typing import Any

from headrace._state import _values
from headrace._state._type_registry import COLLECTION_TYPES, MAPPING_TYPES, Node
from headrace.cli._entries import EntryMetadata, TensorMetadata
from headrace.cli._terminal import size_text

Row = tuple[str, str, str, str]

_SEQUENCES = (*COLLECTION_TYPES, "named_tuple", "size", "sparse")
_WRAPPERS = {"instance", "omegaconf", "subclass", "local"}
_LONGEST_VALUE = 60
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _LONGEST_VALUE


def tree_rows(name: str, entry: EntryMetadata, depth: int | None) -> Iterator[Row]:
    shown: dict[int, str] = {}  # The label under which each container has been listed.

    def rows(label: str, node: Node, level: int) -> Iterator[Row]:
        label = "  " * level + label
        kind, children = kind_and_children(node)
        if tensor := _tensor_at(node, entry):
            yield label, *_tensor_columns(_content_of(node), tensor)
        elif id(node) in shown:
            yield label, f"the same {kind or 'value'} as {shown[id(node)]}", "", ""
        elif not children or _is_flat(node):
            yield label, node_text(node), "", ""
        else:
            if len(label) > _LONGEST_VALUE:  # or it would push every row's other columns away
                label = f"{label[:_LONGEST_VALUE]}..."
            yield label, f"{kind} of {len(children)}", "", ""
            if level != depth:
                shown[id(node)] = label.strip()
                for key, child in children:
                    yield from rows(key, child, level + 1)

    below = rows(name, entry.tree, 0)
    label, content, _, layout = next(below)
    size = sum(each.bytes for each in entry.tensors.values() if each.tied_to is None)
    if entry.per_rank or entry.rank:
        layout = ", ".join(filter(None, [layout, f"as on rank {entry.rank}"]))
    yield label, content, size_text(size) if entry.tensors else "", layout
    yield from below


def _tensor_at(node: Node, entry: EntryMetadata) -> TensorMetadata | None:
    name = tensor_name(node)
    return entry.tensors.get(name) if isinstance(name, str) else None


def tensor_name(node: Node) -> Any:
    """Returns the name of the tensor that holds the node's elements, bytes or numbers, if any."""
    node = _content_of(node)
    if not (isinstance(node, dict) and node):
        return None
    content = next(iter(node.values()))
    data = content.get("data") if isinstance(content, dict) else None
    return node.get("tensor", node.get("array", data))


def _tensor_columns(node: Node, tensor: TensorMetadata) -> tuple[str, str, str]:
    if isinstance(view := node.get("view"), list) and len(view) == 3:
        return f"{tensor.dtype}{view[1]}", "", f"a view within {size_text(tensor.bytes)}"
    is_tensor = node.keys() & {"tensor", "array"}
    content = f"{tensor.dtype}{tensor.shape}"
    return (
        content if is_tensor else f"{next(iter(node))} as {content}",
        size_text(tensor.bytes),
        _layout(tensor),
    )


def _layout(tensor: TensorMetadata) -> str:
    notes = [f"axis {axis} in {n} shards" for axis, n in enumerate(tensor.parts) if n > 1]
    if tensor.per_rank:
        notes.append("differs by rank")
    if tensor.tied_to is not None:
        notes.append(f"tied to {tensor.tied_to}")
    return ", ".join(notes)


def kind_and_children(node: Node) -> tuple[str, list[tuple[str, Node]] | None]:
    """Returns a node's kind, and its labelled children if it is a container.

    The node may be any JSON, since a C++ program can save its own trees.
    """
    if isinstance(node, list):
        return "list", _numbered(node)
    if (content := _content_of(node)) is not node:
        kind, children = kind_and_children(content)
        return _class_of(node) or kind, children
    for kind, items in node.items() if isinstance(node, dict) else ():
        if kind in MAPPING_TYPES and isinstance(items, list):
            labels = (key if isinstance(key, str) else node_text(key) for key in items[::2])
            return kind, list(zip(labels, items[1::2], strict=False))
        if kind in _SEQUENCES and isinstance(items, list):
            return kind, _numbered(items)
        if kind in {"list", *_SEQUENCES} and (columns := _columns_of(items)):
            return "table", columns
    return "", None


def _columns_of(table: Any) -> list[tuple[str, Node]]:
    """Returns the columns of a list that is stored as a table, and then its other items."""
    match table:
        case {"keys": keys, "columns": list(columns), "others": list(others)}:
            names = keys if isinstance(keys, list) else range(len(columns))
            labelled = [(f"*.{name}", each) for name, each in zip(names, columns, strict=False)]
            return labelled + list(zip(map(str, others[::2]), others[1::2], strict=False))
    return []


def _content_of(node: Node) -> Node:
    """Returns the state in the node of an instance or the like, and any other node unchanged."""
    tags = _WRAPPERS & node.keys() if isinstance(node, dict) else None
    return _content_of(node[min(tags)]) if tags else node


def _class_of(node: dict[str, Any]) -> str:
    return "OmegaConf" if "omegaconf" in node else str(node.get("class", "")).rpartition(":")[2]


def _numbered(items: list[Node]) -> list[tuple[str, Node]]:
    return [(str(i), item) for i, item in enumerate(items)]


def _is_flat(node: Node, levels: int = 4) -> bool:
    """Whether the node fits on one row, because it is shallow and holds no tensor or mapping."""
    node = _content_of(node)
    kind, children = kind_and_children(node)
    if children is None:
        return tensor_name(node) is None
    if kind in {*MAPPING_TYPES, "table"} or levels == 0:
        return False
    return all(_is_flat(each, levels - 1) for _, each in children)


def node_text(node: Node) -> str:
    if (content := _content_of(node)) is not node:
        text = node_text(content)
        return _class_of(node) + (text if text.startswith("(") else f"({text})")
    kind, children = kind_and_children(node)
    if children is None:
        return _leaf_text(node)
    items = ", ".join(node_text(each) for _, each in children[:_LONGEST_VALUE])
    if len(items) > _LONGEST_VALUE or not children:
        return f"{kind} of {len(children)}"
    if kind in {"set", "frozenset"}:
        return f"{{{items}}}"
    return f"({items})" if kind.endswith("tuple") else f"[{items}]"


def _leaf_text(node: Any) -> str:
    if not isinstance(node, dict):
        return _SHORT.repr(node)
    if "enum" in node:
        return f"{_class_of(node)}.{node['enum']}"
    if "reference" in node:
        return str(node["reference"])[:_LONGEST_VALUE]
    if "pickled" in node:
        return f"pickled {node['pickled']}"
    if "generator" in node:
        return f"generator ({node.get('type')})"
    try:
        return _SHORT.repr(_values.parse_scalar(node))
    except Exception:  # a framework's own value, or a tree that C++ made up
        return _SHORT.repr(node)
