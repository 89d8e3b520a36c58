"""The plan of a restore: what a checkpoint would do to the caller's state.

Planning changes nothing. It lists the tensors to fill, which C++ checks and reads, and the actions
that then put every other value in its place.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from headrace import _native
from headrace._base._checks import printable
from headrace._base._errors import Error, MismatchError
from headrace._framework import _frameworks
from headrace._runtime import _pinned
from headrace._state._type_registry import MAPPING_TYPES, Node, Unflatten, kind_of

# The target of a node for which the state has no value.
ABSENT: Any = object()


class TensorMetadata(NamedTuple):
    """Describes a stored tensor. Tied tensors have the same `id`."""

    id: int
    dtype: str
    shape: list[int]
    per_rank: bool


class RestorePlan:
    """Collects the reads and actions of one restore. The C++ bindings read its attributes."""

    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        unflatten: Unflatten,
        *,
        in_place: bool,
        resized_rank: int | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.unflatten = unflatten  # It takes a node of any kind.
        self.has_peers = False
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
        # Planning that runs after the walk, when every parameter has been seen.
        self.postponed: list[Callable[[], None]] = []
        self._actions: list[tuple[bool, str, Callable[[], object]]] = []
        self._claimed: set[int] = set()

    def entry(self, name: str, rank: int = 0) -> "SavedEntry | None":
        found = self.checkpoint.entry(name, rank, self.resized_rank is not None)
        return None if found is None else SavedEntry(self, *found)

    def mismatch(self, path: str, complaint: str) -> None:
        if path not in self.skipped:
            self.mismatches.append(printable(f"{path} {complaint}"))

    def claim(self, container: Any, kind: type) -> bool:
        """Whether to refill a container in place. It must be a `kind`, and not yet claimed."""
        if type(container) is not kind or id(container) in self._claimed:
            return False
        self._claimed.add(id(container))
        return True

    def then(self, path: str, action: Callable[[], object], *, last: bool = False) -> None:
        """Runs `action` after the tensors are filled, and after all other actions if `last`."""
        self._actions.append((last, path, action))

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
            _pinned.wait_for_current_streams()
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
        self.tree: Node = json.loads(tree) if tree else _dict_of(tensors)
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
        others = list(map(json.loads, self._other_trees))
        return self.depends_on_ranks or (self.per_rank and self._differs(self.tree, others))

    def _differs(self, node: Node, others: list[Node]) -> bool:
        if not isinstance(node, dict | list):
            return any(type(other) is not type(node) or other != node for other in others)
        if id(node) in self._may_differ:
            return False
        keys = node.keys() if isinstance(node, dict) else range(len(node))
        for other in others:
            if (
                type(other) is not type(node)
                or (other.keys() if isinstance(other, dict) else range(len(other))) != keys
            ):
                return True
        stored = self.stored(node)
        return bool(stored and stored.per_rank) or any(
            self._differs(node[key], [other[key] for other in others]) for key in keys
        )

    def restore(self, target: Any, name: str, adapt: Callable[[Node], Node] | None = None) -> Any:
        """Plans the restore of the whole entry, from the tree that `adapt` makes of its own."""
        tree = self.tree if adapt is None else adapt(self.tree)
        try:
            return self.unflatten(tree, target, name)
        except Error:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            step = self.plan.checkpoint.step
            raise Error(f"cannot rebuild {name} from step {step}: {error!r}") from error

    def unflatten(self, node: Node, target: Any, path: str) -> Any:
        """Returns the value that `node` stands for, which is `target` if that can be filled."""
        return self.plan.unflatten(self, node, target, path)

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
        return TensorMetadata(*self._tensors[node[kind]]) if kind in {"tensor", "array"} else None

    def fill(self, tensor: Any, stored: TensorMetadata, path: str, parts: Any = None) -> None:
        self.plan.parts.append(parts)
        self.plan.ids.append(stored.id)
        self.plan.paths.append(printable(path))
        self.plan.tensors.append(tensor)


def _dict_of(tensors: Mapping[str, Any]) -> Node:
    """Returns the default tree, for an entry that C++ saved without one."""
    framework = _frameworks.in_use()

    def leaf(name: str) -> Node:
        return {"array": name} if framework == "numpy" else {"tensor": name, "framework": framework}

    if list(tensors) == [""]:
        return leaf("")
    return {"dict": [part for name in tensors for part in (name, leaf(name))]}
