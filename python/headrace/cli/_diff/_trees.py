"""Walks two trees side by side. It compares their plain values, and pairs their tensors."""

import base64
import contextlib
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import _native
from headrace._base._errors import DamageError
from headrace._state._flatten import join
from headrace._state._type_registry import MAPPING_TYPES, Node
from headrace.cli._diff._tensors import Operand, Pair
from headrace.cli._entries import EntryMetadata
from headrace.cli._tree_view import kind_and_children, node_text, tensor_name

# One line of the report. docs/command.md gives its keys.
Change = dict[str, Any]
Children = dict[str, Node]

# A longer list of numbers is compared as one tensor, and a longer end that one list has beyond the
# other is one change.
_LONGEST_LISTED = 8
_NUMBER_DTYPES = {int: "I64", float: "F64", bool: "BOOL"}
_CODES = {"I64": "i8", "F64": "f8", "BOOL": "?"}
# What our record of an optimizer has beside its state dict.
_OPTIMIZER_EXTRAS = ("param_shapes", "param_strides", "class")
# The parts that DDP, torch.compile and the like add to names. Our checkpoints leave them out.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")


@dataclass(frozen=True)
class TreeSide:
    """One checkpoint's entry, and the id of each of its tensors."""

    entry: EntryMetadata
    ids: dict[str, int]
    checkpoint: _native.Checkpoint

    def operand(self, node: Node) -> Operand | None:
        """Returns the stored tensor that holds the node's elements, if there is one."""
        name = tensor_name(node)
        if not isinstance(name, str) or (stored := self.entry.tensors.get(name)) is None:
            return None
        whole = tuple(stored.shape)
        width = stored.bytes // max(math.prod(whole), 1)
        if "view" not in node:
            return Operand(stored.dtype, whole, width, self.ids[name], whole)
        match node["view"]:
            case [int(offset), list(shape), list(strides)] if len(shape) == len(strides) and all(
                type(each) is int and each >= 0 for each in (offset, *shape, *strides)
            ):
                last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
                if 0 not in shape and last < math.prod(whole):
                    view = offset, tuple(strides)
                    return Operand(stored.dtype, tuple(shape), width, self.ids[name], whole, view)
        raise DamageError(f"a view of {name!r} has no valid offset, shape and strides")

    def rows(self, node: Node) -> list[Node] | None:
        """Returns the items of a list that is stored by column, or None for any other node."""
        match next(iter(node.values()), None) if isinstance(node, dict) else None:
            case {"keys": None | list() as keys, "columns": list(columns), "others": list(others)}:
                rows: list[Node] = [
                    {"dict": [part for pair in zip(keys, row, strict=False) for part in pair]}
                    if keys
                    else {"tuple": list(row)}
                    for row in zip(*map(self._column, columns), strict=False)
                ]
                for position, item in zip(others[::2], others[1::2], strict=False):
                    rows.insert(position if type(position) is int else len(rows), item)
                return rows
        return None

    def _column(self, node: Node) -> list[Node]:
        stored = self.operand(node)
        if stored is None or stored.dtype not in _CODES:
            return [item for _, item in _items(node)]
        [data] = _native.read_data(self.checkpoint, [(stored.id, stored.dtype, stored.whole)])
        return list(np.frombuffer(data, _CODES[stored.dtype]).tolist())

    def describe(self, node: Node) -> Any:
        """Returns a number, a boolean or None as itself, and any other value as short text."""
        if operand := self.operand(node):
            return _form_of(operand)
        if (number := _number(node)) is not None or node is None:
            return number
        return node_text(node)


class TreeComparison:
    def __init__(self) -> None:
        self.changes: list[Change] = []
        # Those of `changes` that are two tensors of one shape, whose elements may yet prove equal.
        self.tensors: list[tuple[Change, Pair]] = []
        self.equal = 0
        # The pairs of containers that have been walked. Holding them keeps their ids unique.
        self._seen: dict[tuple[int, int], tuple[Node, Node]] = {}

    def compare_entry(self, name: str, a: TreeSide | None, b: TreeSide | None) -> None:
        if a and b:
            self._compare(name, a, a.entry.tree, b, b.entry.tree)
        elif a:
            self._add(name, "removed", a=a.describe(a.entry.tree))
        elif b:
            self._add(name, "added", b=b.describe(b.entry.tree))

    def _add(self, name: str, change: str, **values: Any) -> Change:
        self.changes.append({"name": name, "change": change, **values})
        return self.changes[-1]

    def _compare(self, path: str, a: TreeSide, old: Node, b: TreeSide, new: Node) -> None:
        first, second = a.operand(old), b.operand(new)
        # A long value may be in a tensor file on one side, and in the tree on the other.
        least = 0 if first or second else _LONGEST_LISTED + 1
        first, second = first or _inline(old, least), second or _inline(new, least)
        if first and second:
            change = self._add(path, "changed", a=_form_of(first), b=_form_of(second))
            dtypes = {first.dtype, second.dtype}
            if first.shape == second.shape and (len(dtypes) == 1 or "F4X2" not in dtypes):
                self.tensors.append((change, (first, second)))
            return

        before, after = _children(a, old), _children(b, new)
        if before is not None and after is not None:
            # A container that the state holds in several places is listed in the first.
            if (id(old), id(new)) not in self._seen:
                self._seen[id(old), id(new)] = old, new
                self._compare_children(path, a, before, b, after)
        elif before is after and not (first or second) and _spelling(old) == _spelling(new):
            self.equal += 1
        else:
            change = self._add(path, "changed", a=a.describe(old), b=b.describe(new))
            if {type(change["a"]), type(change["b"])} <= {int, float}:
                change["difference"] = change["b"] - change["a"]

    def _compare_children(
        self, path: str, a: TreeSide, before: Children, b: TreeSide, after: Children
    ) -> None:
        before, after = _unwrapped(before, after), _unwrapped(after, before)
        before, after = _by_name(before, after), _by_name(after, before)
        if ("param_shapes" in before) != ("param_shapes" in after) and "param_groups" in before:
            for key in _OPTIMIZER_EXTRAS:
                before.pop(key, None)
                after.pop(key, None)
        for key, old in before.items():
            if key in after:
                self._compare(join(path, key), a, old, b, after[key])
        for change, letter, side, own, other in (
            ("removed", "a", a, before, after),
            ("added", "b", b, after, before),
        ):
            keys = [key for key in own if key not in other]
            if len(keys) > _LONGEST_LISTED and keys == list(map(str, range(len(other), len(own)))):
                ends = join(path, f"{keys[0]} to {keys[-1]}")
                self._add(ends, change, **{letter: f"{len(keys)} items"})
                continue
            for key in keys:
                self._add(join(path, key), change, **{letter: side.describe(own[key])})


