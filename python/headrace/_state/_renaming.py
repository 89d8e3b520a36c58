"""Applies the `rename` of a restore to a saved tree, and to the names in a saved optimizer."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from headrace._base._errors import UsageError
from headrace._state._flatten import join, to_json
from headrace._state._restore_plan import RestorePlan
from headrace._state._rng import GlobalRng
from headrace._state._type_registry import MAPPING_TYPES, TYPES, Node, is_stateful, kind_of

Rename = Callable[[str], str | None]
# A tensor's new name within its entry, and its node.
_Member = tuple[str, Node]


def check_rename(rename: Any) -> None:
    if rename is not None and not callable(rename):
        raise UsageError(
            f"rename must be a function of a tensor's name, not a {type(rename).__qualname__}; "
            "for a dict, pass lambda name: names.get(name, name)"
        )


def renamed(plan: RestorePlan, tree: Node, name: str, target: Any, rename: Rename) -> Node:
    """Returns an entry's tree with its tensors under their new names, which the plan records."""
    return _nested(_Renamer(plan, name, rename).walk(tree, target, "", []), target)


def full_paths(plan: RestorePlan, names: Sequence[Any], optimized: Container[int]) -> list[Any]:
    """Returns the full paths, as they were saved, of the parameters that an optimizer names.

    Other tools name a parameter within its model. That model is taken to be the one with which the
    most names lead to the parameters whose ids are in `optimized`.
    """
    texts = [name for name in names if isinstance(name, str)]
    if not (plan.is_foreign and texts):
        return list(names)
    paths = {
        path
        for path, each in parameters_by_saved_path(plan).items()
        if each is None or id(each) in optimized
    }
    endings = {f".{name}" for name in (texts[0], texts[len(texts) // 2], texts[-1])}
    models = {path.removesuffix(end) for path in paths for end in endings if path.endswith(end)}
    model = max(["", *sorted(models)], key=lambda m: sum(join(m, name) in paths for name in texts))
    return [join(model, name) if isinstance(name, str) else name for name in names]


def parameters_by_saved_path(plan: RestorePlan) -> dict[str, Any]:
    """Returns each live parameter under the full paths that it was saved with.

    The path of a skipped tensor gives None.
    """
    moved = {old: plan.parameters.get(new or "") for old, new in plan.renamed.items()}
    return plan.parameters | moved


def skipped_parameters(plan: RestorePlan) -> set[int]:
    """Returns the ids of the live parameters that `rename` has left without a saved value."""
    if not plan.skipped:
        return set()
    filled = {id(each) for path, each in plan.parameters.items() if path not in plan.skipped}
    return set(map(id, plan.parameters.values())) - filled


def pairs_of(node: Node) -> list[tuple[Node, Node]] | None:
    """Returns the nodes of a mapping's keys and values, or None if the node is no mapping."""
    kind = kind_of(node)
    if kind not in MAPPING_TYPES:
        return None
    return list(zip(node[kind][::2], node[kind][1::2], strict=True))


def with_pairs(node: Node, pairs: Iterable[tuple[Node, Node]]) -> Node:
    """Returns a mapping like `node` with these keys and values, or `node` if it has them."""
    kind, flat = kind_of(node), [part for pair in pairs for part in pair]
    return node if _are_same(flat, node[kind]) else node | {kind: flat}


def _are_same(first: list[Node], second: list[Node]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class _Renamer:
    def __init__(self, plan: RestorePlan, entry: str, rename: Rename) -> None:
        self._plan, self._entry, self._rename = plan, entry, rename
        self._old_names: dict[str, str] = {}
        self._tensors_seen = 0
        # The ids of the nodes that hold no tensor. A shared container is one node in many places.
        self._plain: set[int] = set()

    def walk(self, node: Node, target: Any, path: str, leaving: list[_Member]) -> Node:
        """Returns the renamed node, and adds to `leaving` the tensors that belong outside it."""
        if type(node) not in {list, dict} or id(node) in self._plain:
            return node
        before = self._tensors_seen
        result = self._walk_container(node, target, path, leaving)
        if self._tensors_seen == before and not isinstance(target, GlobalRng):
            self._plain.add(id(node))
        return result

    def _walk_container(self, node: Node, target: Any, path: str, leaving: list[_Member]) -> Node:
        if type(node) is list:
            live = dict(enumerate(target if isinstance(target, list) else ()))
            items = [self.walk(n, live.get(i), join(path, i), leaving) for i, n in enumerate(node)]
            return node if _are_same(items, node) else items
        pairs = pairs_of(node)
        # An optimizer's state follows the names of its parameters.
        if pairs is None or isinstance(target, GlobalRng) or _is_optimizer([k for k, _ in pairs]):
            return node
        if self._plan.is_foreign and (unwrapped := TYPES[type(target)].unwrapped):
            keys = unwrapped(target, [key for key, _ in pairs])
            pairs = list(zip(keys, (child for _, child in pairs), strict=True))
        prefix = join(path, "")
        kept: list[tuple[Node, Node]] = []
        for key, child in pairs:
            members: list[_Member] = []
            if type(key) is dict:
                kept.append((key, child))
            elif type(key) is str and (_is_tensor(child) or key.endswith("_extra_state")):
                if (new := self._new_name(prefix + key)) == prefix + key:
                    kept.append((key, child))
                elif new is not None:
                    members.append((new, child))
            else:
                inner = target.get(key) if isinstance(target, dict) else None
                rest = self.walk(child, inner, f"{prefix}{key}", members)
                if not members or pairs_of(rest) != []:
                    kept.append((key, rest))
            kept += [(n.removeprefix(prefix), each) for n, each in members if n.startswith(prefix)]
            leaving += [(n, each) for n, each in members if not n.startswith(prefix)]
        return with_pairs(node, kept)

    def _new_name(self, old: str) -> str | None:
        self._tensors_seen += 1
        new = self._rename(old)
        plan, path = self._plan, join(self._entry, old)
        if new is None:
            plan.renamed[path] = None
            if old not in self._old_names:
                plan.skipped.add(path)
            return None
        if not isinstance(new, str):
            raise UsageError(f"rename must return a name or None, but gave {new!r} for {old!r}")
        if (first := self._old_names.setdefault(new, old)) != old:
            raise UsageError(
                f"rename gives both {first!r} and {old!r} the name {new!r}; return None for one"
            )
        plan.skipped.discard(join(self._entry, new))
        if new != old:
            plan.renamed[path] = join(self._entry, new)
        return new


def _is_optimizer(keys: Sequence[Node]) -> bool:
    return "state" in keys and ("param_groups" in keys or "param_shapes" in keys)


def _is_tensor(node: Node) -> bool:
    """Whether the node is a tensor, or a value such as a sparse tensor that consists of some."""
    if type(node) is not dict or kind_of(node) in {*MAPPING_TYPES, "tuple", "generator"}:
        return False
    text = to_json(node)
    return '"tensor":' in text or '"array":' in text


def _nested(node: Node, target: Any) -> Node:
    """Moves a member such as "a.w" into the mapping "a", where the target is a dict with an "a"."""
    pairs = pairs_of(node)
    if pairs is None or not isinstance(target, dict) or is_stateful(type(target)):
        return node
    named = {key: child for key, child in pairs if type(key) is str}
    moved: dict[str, list[tuple[Node, Node]]] = {}
    kept = []
    for key, child in pairs:
        head, dot, rest = key.partition(".") if type(key) is str else ("", "", "")
        if not dot or key in target or head not in target:
            kept.append((key, child))
            continue
        if head not in named:
            kept.append((head, named.setdefault(head, {"dict": []})))
        moved.setdefault(head, []).append((rest, child))
    for index, (key, child) in enumerate(kept):
        if type(key) is str and (inner := pairs_of(child)) is not None:
            kept[index] = (
                key,
                _nested(with_pairs(child, inner + moved.pop(key, [])), target.get(key)),
            )
    # What is left would go below a value that is no mapping, so the restore will report it.
    kept += [(f"{head}.{rest}", child) for head, each in moved.items() for rest, child in each]
    return with_pairs(node, kept)
