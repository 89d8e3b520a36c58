"""The plan of a restore: what a checkpoint would do to the caller's state.

Planning changes nothing. It lists the tensors to fill, which C++ checks and reads, and the actions
that then put every other value in its place.
"""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from headrace import _native
from headrace._base._checks import printable
from headrace._base._errors import DamageError, Error, MismatchError
from headrace._framework import _frameworks
from headrace._state._flatten import DATA_PREFIX
from headrace._state._type_registry import MAPPING_TYPES, Node, kind_of

# The target of a node for which the state has no value.
ABSENT: Any = object()
_NUMBER_TYPES = {"BOOL": "bool", "I64": "int64", "F64": "float64"}


class TensorMetadata(NamedTuple):
    """Describes a stored tensor. Tied tensors have the same `id`."""

    id: int
    dtype: str
    shape: list[int]
    per_rank: bool
    view: Node = None  # The node, if this is a view that is stored within a base.


class RestorePlan:
    """Collects the reads and actions of one restore. The C++ bindings read its attributes."""

    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        *,
        in_place: bool,
        resized_rank: int | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.walk = _native.Unflattener()
        self.is_foreign = checkpoint.source.is_foreign  # Whether another tool wrote it.
        self.has_peers = False
        self.strict = True
        # This rank, if a different number of ranks saved the checkpoint.
        self.resized_rank = resized_rank
        self.in_place = in_place  # If this is false, every tensor is new and on the host.
        self.cast = False  # Whether a tensor may take elements of another floating-point type.
        # The stored dtype of each parameter that is cast, by the parameter's id.
        self.cast_from: dict[int, str] = {}
        # The full paths that `rename` has changed or skipped, and those that are to stay unfilled.
        self.renamed: dict[str, str | None] = {}
        self.skipped: set[str] = set()
        self.mismatches: list[str] = []
        self.ids: list[int] = []
        self.paths: list[str] = []
        self.tensors: list[Any] = []
        # For each tensor, its `LocalShards`, or None if it takes the whole stored tensor.
        self.parts: list[Any] = []
        self.views = _native.Views()
        self.streams: list[_native.Stream] = []

        # New tensors by their stored ids and forms, so that tied tensors come back tied.
        self.made: dict[Any, Any] = {}
        # Live tensors by their full paths. A new tensor at such a path is sharded in the same way.
        self.sharding_templates: dict[str, Any] = {}
        # Objects in the state dicts of other objects, by their full paths.
        self.nested: dict[str, Any] = {}
        # Objects that have `load_state_dict`, by their full paths.
        self.stateful_objects: dict[str, Any] = {}
        # The paths of those to skip, because their optimizer's groups differ from the saved ones.
        self.left_out: set[str] = set()
        # The settings of each state dict that stands in for an optimizer, by its full path.
        self.optimizer_dicts: dict[str, Any] = {}
        self.made_whole: list[str] = []  # The paths of sharded tensors that come back whole.
        # Each parameter under each of its full paths.
        self.parameters: dict[str, Any] = {}
        # The ids of parameters that will not be filled, and whether modules have changed order.
        self.unfit: set[int] = set()
        self.reordered = False
        # The paths of saved and of live tensors that a module's own loading code may yet pair up.
        self.left_to_hooks: set[str] = set()
        self._warnings: dict[str, None] = {}
        # Planning that runs after the walk, when every parameter has been seen.
        self.postponed: list[Callable[[], None]] = []
        self._actions: list[tuple[bool, str, Callable[[], object]]] = []
        # The containers that the last action refills, if that is what it does.
        self.refills: list[Any] | None = None
        # The ids of the views that are stored within a base, by that base's id and their geometry.
        self.view_ids: dict[str, int] = {}

    def entry(self, name: str, rank: int = 0) -> "SavedEntry | None":
        found = self.checkpoint.entry(name, rank, self.resized_rank is not None)
        return None if found is None else SavedEntry(self, *found)

    def mismatch(self, path: str, complaint: str) -> None:
        if path not in self.skipped:
            self.mismatches.append(printable(f"{path} {complaint}"))

    def warn(self, message: str) -> None:
        """Gives a warning once the restore has succeeded, and not for a plan that is dropped."""
        self._warnings[printable(message)] = None

    def warn_of_unsaved(self, path: str, keys: Collection[Any], outcome: str) -> None:
        """Warns of a config's keys that the checkpoint lacks."""
        if keys:
            listed = ", ".join(map(str, keys))[:500]
            self.warn(f"the checkpoint lacks these keys of {path}: {listed}; {outcome}")

    def side_plan(self) -> "RestorePlan":
        """Returns an empty plan for new values that are needed during the planning."""
        side = RestorePlan(self.checkpoint, in_place=self.in_place)
        side._warnings = self._warnings
        return side

    def read_now(self) -> None:
        """Fills the tensors of a side plan, and runs its actions."""
        if self.tensors:
            for stream in self.complete().streams:
                stream.mark().wait(math.inf)
            wholes = zip(self.ids, (tuple(each.shape) for each in self.tensors), strict=True)
            self.checkpoint.read([(i, shape, (0,) * len(shape)) for i, shape in wholes], self.views)
        self._warnings = {}  # The main plan gives them.
        self.finish()

    def then(self, path: str, action: Callable[[], object], *, last: bool = False) -> None:
        """Runs `action` after the tensors are filled, and after all other actions if `last`."""
        self._actions.append((last, path, action))
        self.refills = None

    def begin_refills(self, path: str) -> list[Any]:
        """Returns a list for the walk to add live containers to, each followed by its new items."""
        pairs: list[Any] = []
        self.then(path, functools.partial(_native.refill_containers, pairs))
        self.refills = pairs
        return pairs

    def complete(self) -> "RestorePlan":
        """Ends the planning, and describes the tensors for C++."""
        while self.postponed:
            self.postponed.pop(0)()
        if self.made_whole and any(self.parts):
            warnings.warn(
                f"{self.made_whole[0]} was sharded, and comes back whole, since the state has no "
                "such tensor yet; if it is an optimizer's, put the optimizer itself in the state",
                stacklevel=1,
            )
        if self.in_place:  # an object's own loader may write pinned memory too
            _native.wait_for_current_streams()
        self.views, devices = _frameworks.describe(self.tensors, writable=True)
        self.streams = [each for device in devices for each in _frameworks.current_streams(device)]
        return self

    def finish(self) -> None:
        """Runs the actions. C++ calls this once it has filled the tensors."""
        actions, self._actions = self._actions, []  # They refer back to the plan.
        for _, path, action in sorted(actions, key=lambda each: each[0]):
            try:
                action()
            except Exception as error:
                message = f"{path} refused its saved state: {type(error).__name__}: {error}"
                raise MismatchError(printable(message)) from error
        for message in self._warnings:
            warnings.warn(message, stacklevel=1)