def _form_of(operand: Operand) -> str:
    return f"{operand.dtype}{list(operand.shape)}"


def _spelling(node: Node) -> str:
    """Returns text that is equal for equal values of one type, even for NaN."""
    return repr(node if (number := _number(node)) is None else number)


def _children(side: TreeSide, node: Node) -> Children | None:
    """Returns a container's items by their labels, or None for any other node."""
    if side.operand(node):
        return None
    items = kind_and_children(side.rows(node) or node)[1]
    # A node of another kind, such as a generator's, may hold tensors in its members.
    if items is None and isinstance(node, dict) and dict in map(type, node.values()):
        items = list(node.items())
    if items is None:
        return None
    children: Children = {}
    for label, child in items:
        # The keys 1 and "1" have one label.
        children[f"{label}#{len(children)}" if label in children else label] = child
    return children


def _number(node: Node) -> int | float | None:
    """Returns the value of a number of Python's or NumPy's."""
    if isinstance(node, int | float):
        return node
    with contextlib.suppress(TypeError, ValueError, IndexError):  # A tree may be any JSON.
        match node:
            case {"float": bits}:
                return float(np.frombuffer(bytes.fromhex(bits), ">f8")[0])
            case {"scalar": data, "dtype": dtype}:
                value = np.frombuffer(base64.b64decode(data), dtype)[0].item()
                return value if isinstance(value, int | float) else None
    return None


def _inline(node: Node, least: int) -> Operand | None:
    """Returns a sequence of at least so many numbers of one type as a tensor.

    If `least` is 0, text and bytes count too.
    """
    data = None
    match node if least == 0 else None:
        case str():
            data = node.encode(errors="surrogatepass")
        case {"bytes": str(text)} | {"bytearray": str(text)} | {"str": str(text)}:
            data = base64.b64decode(text)
    if data is not None:
        return Operand("U8", (len(data),), 1, data=data)
    kind, items = kind_and_children(node)
    if not items or len(items) < least or kind in MAPPING_TYPES or _number(items[0][1]) is None:
        return None
    numbers = [_number(item) for _, item in items]
    if len(kinds := set(map(type, numbers))) > 1:
        return None
    dtype = _NUMBER_DTYPES[kinds.pop()]
    with contextlib.suppress(OverflowError):
        array = np.array(numbers, _CODES[dtype])
        return Operand(dtype, array.shape, array.itemsize, data=array.tobytes())
    return None


def _unwrapped(children: Children, other: Children) -> Children:
    """Removes wrappers' parts from the labels, if more of them are then in `other` too."""
    if children.keys() <= other.keys():
        return children
    plain = {_WRAPPERS.sub("", label): child for label, child in children.items()}
    has_more = len(plain.keys() & other.keys()) > len(children.keys() & other.keys())
    return plain if has_more and len(plain) == len(children) else children


def _by_name(optimizer: Children, other: Children) -> Children:
    """Gives an optimizer of another tool the names that `other` has for its parameters.

    It has their positions, or their names within the model. Anything else is returned as it is.
    """
    positions, names = _parameters_of(optimizer), _parameters_of(other)
    if not positions or len(names) != len(positions) or "state" not in optimizer:
        return optimizer
    pairs = zip(positions, names, strict=True)
    if not all(type(own) is int or str(name).endswith(f".{own}") for own, name in pairs):
        return optimizer
    name_of = {str(position): name for position, name in zip(positions, names, strict=True)}

    def named(group: Node) -> Node:
        items = dict(_items(group))
        items["params"] = [name_of[str(each)] for _, each in _items(items.get("params"))]
        return {"dict": [part for item in items.items() for part in item]}

    state = [x for key, each in _items(optimizer["state"]) for x in (name_of.get(key, key), each)]
    groups = [named(group) for _, group in _items(optimizer["param_groups"])]
    return optimizer | {"state": {"dict": state}, "param_groups": groups}


def _parameters_of(optimizer: Children) -> list[Node]:
    groups = (dict(_items(group)) for _, group in _items(optimizer.get("param_groups")))
    return [each for group in groups for _, each in _items(group.get("params"))]


def _items(node: Node) -> list[tuple[str, Node]]:
    return kind_and_children(node)[1] or []
