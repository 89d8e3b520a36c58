"""What a checkpoint would do to the caller's state.

Planning changes nothing. It lists the tensors to fill, which C++ checks and reads, and the actions
that then put every other value in its place.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from headrace import _frameworks, _native, _pinned
from headrace._checks import printable
from headrace._errors import Error, MismatchError
from headrace._nodes import MAPPING_TYPES, kind_of
from headrace._values import Node

# Takes the entry, the node, the template, and the full path; gives the restored value.
Decoder = Callable[["SavedEntry", Node, Any, str], Any]

# The template where the state has nothing.
ABSENT: Any = object()


class Stored(NamedTuple):
    id: int
    dtype: str
    shape: list[int]
    per_rank: bool


class Plan:
    """The bindings read its attributes. `decoder` is one for a node of any kind."""

    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        decoder: Decoder,
        *,
        in_place: bool,
        newcomer: int | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.decoder = decoder
        self.has_peers = False
        self.newcomer = newcomer  # this rank, if the checkpoint is of another number of them
        self.in_place = in_place  # if not, every tensor is new, and on the host
        self.mismatches: list[str] = []
        self.ids: list[int] = []
        self.paths: list[str] = []
        self.tensors: list[Any] = []
        # For each, which boxes of the stored tensor it takes, if not all.
        self.parts: list[Any] = []
        self.views = _native.Views()
        self.streams: list[_native.Stream] = []

        # New tensors by what they hold, so that tied ones come back tied.
        self.made: dict[Any, Any] = {}
        # Sharded tensors by their full paths, for new ones to be sharded alike.
        self.likes: dict[str, Any] = {}
        # Objects in the state dicts of other objects, by their full paths.
        self.nested: dict[str, Any] = {}
        # Objects that load their own state dicts, by their full paths, and the paths of those that
        # are not to, because the optimizer that they follow has other groups.
        self.loaders: dict[str, Any] = {}
        self.left_out: set[str] = set()
        self.made_whole: list[str] = []  # though they were saved sharded
        # Each parameter under each of its full paths.
        self.parameters: dict[str, Any] = {}
        # The ids of parameters that will not be filled, and whether modules have changed order.
        self.unfit: set[int] = set()
        self.reordered = False
        # What has to wait until every parameter has been seen.
        self.postponed: list[Callable[[], None]] = []
        self._actions: list[tuple[bool, str, Callable[[], object]]] = []
        self._claimed: set[int] = set()

    def entry(self, name: str, rank: int = 0) -> "SavedEntry | None":
        found = self.checkpoint.entry(name, rank, self.newcomer is not None)
        return None if found is None else SavedEntry(self, *found)

    def mismatch(self, path: str, complaint: str) -> None:
        self.mismatches.append(printable(f"{path} {complaint}"))

    def claim(self, container: Any, kind: type) -> bool:
        """Whether to refill it where it is: not if it is of another kind, or was met before."""
        if type(container) is not kind or id(container) in self._claimed:
            return False
        self._claimed.add(id(container))
        return True

    def then(self, path: str, action: Callable[[], object], *, last: bool = False) -> None:
        """Runs `action` once the tensors are filled. Generators go `last`: others may draw."""
        self._actions.append((last, path, action))

    def complete(self) -> "Plan":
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
        actions, self._actions = self._actions, []  # they refer back to the plan
        for _, path, action in sorted(actions, key=lambda each: each[0]):
            try:
                action()
            except Exception as error:
                message = f"{path} refused its saved state: {type(error).__name__}: {error}"
                raise MismatchError(printable(message)) from error


class SavedEntry:
    """One entry of a checkpoint."""

    def __init__(
        self,
        plan: Plan,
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
        self._excused: set[int] = set()
        # Even if it was equal on all, as a position in a share of the data.
        self.depends_on_ranks = False
        # Whether it holds one rank's part of a whole, for which rank 0's is no substitute.
        self.needs_same_ranks = False
        # Whether the value being decoded will be handed to an object's `load_state_dict`.
        self.is_for_loader = False

    def excuse(self, node: Node) -> None:
        """Says that its template knows what to do if it differed between ranks.

        Call at once: ranks are compared without what has been postponed.
        """
        self._excused.add(id(node))

    def differs_between_ranks(self) -> bool:
        """Apart from what has been excused."""
        others = list(map(json.loads, self._other_trees))
        return self.depends_on_ranks or (self.per_rank and self._differs(self.tree, others))

    def _differs(self, node: Node, others: list[Node]) -> bool:
        if not isinstance(node, dict | list):
            return any(type(other) is not type(node) or other != node for other in others)
        if id(node) in self._excused:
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

    def restore(self, template: Any, name: str) -> Any:
        try:
            return self.decode(self.tree, template, name)
        except Error:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            step = self.plan.checkpoint.step
            raise Error(f"cannot rebuild {name} from step {step}: {error!r}") from error

    def decode(self, node: Node, template: Any, path: str) -> Any:
        """The value that `node` stands for: `template` itself, where that can be filled."""
        return self.plan.decoder(self, node, template, path)

    def items(self, node: Node) -> dict[Any, Node] | None:
        """A mapping's nodes by their keys; None if `node` is no mapping."""
        kind = kind_of(node)
        if kind not in MAPPING_TYPES:
            return None
        flat = node[kind]
        keys = (key if type(key) is str else self.decode(key, ABSENT, "") for key in flat[::2])
        return dict(zip(keys, flat[1::2], strict=True))

    def stored(self, node: Node) -> Stored | None:
        """What a tensor's or an array's node refers to."""
        kind = kind_of(node)
        return Stored(*self._tensors[node[kind]]) if kind in {"tensor", "array"} else None

    def fill(self, tensor: Any, stored: Stored, path: str, parts: Any = None) -> None:
        self.plan.parts.append(parts)
        self.plan.ids.append(stored.id)
        self.plan.paths.append(printable(path))
        self.plan.tensors.append(tensor)


def _dict_of(tensors: Mapping[str, Any]) -> Node:
    """The tree of an entry that C++ saved without one."""
    framework = _frameworks.in_use()

    def leaf(name: str) -> Node:
        return {"array": name} if framework == "numpy" else {"tensor": name, "framework": framework}

    if list(tensors) == [""]:
        return leaf("")
    return {"dict": [part for name in tensors for part in (name, leaf(name))]}
