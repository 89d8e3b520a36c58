"""Replays one recorded call: its graphs, the live calls between them, and its backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from headrace._base._errors import UsageError
from headrace.torch import _compat as _shared
from headrace.torch import _steps
from headrace.torch._capture import _compat, _replay, _tape
from headrace.torch._capture._replay import DeviceReplayer
from headrace.torch._capture._tape import Layout, Values, View
from headrace.torch._capture._trial import Trial, replaced


class CapturedCall:
    """It holds the guard of its trial. It shares the graphs of `like`, which has its signature."""

    def __init__(
        self,
        trial: Trial,
        tracked_arguments: int,
        streams: int | None,
        overwrite: bool,
        like: "CapturedCall | None",
    ) -> None:
        recording, stages, backward = trial.recording, trial.stages, trial.backward
        self.guard, self.signature = trial.walk.guard, hash(tuple(trial.signature()))
        self.backward = backward
        # A plain call has to show that the calls which the trial skipped leave it true.
        self._may_miss_effects = trial.may_miss_effects()
        self.is_confirmed, self.objection = not self._may_miss_effects, ""
        self.objects: list[Any] = []  # These are the arguments that are known by their ids.
        self.race: _replay.Race | None = None  # It is set while calls are being timed.
        self._live_methods = trial.live_methods
        self.buffers = buffers = recording.buffers
        self._blank = [buffer.resident for buffer in buffers]
        self._sources: dict[str, list[tuple[int, int]]] = {
            "argument": [],
            "gradient": [],
            "result": [],
        }
        for buffer in buffers:
            if buffer.source is not None:
                self._sources[buffer.source[0]].append((buffer.index, buffer.source[1]))
        self._leaves = trial.leaves[tracked_arguments:]
        self._has_tracked_arguments = tracked_arguments > 0
        self._gradient_strides = _strides_of(trial.first_gradients)
        self._build = trial.result.build
        self._read_results = _results_reader(trial.results, buffers)
        self._versioned = [i for i in recording.versioned if buffers[i].is_given]

        ends = [stage.end for stage in stages]
        needed: list[Any] = [
            trial.results,
            *([view for _, view in stage.gradients] for stage in stages),
        ]
        if backward:
            ends.append(len(recording.kernels))
            needed.append(list(backward.gradients.values()))
            self._read_gradients = _results_reader(list(backward.gradients.values()), buffers)
        self.replayers: list[_replay.Replayer] = like.replayers if like else []
        for tape in () if like else recording.tapes(ends, needed):
            self.replayers.append(replayer := _replay.replayer_of(tape, streams))
            if isinstance(replayer, DeviceReplayer):
                results = {view.index for view in trial.results if view.index is not None}
                (replayer.overwritten if overwrite else replayer.copied).update(results)
                gradients = [(i, trial.first_gradients[at]) for i, at in self._sources["gradient"]]
                replayer.expect({i: _replay.place_of(g) for i, g in gradients})  # type: ignore[arg-type]
        self._stages = [
            (
                [position for position, _ in stage.gradients],
                _results_reader([view for _, view in stage.gradients], buffers),
                stage.call,
            )
            for stage in stages
        ]
        # Dropping these first lets a graph use their memory again.
        read = {position for _, position in self._sources["gradient"]}
        self._replaced = [each for each, _ in stages[0].gradients if each not in read]
        written = {index for each in self.replayers for index in each.tape.written}
        self._written = {index for index in written if buffers[index].is_given}
        self._writes_residents = any(buffers[i].resident is not None for i in self._written)
        residents = [(b.index, _storage_id(b.resident)) for b in buffers if b.resident is not None]
        self._residents = {storage: index for index, storage in residents}

    def obstacle(self, tensors: list[Tensor]) -> str | None:
        """Names what has changed since the recording, or returns None."""
        if (change := self.guard.first_change()) is not None:
            return change
        leaves = self._leaves_with(tensors)
        if leaves:
            gradients = [each.grad if each.is_leaf else None for each in leaves]
            if _strides_of(gradients) != self._gradient_strides:
                return "which parameters have a gradient"
        return None

    @contextlib.contextmanager
    def confirming(self) -> Iterator[None]:
        """Watches the live calls within a plain call of the function."""

        def watched(label: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            before = [each.grad for each in self._leaves]
            if (result := method(*args, **kwargs)) is not None:
                self.objection = f"{label} returns a value"
            if any(x.grad is not old for x, old in zip(self._leaves, before, strict=True)):
                self.objection = f"{label} replaces a gradient"
            return result

        with contextlib.ExitStack() as stack:
            for owner, name in self._live_methods:
                label = f"{type(owner).__name__}.{name}"
                method = functools.partial(watched, label, getattr(owner, name))
                stack.enter_context(replaced(owner, name, method))
            yield
        self.is_confirmed = not self.objection and self.guard.first_change() is None

    def shares_written_memory(self, tensors: list[Tensor]) -> bool:
        """Whether an argument has the storage of another tensor, and the call writes either."""
        if not self._written:
            return False
        users: dict[int, int] = {}
        for index, position in self._sources["argument"]:
            storage = _storage_id(tensors[position])
            other = users.setdefault(storage, self._residents.get(storage, index))
            if other != index and not self._written.isdisjoint((index, other)):
                return True
        return False

    def __call__(self, tensors: list[Tensor]) -> Any:
        leaves = self._leaves_with(tensors)
        values = self._values(tensors, leaves)
        if self.backward is None:
            return self._build(self._forward(values, leaves))
        forward = functools.partial(self._forward, values, leaves)
        wanted = [leaves[position] for position in self.backward.gradients]
        return self._build(_Differentiable.apply(forward, self, values, *wanted))

    def prepare(self, tensors: list[Tensor]) -> None:
        """Times the plans and captures the graphs, with no effect. It raises if that fails."""
        values = self._values(tensors, self._leaves_with(tensors))
        for index, _ in self._sources["argument"]:
            values[index] = _tape.stand_in(values[index])
        with contextlib.ExitStack() as stack:
            for replayer in self.replayers[: len(self._stages)]:
                stack.enter_context(replayer.tape.undone(values))
                with torch.no_grad():
                    replayer.run(values)
                if replayer.failure:
                    raise replayer.failure

    def release(self) -> None:
        """Frees the graphs, which are captured again at their next use."""
        for replayer in self.replayers:
            replayer.release()

    def is_on_host(self) -> bool:
        return all(each.tape.device.type == "cpu" for each in self.replayers)

    def is_repeatable_on_host(self) -> bool:
        """Whether the call runs on the host, and `undone` covers all of its effects."""
        positions, _, call = self._stages[0]
        return self.replayers[0].tape.device.type == "cpu" and not positions and call is None

    def undone(self, tensors: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
        return self.replayers[0].tape.undone(self._values(tensors, self._leaves_with(tensors)))

    def _forward(self, values: Values, leaves: list[Tensor]) -> list[Tensor]:
        if self._writes_residents:
            _steps.fence()
        for position in self._replaced:
            leaves[position].grad = None
        has_moved = False
        for replayer, (positions, read, call) in zip(self.replayers, self._stages, strict=False):
            with torch.no_grad():
                (replayer.run_in_order if has_moved else replayer.run)(values)
                for position, gradient in zip(positions, read(values), strict=True):
                    leaves[position].grad = gradient
            if call is not None:
                result = call()
                if self._may_miss_effects:
                    self._refuse_new_effect(result)
                    has_moved = self.guard.has_moved()
        if self._versioned:
            _shared.increment_version([values[index] for index in self._versioned])
        return self._read_results(values)  # type: ignore[no-any-return]

    def _refuse_new_effect(self, result: object) -> None:
        """Raises if a live call has done what it did not do in the call that confirmed this."""
        change = self.guard.first_changed_value()
        if change or result is not None:
            self.is_confirmed = False
            effect = f"changed {change}" if change else "returned a value"
            raise UsageError(
                f"a step of an optimizer or a scheduler has {effect} for the first time, which the "
                "rest of the captured function would not see; make that step outside the function"
            )

    def saved_for_backward(self) -> list[int]:
        tape = self.replayers[-1].tape
        passed = {view.index for view in self.backward.gradients.values()} if self.backward else ()
        seeds = {index for index, _ in self._sources["result"]}
        return sorted({*tape.given, *passed} - {*tape.outputs, *seeds, None})

    def run_backward(
        self, saved: Any, seeds: tuple[Tensor | None, ...], hooked: set[int]
    ) -> list[Tensor | None]:
        assert self.backward is not None
        values = self._blank.copy()
        for index, tensor in saved:
            if values[index] is None:
                values[index] = tensor
        for index, position in self._sources["result"]:
            buffer, seed = self.buffers[index], seeds[position]
            if seed is None:
                seed = buffer.allocate().zero_()
            elif Layout.of(seed, Layout.of(seed).offset) != buffer.layout or index in self._written:
                seed = buffer.allocate().copy_(seed)
            values[index] = seed
        replayer = self.replayers[-1]
        (replayer.run_in_order if self.guard.has_moved() else replayer.run)(values)
        reaches = self.backward.reaches
        reached = set().union(*(reaches[each] for each in reaches if seeds[each] is not None))
        # Autograd calls a leaf's hooks even if it has no gradient, so those get zeros.
        reached |= hooked
        pairs = zip(self.backward.gradients, self._read_gradients(values), strict=True)
        return [gradient if position in reached else None for position, gradient in pairs]

    def _leaves_with(self, tensors: list[Tensor]) -> list[Tensor]:
        if not self._has_tracked_arguments:
            return self._leaves
        return [each for each in tensors if each.requires_grad] + self._leaves

    def _values(self, tensors: list[Tensor], leaves: list[Tensor]) -> Values:
        values = self._blank.copy()
        for index, position in self._sources["argument"]:
            values[index] = tensors[position]
        for index, position in self._sources["gradient"]:
            values[index] = leaves[position].grad
        return values


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        run: Callable[[], list[Tensor]],
        call: CapturedCall,
        values: Values,
        *leaves: Tensor,
    ) -> Any:
        assert call.backward is not None
        results = [each.detach() for each in run()]
        ctx.call, ctx.indices = call, call.saved_for_backward()
        ctx.save_for_backward(*(values[index] for index in ctx.indices))
        pairs = zip(call.backward.gradients, leaves, strict=True)
        ctx.hooked = {position for position, x in pairs if getattr(x, _compat.GRADIENT_HOOKS)}
        ctx.set_materialize_grads(False)
        reaches = call.backward.reaches
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if i not in reaches))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        saved = zip(ctx.indices, ctx.saved_tensors, strict=True)
        return None, None, None, *ctx.call.run_backward(saved, seeds, ctx.hooked)


def _results_reader(views: list[View | None] | list[View], buffers: Any) -> _tape.Reader:
    return _tape.reader_of_all(views, buffers, shares_version=True)


def _strides_of(gradients: list[Tensor | None]) -> list[Any]:
    return [None if each is None else each.is_sparse or each.stride() for each in gradients]


def _storage_id(tensor: Tensor) -> int:
    return int(_shared.storage_id(tensor.untyped_storage()))