class SavedEntry:
    """One entry of a checkpoint. Type handlers call it to restore what a node holds."""

    def __init__(
        self,
        plan: RestorePlan,
        tree: str,
        tensors: dict[str, tuple[int, str, list[int], bool]],
        per_rank: bool,
        other_trees: list[str],
    ) -> None:
        self.plan = plan
        self.per_rank = per_rank
        self.tree, self._shared = _parse(plan, tree) if tree else (_dict_of(tensors), {})
        # The label of each node that stands for a shared container, by the node's id. On another
        # number of ranks, entries that differed may come from different ranks, and share nothing.
        scope = f"{id(self)}:" if per_rank and plan.resized_rank is not None else ""
        self.labels = {id(node): scope + label for label, node in self._shared.items()}
        self._data: dict[int, bytes] = {}
        self._tensors = tensors
        self._other_trees = other_trees
        self._may_differ: set[int] = set()
        # Whether it depends on the number of ranks even if all saved the same, as a loader's does.
        self.depends_on_ranks = False
        # Whether it holds one rank's part of a whole, for which rank 0's is no substitute.
        self.needs_same_ranks = False
        # Whether the value being built will be handed to an object's `load_state_dict`.
        self.is_for_loader = False

    def allow_rank_difference(self, node: Node) -> None:
        """Lets the node be restored on another number of ranks, though it differed between ranks.

        Call this during the walk, because the ranks are compared before postponed planning runs.
        """
        self._may_differ.add(id(node))

    def differs_between_ranks(self) -> bool:
        """Whether the ranks saved different values, other than where that has been allowed."""
        others = [_parse(self.plan, each)[0] for each in self._other_trees]
        return self.depends_on_ranks or (self.per_rank and self._differs(self.tree, others, set()))

    def _differs(self, node: Node, others: list[Node], seen: set[tuple[int, ...]]) -> bool:
        if not isinstance(node, dict | list):
            return any(type(other) is not type(node) or other != node for other in others)
        # A shared container is compared once. If it had differed, the search would have ended.
        compared = (id(node), *map(id, others))
        if id(node) in self._may_differ or compared in seen:
            return False
        if id(node) in self.labels:
            seen.add(compared)
        keys = node.keys() if isinstance(node, dict) else range(len(node))
        for other in others:
            if (
                type(other) is not type(node)
                or (other.keys() if isinstance(other, dict) else range(len(other))) != keys
            ):
                return True
        names = (node.get(tag) for tag in ("tensor", "array", "data") if isinstance(node, dict))
        return any(type(name) is str and self._tensors[name][3] for name in names) or any(
            self._differs(node[key], [other[key] for other in others], seen) for key in keys
        )

    def restore(self, target: Any, name: str, adapt: Callable[[Node], Node] | None = None) -> Any:
        """Plans the restore of the whole entry, from the tree that `adapt` makes of its own."""
        tree = self.tree if adapt is None else adapt(self.tree)
        try:
            return self.plan.walk.unflatten(self, tree, target, name, True)
        except Error:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            if self.plan.is_foreign:  # Its pickle may have given a framework any arguments.
                raise Error(f"cannot rebuild {name}: {error!r}") from error
            if isinstance(error, RuntimeError):
                raise
            step = self.plan.checkpoint.step
            raise Error(f"cannot rebuild {name} from step {step}: {error!r}") from error

    def unflatten(self, node: Node, target: Any, path: str) -> Any:
        """Returns the value that `node` stands for, which is `target` if that can be filled."""
        return self.plan.walk.unflatten(self, node, target, path, False)

    def unflatten_all(self, nodes: list[Node], target: Any, path: str) -> list[Any]:
        """Returns the values of `nodes`. If `target` is a sequence, it has a target for each."""
        return self.plan.walk.unflatten_all(self, nodes, target, path)

    def items(self, node: Node) -> dict[Any, Node] | None:
        """Returns a mapping's nodes by their keys, or None if `node` is not a mapping."""
        kind = kind_of(node)
        if kind not in MAPPING_TYPES:
            return None
        flat = node[kind]
        keys = (key if type(key) is str else self.unflatten(key, ABSENT, "") for key in flat[::2])
        return dict(zip(keys, flat[1::2], strict=True))

    def stored(self, node: Node) -> TensorMetadata | None:
        """Returns the stored tensor of a tensor's or an array's node, or None for other nodes."""
        kind = kind_of(node)
        if kind not in {"tensor", "array"}:
            return None
        stored = TensorMetadata(*self._tensors[node[kind]])
        return self._view_in(stored, node) if "view" in node else stored

    def data(self, reference: Node) -> bytes:
        """Returns the bytes of a long value. The first call reads those of the whole entry."""
        if not self._data:
            rows = {
                row[0]: row[:3] for k, row in self._tensors.items() if k.startswith(DATA_PREFIX)
            }
            read = _native.read_data(self.plan.checkpoint, [*rows.values()])
            self._data.update(zip(rows, read, strict=True))
        return self._data[self._tensors[reference["data"]][0]]

    def numbers(self, reference: Node) -> list[Any]:
        """Returns the items of a long list of numbers."""
        import numpy as np

        dtype = _NUMBER_TYPES[self._tensors[reference["data"]][1]]
        return np.frombuffer(self.data(reference), dtype).tolist()  # type: ignore[no-any-return]

    def fill(self, tensor: Any, stored: TensorMetadata, path: str, parts: Any = None) -> None:
        if stored.view is not None:
            self._fill_from_view(tensor, stored, path, parts)
            return
        self.plan.parts.append(parts)
        self.plan.ids.append(stored.id)
        self.plan.paths.append(printable(path))
        self.plan.tensors.append(tensor)

    def _view_in(self, base: TensorMetadata, node: Node) -> TensorMetadata:
        """Describes a view that is stored within `base`. Its id is negative."""
        offset, shape, strides = node["view"]
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if offset < 0 or min(shape + strides, default=1) < 1 or last >= math.prod(base.shape):
            raise ValueError(f"the view {node['view']} does not lie within its base")
        ids = self.plan.view_ids
        number = ids.setdefault(f"{base.id} {node['view']}", -1 - len(ids))
        return base._replace(id=number, shape=shape, view=node)

    def _fill_from_view(self, tensor: Any, stored: TensorMetadata, path: str, parts: Any) -> None:
        """Reads the base into new memory, and plans a copy from the view of that."""
        node = stored.view
        is_torch = isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))
        source = {"tensor" if is_torch else "array": node[kind_of(node)], "view": node["view"]}
        view = self.unflatten(source, ABSENT, path)
        saved_dtype, dtype = (str(each.dtype).rpartition(".")[2] for each in (view, tensor))
        shape = list(parts.shape if parts else tensor.shape)
        may_cast = self.plan.cast and "float" in saved_dtype and "float" in dtype
        if shape != stored.shape or not (dtype == saved_dtype or may_cast):
            self.plan.mismatch(
                path, f"is {dtype}{shape}, but was saved as {saved_dtype}{stored.shape}"
            )
            return
        whole = [0] * len(shape)
        for origin, local_origin, extent in parts.boxes if parts else [(whole, whole, shape)]:
            live = tensor.detach() if is_torch else tensor
            there, here = (_box_at(each, extent) for each in (origin, local_origin))
            self.plan.then(path, functools.partial(live.__setitem__, here, view[there]))


def _box_at(origin: Sequence[int], extent: Sequence[int]) -> tuple[Any, ...]:
    return (*(slice(at, at + size) for at, size in zip(origin, extent, strict=True)), ...)


def _parse(plan: RestorePlan, text: str) -> tuple[Node, dict[str, Node]]:
    """Returns a tree, and the nodes of its shared containers by their labels."""
    try:
        return _native.parse_tree(text)
    except ValueError as error:
        raise DamageError(
            f"the manifest of step {plan.checkpoint.step} is damaged: {error}"
        ) from error


def _dict_of(tensors: Mapping[str, Any]) -> Node:
    """Returns the default tree, for an entry that C++ saved without one."""
    framework = _frameworks.in_use()

    def leaf(name: str) -> Node:
        return {"array": name} if framework == "numpy" else {"tensor": name, "framework": framework}

    if list(tensors) == [""]:
        return leaf("")
    return {"dict": [part for name in tensors for part in (name, leaf(name))]}
