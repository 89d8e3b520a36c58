"""Captures a program's graph through PyTorch, whose allocator and generators must know of it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace._base._errors import UsageError
from headrace._state._collector import collector_paused
from headrace.torch import _compat, _memory, _steps
from headrace.torch._graph._warmup import WarmupMode
from headrace.torch._graph._workspaces import Workspaces

# PyTorch's allocators still point to a graph whose capture failed, so it must stay alive.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class Recorder:
    """Implements `Recorder` in program.h. Streams are passed as their handles."""

    def __init__(self, device: str, generators: Sequence[Any], declared: Sequence[Any]) -> None:
        self._device = device
        self._declared = {id(each): each for each in declared if isinstance(each, Tensor)}
        self._generators = [
            each
            for each in generators
            if isinstance(each, torch.Generator) and each.device.type == "cuda"
        ]
        self._graph = torch.cuda.CUDAGraph()
        self._warmup = WarmupMode(self._declared.values())
        # These pair a parameter with the gradient that the graph reads, or leaves behind.
        self._gradients_in: list[tuple[Tensor, Tensor]] = []
        self._gradients_out: list[tuple[Tensor, Tensor | None]] = []
        self._used: list[Tensor] = []
        self._places: list[Any] = []
        self._states: list[Any] = []
        self._workspaces: Workspaces | None = None

    def rehearse(self, run: Callable[[], None]) -> None:
        _steps.fence()
        self._warmup.perform(run)

    def record(self, stream: int, issue: Callable[[], None]) -> None:
        warmup = self._warmup
        self._workspaces = Workspaces(warmup.streams)
        try:
            for leaf in warmup.accumulating:
                if leaf.grad is None:
                    leaf.grad = torch.empty_like(leaf)
            before = {leaf: leaf.grad for leaf in warmup.gradients}
            torch.cuda.synchronize(_memory.torch_name(self._device))
            with torch.cuda.stream(_memory.stream_at(self._device, stream)):
                capture_into(self._graph, self._generators, issue)
                # This waits for the set-up of the generators.
                torch.cuda.current_stream().synchronize()
            self._note_gradients(before)
        except BaseException:
            warmup.forget_new_state()
            raise
        finally:
            warmup.restore_gradients()
        # The program itself checks the tensors that it declares.
        undeclared = (each for each in warmup.used.values() if id(each) not in self._declared)
        self._used = [each for each in undeclared if each.is_cuda or each.is_pinned()]
        self._places = _memory.places(self._used)
        self._states = self._optimizer_states()

    def check(self) -> None:
        """Raises if memory that the graph uses has moved since the capture."""
        if self._workspaces is not None and self._workspaces.are_freed:
            raise UsageError(
                "PyTorch has freed the graph's cuBLAS workspaces since the capture, as "
                'torch.compile(mode="reduce-overhead") does in its first calls; capture again'
            )
        places = _memory.places(self._used)
        if places != self._places:
            pairs = zip(self._used, self._places, places, strict=True)
            shape = next(tensor.shape for tensor, then, now in pairs if then != now)
            raise UsageError(
                f"a tensor that the graph uses, now of shape {list(shape)}, has been resized or "
                "moved since the capture; update tensors in place, or capture again"
            )
        states = self._optimizer_states()
        if list(map(id, states)) != list(map(id, self._states)):
            raise UsageError(
                "an optimizer's state has been replaced since the capture; capture again"
            )

    def launch(self, _stream: int) -> None:
        """Replays the graph. The caller has made `_stream` the current stream."""
        if self._warmup.optimizers:
            _steps.fence()
        for leaf, gradient in self._gradients_in:
            if leaf.grad is None:
                gradient.zero_()
            elif leaf.grad is not gradient:
                gradient.copy_(leaf.grad)
        self._graph.replay()
        for leaf, left in self._gradients_out:
            if leaf.grad is not left:
                leaf.grad = left

    def _note_gradients(self, before: dict[Tensor, Tensor | None]) -> None:
        accumulating = set(self._warmup.accumulating)
        for leaf, gradient in before.items():
            is_read = gradient is not None and (leaf in accumulating or self._warmup.uses(gradient))
            if is_read and gradient is not None:
                self._gradients_in.append((leaf, gradient))
            if is_read or leaf.grad is not gradient:
                self._gradients_out.append((leaf, leaf.grad))

    def _optimizer_states(self) -> list[Any]:
        return [
            value
            for optimizer in self._warmup.optimizers
            for state in optimizer.state.values()
            for value in state.values()
        ]


def capture_into(
    graph: torch.cuda.CUDAGraph, generators: list[Any], issue: Callable[[], None]
) -> None:
    """Captures what `issue` queues on the current stream, with a memory pool of its own."""
    for generator in generators:
        graph.register_generator_state(generator)
    pool = torch.cuda.graph_pool_handle()
    with _capture_conditions():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            issue()
        except BaseException:
            _abort_capture(graph, generators, pool)
            raise
        graph.capture_end()


def _abort_capture(graph: torch.cuda.CUDAGraph, generators: list[Any], pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch stopped half-way. Only a successful capture releases its generators.
        _failed_graphs.append(graph)
        with contextlib.suppress(RuntimeError):  # Some releases have already done this.
            _compat.end_allocating_to_pool(torch.cuda.current_device(), pool)
        empty_graph = torch.cuda.CUDAGraph()
        for generator in generators:
            empty_graph.register_generator_state(generator)
        empty_graph.capture_begin(capture_error_mode="thread_local")
        empty_graph.capture_end()


@contextlib.contextmanager
def _capture_conditions() -> Iterator[None]:
    """Makes a wait for the device raise before it can break the capture.

    It also turns off the garbage collector, which could free an old graph during the capture.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(), collector_paused():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
