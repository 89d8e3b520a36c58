"""Follows the Python calls of a function while it is recorded, with a profile hook."""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from headrace._state._collector import collector_paused
from headrace.torch import _compat as _shared
from headrace.torch._capture import _compat
from headrace.torch._capture._guard import Walk
from headrace.torch._capture._recording import USE_THE_BACK_END, Recording

_READS_VALUES = {"tolist", "numpy", "__dlpack__"}
_SEEDS_GENERATOR = {"manual_seed", "seed", "set_offset", "graphsafe_set_state"}
_PARALLEL_WRAPPERS = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel"}


class Watcher:
    def __init__(self, recording: Recording, walk: Walk) -> None:
        self.calls_compiled = False
        self._recording, self._walk = recording, walk
        # For each generator that `get_state` has read, this has None or, while `set_state` has
        # taken it elsewhere, the state that it left and the number of kernels at that time.
        self._left_states: dict[int, tuple[Tensor, int] | None] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Shows the guard the code that runs, and refuses what would bypass the dispatcher."""
        seen: set[types.CodeType] = set()
        importing: list[types.FrameType] = []
        thread = threading.get_ident()

        def watch(frame: types.FrameType, event: str, function: Any) -> None:
            if importing:
                if event == "return" and frame is importing[0]:
                    importing.clear()
            elif event == "c_call":
                self._note_builtin(function)
            elif event == "c_return" and function.__name__ == "set_state":
                self._note_new_state(function.__self__)
            elif event == "call" and frame.f_code not in seen:
                module = str(frame.f_globals.get("__name__"))
                if "importlib" in module:
                    importing.append(frame)
                else:
                    seen.add(frame.f_code)
                    self._note_code(frame, module)

        def refuse_step(optimizer: Any, *_: Any) -> None:
            if threading.get_ident() == thread:
                self._recording.refuse(
                    f"steps a {type(optimizer).__name__} that it reaches in an unusual way",
                    "call it as `optimizer.step()`, on a variable or an attribute",
                )

        profiler: Any = sys.getprofile()
        # A collection's callbacks and finalizers would be taken for the function's own code.
        with collector_paused(), register_optimizer_step_pre_hook(refuse_step):
            sys.setprofile(watch)
            try:
                yield
            finally:
                sys.setprofile(profiler if callable(profiler) else None)
                if hasattr(profiler, "enable"):  # This is how cProfile is put back.
                    profiler.enable()

    def refuse_reseeded_generators(self) -> None:
        """Refuses a function that has set a generator's state and not put it back."""
        if any(self._left_states.values()):
            self._refuse_seeding()

    def _note_code(self, frame: types.FrameType, module: str) -> None:
        name = frame.f_code.co_qualname
        caller = str(frame.f_back.f_globals.get("__name__")) if frame.f_back else ""
        is_public = not name.rpartition(".")[2].startswith("_") and not module.startswith(
            __package__
        )
        enters_headrace = module.startswith("headrace.") and not caller.startswith("headrace.")
        is_wrapper = name.removesuffix(".forward") in _PARALLEL_WRAPPERS
        if is_wrapper or (enters_headrace and is_public) or name == "JITFunction.run":
            package = module.partition(".")[0]
            self._recording.refuse(
                f"calls {name} of {package}, whose work a replay would leave out"
            )
        self.calls_compiled |= frame.f_code.co_name == _compat.COMPILED_CALL
        self._walk.add_code(frame.f_code, frame.f_globals)
        if iterator := self._walk.advanced_iterator():
            self._recording.refuse(
                f"may advance the iterator {iterator}, which a replay would not",
                "call `next` outside the function, and pass the item",
            )

    def _note_builtin(self, function: Any) -> None:
        name, owner = function.__name__, function.__self__
        if name in _READS_VALUES and isinstance(owner, Tensor):
            if not self._recording.is_constant(owner):
                self._recording.refuse(f"reads a tensor's values with {name}()")
        elif isinstance(owner, torch.Generator):
            key = _shared.generator_address(owner)
            if name in _SEEDS_GENERATOR or (name == "set_state" and key not in self._left_states):
                self._refuse_seeding()
            if name == "get_state":
                self._left_states.setdefault(key, None)
            elif name == "set_state" and self._left_states[key] is None:
                self._left_states[key] = (
                    self._recording.restore_at_end(owner),
                    len(self._recording.kernels),
                )
        elif name == _compat.SYNCHRONIZE or (name == "synchronize" and "torch" in str(type(owner))):
            self._recording.refuse("waits for the GPU with synchronize()")

    def _note_new_state(self, generator: Any) -> None:
        """Allows a generator to be set and put back, if nothing draws meanwhile."""
        key = isinstance(generator, torch.Generator) and _shared.generator_address(generator)
        if left := self._left_states.get(key):
            state, count = left
            if any(kernel.draws for kernel in self._recording.kernels[count:]):
                self._refuse_seeding()
            with _compat.without_dispatch_modes():
                if torch.equal(generator.get_state(), state):
                    self._left_states[key] = None

    def _refuse_seeding(self) -> None:
        self._recording.refuse(
            "sets the state of a generator, as activation checkpointing around dropout does",
            f"seed before the call, {USE_THE_BACK_END}",
        )
