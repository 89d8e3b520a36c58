"""Calls a function once to record it, and then leaves everything as it was."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from headrace.torch import _compat as _shared
from headrace.torch._capture import _compat, _guard, _modes, _tape
from headrace.torch._capture._arguments import Arguments
from headrace.torch._capture._recording import Recording
from headrace.torch._capture._results import Result
from headrace.torch._capture._tape import View
from headrace.torch._capture._watcher import Watcher

# A replay calls these methods itself, between its graphs, and a trial skips them. They keep counts
# on the host and read options that change at every step.
_LIVE_METHODS = {
    torch.optim.Optimizer: ("step",),
    torch.optim.lr_scheduler.LRScheduler: ("step",),
    torch.amp.GradScaler: ("step", "unscale_", "update"),
}


@dataclass
class Stage:
    """The kernels up to `end`, the gradients that they leave, and the live call after them."""

    end: int
    gradients: list[tuple[int, View | None]]  # By position in the leaves.
    call: Callable[[], object] | None = None
    name: str = ""


@dataclass
class Backward:
    """The backward pass of the results, whose gradients are the inputs ("result", position)."""

    # For each result that has a gradient, the positions of the leaves that it depends on.
    reaches: dict[int, set[int]]
    gradients: dict[int, View] = field(default_factory=dict)  # By position in the leaves.


class Trial:
    """One recorded call. An input is ("argument", position) or ("gradient", position of a leaf)."""

    def __init__(self, fn: Callable[..., Any], arguments: Arguments) -> None:
        self.recording = Recording(self._note_given)
        self.walk = _guard.Walk(self._note_object)
        self.watcher = Watcher(self.recording, self.walk)
        self.stages: list[Stage] = []
        self.backward: Backward | None = None
        # These are the tensors that gradients may flow into, arguments first, and the gradients
        # that they had before the call.
        self.leaves: list[Tensor] = []
        self.first_gradients: list[Tensor | None] = []
        self.change: str | None = None  # This names a Python value that the call has changed.
        self.may_round_differently = False  # From a plain call of the function.
        # These are the owners and names of the live methods, and the options of each optimizer at
        # each live call.
        self.live_methods: list[tuple[Any, str]] = []
        self._options: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._gradients: list[Tensor | None] = []
        self._patches = contextlib.ExitStack()
        self._generators: list[Any] = []
        self._fn, self._arguments, self._modes = fn, arguments, _modes.present()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        with self.recording.undone(), _guard.host_draws_undone(self._generators) as has_drawn:
            self._has_drawn = has_drawn
            try:
                yield
            finally:
                self.walk.undo()
                self.restore_gradients()

    def restore_gradients(self) -> None:
        for leaf, gradient in zip(self.leaves, self.first_gradients, strict=True):
            leaf.grad = gradient

    def run(self) -> None:
        """Makes the call. Do so within `undone`."""
        recording, given = self.recording, self._arguments.tensors
        tensors = [_tape.stand_in(each).requires_grad_(each.requires_grad) for each in given]
        for position, (tensor, real) in enumerate(zip(tensors, given, strict=True)):
            recording.add_input(tensor, ("argument", position))
            self.walk.seen[id(tensor)] = tensor
            if tensor.requires_grad:
                tensor.grad = real.grad if real.is_leaf else None
                self._add_leaf(tensor)
        layouts = list(map(_tape.Layout.of, tensors))
        args, kwargs = self._arguments.with_tensors(tensors)
        passed = Arguments(args, kwargs).key

        with self._patches, _modes.without_compiling(), recording.running():
            self.walk.add(self._fn, getattr(self._fn, "__name__", type(self._fn).__name__))
            for each in (*self._arguments.objects, *self._arguments.texts()):
                self.walk.add(each, type(each).__name__)
            with self.watcher.watching():
                result = self._fn(*args, **kwargs)
        self._end_stage()
        if layouts != list(map(_tape.Layout.of, tensors)) or Arguments(args, kwargs).key != passed:
            recording.refuse(
                "changes a list, a dict or the shape of a tensor that it is given",
                "have it change a copy, and return what the caller needs",
            )
        self.change = self.walk.guard.first_change()
        if not self.change and not all(_are_same(*each) for each in self._options):
            recording.refuse(
                "changes an optimizer's options both before and after a step",
                "set them outside the function",
            )
        if self._has_drawn():
            self.change = "a generator of Python or NumPy"
        try:
            self.result = Result(result, self.walk.seen)
        except (TypeError, RecursionError) as error:
            recording.refuse(f"returns an object that cannot be copied ({error})", "return tensors")
        self.results = list(map(recording.result_view_of, self.result.tensors))
        self._refuse_what_a_replay_would_miss()
        if len(self.stages) == 1 and not any(view for _, view in self.stages[0].gradients):
            self._record_backward(self.result.tensors)
        self.result.tensors = []

    def may_miss_effects(self) -> bool:
        """Whether a skipped call may change what the function reads, besides tensors' elements."""
        owners = [owner for owner, _ in self.live_methods]
        is_known = "state" not in self.walk.attributes and all(map(_is_pytorchs_own, owners))
        return len(self.stages) > 1 and not is_known

    def signature(self) -> list[str]:
        stages = [f"{each.end} {each.gradients} {each.name}" for each in self.stages]
        result = f"its result {self.results} {self.result.constants} {self.backward}"
        return [*self.recording.signature(), result, *(f"its gradients {each}" for each in stages)]

    def _refuse_what_a_replay_would_miss(self) -> None:
        recording, walk = self.recording, self.walk
        self.watcher.refuse_reseeded_generators()
        reads_rate = "lr" in walk.strings or walk.attributes & _compat.SCHEDULED_VALUES
        if reads_rate and any(each.name.startswith("LRScheduler") for each in self.stages):
            recording.refuse(
                "steps a scheduler and reads the learning rate", "read the rate after the call"
            )
        for each in (*self._arguments.tensors, *self.result.tensors):
            if type(each) is not Tensor and not isinstance(each, torch.nn.Parameter):
                recording.refuse(
                    f"takes or returns a {type(each).__name__}",
                    "convert it with `as_subclass(torch.Tensor)`",
                )
        tracked = [each for each in self._arguments.tensors if each.requires_grad]
        for position, _ in (each for stage in self.stages for each in stage.gradients):
            if position < len(tracked) and not tracked[position].is_leaf:
                recording.refuse(
                    "runs a backward pass into an argument that an earlier forward pass made",
                    "detach that argument, or call backward on the result",
                )

    def _record_backward(self, results: list[Tensor]) -> None:
        positions = {id(leaf): position for position, leaf in enumerate(self.leaves)}
        known: dict[Any, int] = {None: 0}
        reaches = {
            index: found
            for index, each in enumerate(results)
            if each.requires_grad and (found := _leaves_of(each, positions, known))
        }
        if not reaches:
            return
        # Autograd sums a leaf's gradients from all of its uses, and a replay first sums its own.
        edges = (each for node in known if node for each, _ in node.next_functions)
        uses = [each for each in edges if hasattr(each, "variable")]
        self.may_round_differently = len(set(uses)) < len(uses)
        recording, wanted = self.recording, sorted(set().union(*reaches.values()))
        seeds = [torch.zeros_like(results[index]) for index in reaches]
        for index, seed in zip(reaches, seeds, strict=True):
            recording.add_input(seed, ("result", index))
        leaves = [self.leaves[position] for position in wanted]
        outputs = [results[index] for index in reaches]
        count = len(recording.kernels)
        try:
            with (
                _without_hooks(leaves),
                _modes.without_autocast(),
                recording.running(),
                self.watcher.watching(),
            ):
                gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        except RuntimeError as error:
            # The function has taken the gradient itself, which leaves none to take.
            if "a second time" not in str(error):
                raise
            del recording.kernels[count:]
            return
        self._refuse_what_a_replay_would_miss()
        pairs = zip(wanted, gradients, strict=True)
        views = {i: recording.result_view_of(each) for i, each in pairs if each is not None}
        self.backward = Backward(reaches, views)

    def _end_stage(self, call: Callable[[], object] | None = None, name: str = "") -> None:
        changed = []
        for position, leaf in enumerate(self.leaves):
            if (gradient := leaf.grad) is not self._gradients[position]:
                self._gradients[position] = gradient
                view = None if gradient is None else self.recording.result_view_of(gradient)
                changed.append((position, view))
        self.stages.append(Stage(len(self.recording.kernels), changed, call, name))

    def _add_leaf(self, leaf: Tensor) -> None:
        if (gradient := leaf.grad) is not None:
            is_whole = gradient.is_sparse or gradient.nbytes == gradient.untyped_storage().nbytes()
            source = "gradient", len(self.leaves)
            if not (is_whole and self.recording.add_input(gradient, source)):
                # Its storage holds more than this gradient, so it has to stay where it is.
                self.walk.add_attribute(leaf, "grad", "a gradient")
        self.leaves.append(leaf)
        self.first_gradients.append(gradient)
        self._gradients.append(gradient)

    def _note_given(self, tensor: Tensor) -> None:
        if id(tensor) not in self.walk.seen and (
            self.recording.stands_for_resident(tensor) or (tensor.requires_grad and tensor.is_leaf)
        ):
            self.walk.add(tensor, f"a tensor of shape {list(tensor.shape)}")

    def _note_object(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            if value.requires_grad and value.is_leaf and torch.is_grad_enabled():
                self._add_leaf(value)
        elif issubclass(kind, LazyModuleMixin) and value.has_uninitialized_params():
            # Its first call changes its class and its parameters, which cannot be undone.
            self.recording.refuse(f"reaches {label}, a lazy module", "call that module once first")
        elif (state := _guard.host_generator_state(value)) is not None:
            self._generators.append(state)
        for base, names in _LIVE_METHODS.items():
            for name in names if issubclass(kind, base) else ():
                self._patch(value, name, label, f"{base.__name__}.{name} of {id(value)}")

    def _patch(self, owner: Any, name: str, label: str, call_name: str) -> None:
        names, thread = vars(owner), threading.get_ident()
        self.walk.add_entry(names, name, f"{label}.{name}")
        method = getattr(owner, name)
        self.live_methods.append((owner, name))

        def skipped(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return method(*args, **kwargs)
            given = [*args, *kwargs.values()]
            if any(isinstance(each, Tensor) or callable(each) for each in given):
                self.recording.refuse(
                    f"passes a tensor or a closure to {type(owner).__name__}.{name}",
                    "make that call outside the function",
                )
            shown = [each if isinstance(each, _guard.ATOMS) else id(each) for each in given]
            for each, _ in self.live_methods:
                self._options += [(g, dict(g)) for g in vars(each).get("param_groups", ())]
            call = _modes.kept_for(functools.partial(method, *args, **kwargs), self._modes)
            self._end_stage(call, f"{call_name} {shown}")
            return None

        self._patches.enter_context(replaced(owner, name, skipped))


@contextlib.contextmanager
def replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object another method. A scheduler finds its mark on an optimizer's."""
    names = vars(owner)
    vars(method).update(getattr(getattr(owner, name), "__dict__", {}))
    with contextlib.ExitStack() as stack:
        if name in names:
            stack.callback(names.__setitem__, name, names[name])
        else:
            stack.callback(names.pop, name, None)
        names[name] = method
        yield


def _is_pytorchs_own(owner: Any) -> bool:
    """Whether its class is PyTorch's, and none of the user's hooks runs with its step."""
    hooks = [hook for name in _shared.STEP_HOOKS for hook in vars(owner).get(name, {}).values()]
    modules = (str(getattr(each, "__module__", None)) for each in (type(owner), *hooks))
    return all(module.startswith(("torch.", "headrace.")) for module in modules)


def _are_same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    pairs = ((value, second.get(key)) for key, value in first.items())
    return all(a is b or (type(a) is type(b) is float and a == b) for a, b in pairs)


def _leaves_of(result: Tensor, positions: dict[int, int], known: dict[Any, int]) -> set[int]:
    """For each node that has been visited, `known` has a bit for each leaf that it leads to."""

    def bit_of(leaf: Any) -> int:
        return 1 << positions[id(leaf)] if id(leaf) in positions else 0

    todo: list[Any] = [result.grad_fn]
    while todo:
        if (node := todo.pop()) not in known:
            inputs = [each for each, _ in node.next_functions]
            if missing := [each for each in inputs if each not in known]:
                todo += [node, *missing]
            else:
                own = bit_of(getattr(node, "variable", None))
                known[node] = functools.reduce(operator.or_, map(known.get, inputs), own)
    digits = f"{known[result.grad_fn] | bit_of(result):b}"
    return {position for position, digit in enumerate(reversed(digits)) if digit == "1"}


@contextlib.contextmanager
def _without_hooks(leaves: list[Tensor]) -> Iterator[None]:
    """The hooks of a leaf run when autograd gives it the gradient that a replay has computed."""
    with contextlib.ExitStack() as stack:
        for leaf in leaves:
            if hooks := getattr(leaf, _compat.GRADIENT_HOOKS):
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield
