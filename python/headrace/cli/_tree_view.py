"""Shows an entry's tree as indented rows of name, content, size and layout."""

import reprlib
from collections.abc import Iterator
from typing import Any

from headrace._state import _values
from headrace._state._type_registry import MAPPING_TYPES, Node
from headrace.cli._entries import EntryMetadata, TensorMetadata
from headrace.cli._terminal import size_text

Row = tuple[str, str, str, str]

_SEQUENCES = (*_values.COLLECTION_TYPES, "named_tuple", "size", "sparse")
_LONGEST_VALUE = 60
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _LONGEST_VALUE


def tree_rows(name: str, entry: EntryMetadata, depth: int | None) -> Iterator[Row]:
    def rows(label: str, node: Node, level: int) -> Iterator[Row]:
        label = "  " * level + label
        kind, children = _kind_and_children(node)
        if tensor := _tensor_at(node, entry):
            yield label, f"{tensor.dtype}{tensor.shape}", size_text(tensor.bytes), _layout(tensor)
        elif not children or _is_flat(node):
            yield label, _text(node), "", ""
        else:
            if len(label) > _LONGEST_VALUE:  # or it would push every row's other columns away
                label = f"{label[:_LONGEST_VALUE]}..."
            yield label, f"{kind} of {len(children)}", "", ""
            if level != depth:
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
    name = node.get("tensor", node.get("array")) if isinstance(node, dict) else None
    return entry.tensors.get(name) if isinstance(name, str) else None


def _layout(tensor: TensorMetadata) -> str:
    notes = [f"axis {axis} in {n} shards" for axis, n in enumerate(tensor.parts) if n > 1]
    if tensor.per_rank:
        notes.append("differs by rank")
    if tensor.tied_to is not None:
        notes.append(f"tied to {tensor.tied_to}")
    return ", ".join(notes)


def _kind_and_children(node: Node) -> tuple[str, list[tuple[str, Node]] | None]:
    """Returns a node's kind, and its labelled children if it is a container.

    The node may be any JSON, since a C++ program can save its own trees.
    """
    if isinstance(node, list):
        return "list", _numbered(node)
    for kind, items in node.items() if isinstance(node, dict) else ():
        if kind in MAPPING_TYPES and isinstance(items, list):
            labels = (key if isinstance(key, str) else _text(key) for key in items[::2])
            return kind, list(zip(labels, items[1::2], strict=False))
        if kind in _SEQUENCES and isinstance(items, list):
            return kind, _numbered(items)
    return "", None


def _numbered(items: list[Node]) -> list[tuple[str, Node]]:
    return [(str(i), item) for i, item in enumerate(items)]


def _is_flat(node: Node) -> bool:
    """Whether the node fits on one row, because it holds no tensor and no mapping."""
    kind, children = _kind_and_children(node)
    if children is None:
        return not (isinstance(node, dict) and node.keys() & {"tensor", "array"})
    return kind not in MAPPING_TYPES and all(_is_flat(each) for _, each in children)


def _text(node: Node) -> str:
    kind, children = _kind_and_children(node)
    if children is None:
        return _leaf_text(node)
    items = ", ".join(_text(each) for _, each in children[:_LONGEST_VALUE])
    if len(items) > _LONGEST_VALUE or not children:
        return f"{kind} of {len(children)}"
    if kind in {"set", "frozenset"}:
        return f"{{{items}}}"
    return f"({items})" if kind.endswith("tuple") else f"[{items}]"


def _leaf_text(node: Any) -> str:
    if not isinstance(node, dict):
        return _SHORT.repr(node)
    if "generator" in node:
        return f"generator ({node.get('type')})"
    try:
        return _SHORT.repr(_values.parse_scalar(node))
    except Exception:  # a framework's own value, or a tree that C++ made up
        return _SHORT.repr(node)
