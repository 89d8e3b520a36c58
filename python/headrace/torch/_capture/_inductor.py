"""The back end "headrace" of `torch.compile`, which replays Inductor's kernels."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headrace._base._checks import whole_number
from headrace.torch import _compat as _shared
from headrace.torch._capture import _compat, _generated_code, _recording, _replay, _tape
from headrace.torch._capture._recording import RefusalError

# With dynamic shapes, a graph is captured for this many sizes, as each comes a second time.
_MOST_SIZES, _MOST_REMEMBERED = 16, 256

_log = logging.getLogger("headrace.compile")


def compile_graph(
    module: Any, inputs: Any, *, mode: str | None = None, options: Any = None, **_: Any
) -> Any:
    settings = _compat.inductor_options(mode) | dict(options or {})
    if (streams := settings.pop("streams", None)) is not None:
        streams = whole_number("streams", streams, least=1)
    wrap = functools.partial(CompiledGraph, streams=streams, saw_hooks=threading.Event())
    return _compat.compile_with_inductor(module, inputs, settings | _compat.INDUCTOR_OPTIONS, wrap)


class CompiledGraph:
    """Stands for the function of one of Inductor's graphs. It takes a list, which it empties.

    The first call for each size is Inductor's own, which also tunes the kernels.
    """

    def __init__(
        self,
        plain: Callable[..., Any],
        names: dict[str, Any],
        source: str,
        is_inference: bool,
        streams: int | None,
        saw_hooks: threading.Event,
    ) -> None:
        """A forward graph shares `saw_hooks` with its backward graph."""
        self._plain, self._names, self._source, self._streams = plain, names, source, streams
        self._is_inference, self._saw_hooks = is_inference, saw_hooks
        self._numbers: list[int] | None = None  # The positions of the inputs that are no tensors.
        self._first_calls: dict[Any, dict[int, Any]] = {}
        self.replays: dict[Any, _Replay] = {}
        self._is_plain = False

    def __call__(self, inputs: list[Any]) -> Any:
        if self._is_plain:
            return self._plain(inputs)
        if self._numbers is None:
            self._numbers = [i for i, each in enumerate(inputs) if not isinstance(each, Tensor)]
            if others := {type(inputs[i]).__name__ for i in self._numbers} - {"int", "bool"}:
                self._give_up(f"takes an input of the type {others.pop()}")
        # Hooks for saved tensors are there to free them, and either graph would keep their memory.
        if not self._is_inference and (self._saw_hooks.is_set() or _compat.changes_autograd()):
            self._saw_hooks.set()
            self._give_up("has run under saved-tensor hooks")
        if self._is_plain:
            return self._plain(inputs)
        sizes = [inputs[position] for position in self._numbers]
        key = (*sizes, torch.is_inference_mode_enabled(), *_recording.kernel_settings())
        replay = self.replays.get(key) or self._record(key, inputs)
        if replay is None or _replay.is_intercepted():
            return self._plain(inputs)
        if (outputs := replay(inputs)) is None:
            self._is_plain = replay.replayer.prefers_rival()
            if replay.replayer.failure:
                self._give_up(replay.replayer.failure)
            return self._plain(inputs)
        inputs.clear()
        return outputs

    def _record(self, key: Any, inputs: list[Any]) -> "_Replay | None":
        if len(self.replays) >= _MOST_SIZES:
            return None
        # PyTorch makes the first call of a forward graph under a dispatch mode. That call has to
        # count, or the backward graph would be captured first, and copy all that is saved for it.
        if (places := self._first_calls.pop(key, None)) is None or _replay.is_intercepted():
            if len(self._first_calls) >= _MOST_REMEMBERED:
                self._first_calls.clear()
            self._first_calls[key] = {
                position: _replay.place_of(each)
                for position, each in enumerate(inputs)
                if isinstance(each, Tensor) and _shared.has_plain_storage(each)
            }
            return None
        try:
            tape, views = _generated_code.record(self._plain, self._names, self._source, inputs)
        except (RefusalError, torch.OutOfMemoryError) as error:
            self._give_up(error)
            return None
        replay = self.replays[key] = _Replay(tape, views, self._streams, places, self._plain)
        if isinstance(replay.replayer, _replay.DeviceReplayer):
            if replay.replayer.has_seed_on_host:
                self._give_up("has attention with dropout, whose seed is on the host")
            if self._is_inference:
                replay.replayer.copied.update(tape.outputs)  # The caller usually keeps them.
        return replay

    def _give_up(self, reason: object) -> None:
        _log.info("a graph runs as Inductor would run it, for this reason: %s", reason)
        self._is_plain = True


class _Replay:
    """Replays a graph for one size. A call returns None if Inductor's own code has to run."""

    def __init__(
        self,
        tape: _tape.Tape,
        outputs: list[Any],
        streams: int | None,
        places: dict[int, Any],
        plain: Callable[..., Any],
    ) -> None:
        self.replayer = replayer = _replay.replayer_of(tape, streams)
        self._plain = plain
        self._blank = [buffer.resident for buffer in tape.buffers]
        self._sources = [(b.index, b.source) for b in tape.buffers if b.source is not None]
        self._read_outputs = _tape.reader_of_all(outputs, tape.buffers)
        if isinstance(replayer, _replay.DeviceReplayer):
            replayer.expect({i: places[each] for i, each in self._sources if each in places})

    def __call__(self, inputs: list[Any]) -> list[Any] | None:
        replayer = self.replayer
        values = self._blank.copy()
        for index, position in self._sources:
            values[index] = inputs[position]
        if replayer.streams is None and isinstance(replayer, _replay.HostReplayer):
            replayer.rival = lambda _: self._plain(inputs.copy())
        return self._read_outputs(values) if replayer.replay(values) else None
