"""Stores and restores models, and the optimizers that name their parameters, in any framework."""

import abc
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from headrace._state._attributes import held_by
from headrace._state._flatten import FlatEntry, join
from headrace._state._renaming import full_paths, parameters_by_saved_path, skipped_parameters
from headrace._state._restore_plan import RestorePlan, SavedEntry
from headrace._state._tensor_loader import TensorLoader
from headrace._state._type_registry import Flatten, Node, framework_of, kind_of

# The key, in an optimizer's tree, of the values of parameters that only the optimizer holds.
WEIGHTS = "param_values"


def flatten_model(
    entry: FlatEntry,
    members: Iterable[tuple[str, Any]],
    path: str,
    parameter: type,
    elements: Flatten,
) -> Node:
    """Flattens a model's state dict, and records the name of each parameter for the optimizers.

    `parameter` is the framework's parameter class, and `elements` stores one as a plain tensor.
    """
    names = entry.state.parameter_names
    items: list[Node] = []
    for name, value in members:
        where = join(path, name)
        items.append(entry.flatten_key(name, path))
        if isinstance(value, parameter):
            names.setdefault(id(value), entry.full_path(where))
            items.append(elements(entry, value, where))
        else:
            items.append(entry.flatten(value, where))
    return {"ordered_dict": items}


def pair_members(
    entry: SavedEntry,
    saved: dict[str, Node],
    live: Sequence[tuple[str, Any]],
    path: str,
    parameter: type,
    framework: str,
) -> Iterator[tuple[int, Node, str]]:
    """Yields the position, node and path of each saved member of `live`. Others are mismatches."""
    plan = entry.plan
    names = [name for name, _ in live]
    shared = saved.keys() & set(names)
    plan.reordered |= [n for n in names if n in shared] != [n for n in saved if n in shared]
    if square := next((n for n in saved if _is_foreign_square(entry, saved[n], framework)), None):
        warnings.warn(
            f"{join(path, square)} was saved from another framework, and is not transposed; the "
            "weight of a linear layer is [in, out] in Paddle and [out, in] in PyTorch",
            stacklevel=1,
        )
    for position, (name, value) in enumerate(live):
        where = join(path, name)
        if isinstance(value, parameter):
            plan.parameters[where] = value
        if name in saved:
            yield position, saved.pop(name), where
        else:
            plan.mismatch(where, "is not in the checkpoint")
    for name in saved:
        plan.mismatch(join(path, name), "is not in the state")


def _is_foreign_square(entry: SavedEntry, node: Node, framework: str) -> bool:
    """Whether it is another framework's square matrix, whose shape would hide a transposition."""
    if kind_of(node) != "tensor" or framework_of(node) == framework:
        return False
    stored = entry.stored(node)
    return stored is not None and len(stored.shape) == 2 and stored.shape[0] == stored.shape[1]


class OptimizerLoader(abc.ABC):
    """Plans the restore of one optimizer, whose saved state refers to parameters by name.

    A parameter that no model in the state holds has its position as its name. `parameters` has the
    optimizer's live parameters, each under the number that the framework's subclass knows it by.
    """

    def __init__(
        self, entry: SavedEntry, parameters: Mapping[int, Any], tensors: TensorLoader, path: str
    ) -> None:
        self.entry = entry
        self.parameters = parameters
        self.tensors = tensors
        self.path = path

    @abc.abstractmethod
    def _shape_of(self, parameter: Any) -> tuple[int, ...] | None:
        """Returns the parameter's shape, or None if it will take any shape."""

    @abc.abstractmethod
    def _count_unfilled(self, parameters: Mapping[int, Any]) -> int:
        """Returns how many of these are trained, but are not among the tensors of the plan."""

    def _check_class(self, saved: str | None, live: str | None) -> bool:
        """Returns false, and records a mismatch, if the two are different stock algorithms."""
        if saved and live and saved != live:
            self.entry.plan.mismatch(self.path, f"is a {live}, but was saved as a {saved}")
            return False
        return True

    def _match_parameters(
        self, names: Sequence[Any], shapes: Sequence[Any] | None
    ) -> dict[Any, int]:
        """Returns the number of the live parameter for each saved name. Others are mismatches."""
        plan, path, parameters = self.entry.plan, self.path, self.parameters
        number_of = {id(parameter): number for number, parameter in parameters.items()}
        by_position = dict(zip(names, parameters, strict=False))
        # With no model to name the parameters, positions are used only if the shapes confirm them.
        unnamed = number_of.keys().isdisjoint(map(id, plan.parameters.values()))
        provable = unnamed and shapes is not None and len(set(shapes)) == len(shapes)
        if unnamed and not provable and any(isinstance(name, str) for name in names):
            example = next(name for name in names if isinstance(name, str))
            plan.mismatch(
                path,
                f"needs its model in the same state, to name parameters such as {example}; put the "
                "model itself there, and not its state dict, under the key that it was saved with",
            )
            return {}
        if plan.reordered and not all(isinstance(name, str) for name in names):
            plan.mismatch(path, "was saved by position, and the layers have changed order")
            return {}
        is_positional = not any(isinstance(name, str) for name in names)
        if plan.is_foreign and is_positional and len(names) != len(parameters):
            plan.mismatch(
                path,
                f"has {len(parameters)} parameters, but was saved with {len(names)} and without "
                "their names; give it the parameters that it had, or leave it out of the state",
            )
            return {}

        def fits(parameter: Any, shape: Any) -> bool:
            has_shape = shape is None or self._shape_of(parameter) in {None, shape}
            return has_shape and id(parameter) not in plan.unfit

        numbers: dict[Any, int] = {}
        paths, by_path = full_paths(plan, names, number_of), parameters_by_saved_path(plan)
        unfit = {number_of[each] for each in skipped_parameters(plan) & number_of.keys()}
        unpaired = {number_of.get(id(plan.parameters.get(n))) for n in plan.left_to_hooks} - {None}
        for position, name in enumerate(names):
            if provable or not isinstance(name, str):
                number = by_position.get(name)
            else:
                number = number_of.get(id(by_path.get(paths[position])))
            if number is None and name in plan.left_to_hooks:
                # A module's hook may rename the parameter. PyTorch then goes by its position.
                number = by_position[name] if by_position.get(name) in unpaired else None
            if number in unfit or plan.renamed.get(paths[position], "") is None:
                continue  # `rename` has skipped the parameter.
            if number is None:
                plan.mismatch(path, f"does not optimize parameter {name}, as it did")
            elif fits(parameters[number], shapes[position] if shapes else None):
                numbers[name] = number
            else:
                plan.mismatch(path, f"was saved with another shape or dtype of parameter {name}")
                unfit.add(number)
        name_of = {id(parameter): name for name, parameter in plan.parameters.items()}
        for number in sorted(parameters.keys() - numbers.values() - unfit):
            name = name_of.get(id(parameters[number]), number)
            plan.mismatch(path, f"was saved without parameter {name}")
        return numbers

    def _check_order(self, names: Sequence[Any], numbers: Mapping[Any, int]) -> bool:
        """Returns false, and records a mismatch, if the parameters are not in the saved order."""
        order = [numbers[name] for name in names if name in numbers]
        if order != sorted(order):
            self.entry.plan.mismatch(
                self.path,
                "keeps state by its parameters' positions, and those have changed order; give it "
                "the parameters in the saved order",
            )
            return False
        return True

    def _plan_weights(self, node: Node, names: Sequence[Any], numbers: Mapping[Any, int]) -> None:
        """Fills the parameters that only the optimizer holds, or warns if `node` is None."""
        unnamed = {
            position: self.parameters[numbers[name]]
            for position, name in enumerate(names)
            if name in numbers and not isinstance(name, str)
        }
        if node is not None:
            fill_weights(self.entry, node, unnamed, self.tensors, self.path)
        elif unnamed and (count := self._count_unfilled(unnamed)):
            warnings.warn(
                f"{self.path} updates {count} tensors that this restore does not fill, and the "
                "checkpoint has no values for them; if they are master weights, copy the restored "
                "model's weights into them before the next step",
                stacklevel=1,
            )


def leave_out_followers(plan: RestorePlan, optimizer: Any, path: str) -> None:
    """Refuses schedulers and other objects that hold an optimizer whose groups have moved."""
    for where, follower in plan.stateful_objects.items():
        if any(each is optimizer for each in held_by(follower)):
            plan.left_out.add(where)
            plan.mismatch(
                where,
                f"keeps its settings by the order of the parameter groups of {path}, which has "
                "changed; give the optimizer the saved groups in the saved order, or pass "
                "strict=False to leave this object unrestored",
            )


def add_weights(
    entry: FlatEntry, node: Node, weights: Mapping[int, Any], elements: Flatten, path: str
) -> None:
    """Adds parameters, by their positions, to the mapping `node` of their optimizer."""
    items: list[Node] = []
    for position, weight in weights.items():
        items += [position, elements(entry, weight, join(join(path, WEIGHTS), position))]
    node[kind_of(node)] += [WEIGHTS, {"dict": items}]


def fill_weights(
    entry: SavedEntry, node: Node, parameters: Mapping[int, Any], tensors: TensorLoader, path: str
) -> None:
    """Fills an optimizer's parameters, given by their saved positions, from the added weights."""
    for position, item in (entry.items(node) or {}).items():
        where = join(join(path, WEIGHTS), position)
        if position in parameters and (stored := entry.stored(item)):
            tensors.fill_elements(entry, parameters[position], stored, where)
        else:
            entry.plan.mismatch(where, "is not among the optimizer's parameters")
