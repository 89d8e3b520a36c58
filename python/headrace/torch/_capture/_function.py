"""`capture`, and the function that it returns, which chooses a recording for each call."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from headrace._base._checks import whole_number
from headrace._base._errors import UsageError, warn_caller
from headrace._state._type_registry import REMEDIES
from headrace.torch import _steps
from headrace.torch._capture import _compat, _replay
from headrace.torch._capture._arguments import Arguments
from headrace.torch._capture._captured_call import CapturedCall
from headrace.torch._capture._modes import capture_announced, without_compiling
from headrace.torch._capture._recording import USE_THE_BACK_END, RefusalError, ValueReadError
from headrace.torch._capture._trial import Trial

P = ParamSpec("P")
T = TypeVar("T")

_MOST_KEPT = 8
# A function may be recorded this many times, and once more for each so many calls.
_FREE_RECORDINGS, _CALLS_PER_RECORDING = 12, 100


def capture(
    fn: Callable[P, T],
    /,
    *example_inputs: Any,
    streams: int | None = None,
    overwrite: bool = False,
    **example_keywords: Any,
) -> "Captured[P, T]":
    """Returns a function that replays the kernels of `fn`, as one graph on several streams.

    Capturing changes nothing: no parameter, gradient, optimizer or generator.

    Args:
        fn: A module or a function, which may be a whole training step.
        example_inputs: Arguments for `fn`, as are any further keywords.
        streams: The most streams to use. By default, several are timed against one.
        overwrite: Lets a call on a GPU overwrite the results of the last, which saves a copy.

    Raises:
        UsageError: If `fn` does something that a replay could not repeat.
    """
    if not callable(fn):
        raise UsageError(f"fn must be callable, not {fn!r}")
    limit = None if streams is None else whole_number("streams", streams, least=1)
    return Captured(fn, limit, overwrite, Arguments(example_inputs, example_keywords))


class Captured(Generic[P, T]):
    """A captured function. A call does what `fn` would, and records again if it has to."""

    def __init__(
        self, fn: Callable[P, T], streams: int | None, overwrite: bool, example: Arguments
    ) -> None:
        self._fn, self._streams, self._overwrite = fn, streams, overwrite
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._calls: list[tuple[Any, CapturedCall]] = []  # The last one used comes first.
        self._credit = _FREE_RECORDINGS * _CALLS_PER_RECORDING
        self._lock = threading.RLock()
        self._has_warned = self._is_plain = self._calls_compiled = False
        if not _needs_plain_call() and (call := self._record(example)):
            call.prepare(example.tensors)
            if streams is None and call.is_repeatable_on_host() and not self._calls_compiled:
                call.race = None
                self._is_plain = self._is_slower(call, example)

    @property
    def streams(self) -> list[int | None]:
        """How many streams each graph of the last recording uses, or None before its first run."""
        replayers = self._calls[0][1].replayers if self._calls and not self._is_plain else []
        return [each.streams for each in replayers if each.tape.kernels]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._is_plain or torch.compiler.is_compiling():
            return self._fn(*args, **kwargs)
        if _needs_plain_call():
            return self._call_plainly(args, kwargs)
        start, arguments = time.perf_counter(), Arguments(args, kwargs)
        with self._lock:
            call = self._call_for(arguments)
        if call is None or call.shares_written_memory(arguments.tensors):
            return self._call_plainly(args, kwargs)
        if call.is_confirmed and (race := call.race):
            replay = functools.partial(call, arguments.tensors)
            result: T = race.run(replay, functools.partial(self._fn, *args, **kwargs), start)
            if race.is_over():
                call.race, self._is_plain = None, race.prefers_plain()
            return result
        if call.is_confirmed:
            return call(arguments.tensors)  # type: ignore[no-any-return]
        call.release()
        with call.confirming():
            result = self._call_plainly(args, kwargs)
        if call.objection and not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"{self._name} runs without a graph, because {call.objection}; make that call "
                "outside the function"
            )
        return result

    def __repr__(self) -> str:
        return f"<headrace.torch.Captured {self._name}>"

    def _call_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        """Compiled kernels round differently, so they are left out here as in a replay."""
        with without_compiling() if self._calls_compiled else contextlib.nullcontext():
            return self._fn(*args, **kwargs)

    def _is_slower(self, call: CapturedCall, example: Arguments) -> bool:
        """On the host, a replay of very short kernels can cost more than the function does."""
        args, kwargs = example.with_tensors(example.tensors)
        ways = [functools.partial(each, *args, **kwargs) for each in (self, self._fn)]
        with call.undone(example.tensors) as restore:
            # The replay has to win twice, since a machine's speed may jump within one timing.
            timings = (_replay.best_seconds(ways, restore) for _ in range(2))
            return any(plain < replay for replay, plain in timings)

    def _call_for(self, arguments: Arguments) -> CapturedCall | None:
        self._credit = min(self._credit + 1, _FREE_RECORDINGS * _CALLS_PER_RECORDING)
        change = None
        for position, (key, call) in enumerate(self._calls):
            if key == arguments.key:
                if (obstacle := call.obstacle(arguments.tensors)) is None:
                    self._calls.insert(0, self._calls.pop(position))
                    return call
                change = change or obstacle
        if self._credit >= _CALLS_PER_RECORDING:
            self._credit -= _CALLS_PER_RECORDING
            return self._record(arguments)
        if self._calls and not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"{self._name} runs without a graph in some calls, because "
                f"{change or arguments.difference_from(self._calls[0][0])} changes too often to "
                "capture each case; pad shapes to a few sizes, pass a number that changes as a "
                "tensor, and pass a batch as a tuple or a plain dict"
            )
        return None

    def _record(self, arguments: Arguments) -> CapturedCall | None:
        """Returns None if the function has to run itself, as to make something that it keeps."""
        _steps.fence()
        for _, each in self._calls:  # A trial needs as much memory as a plain call.
            each.release()
        try:
            trial, like = self._any_trial(arguments)
            if trial is None:
                return None
            tracked = sum(each.requires_grad for each in arguments.tensors)
            call = CapturedCall(trial, tracked, self._streams, self._overwrite, like)
        except RefusalError as refusal:
            error = UsageError(f"{self._name} cannot be captured, since it {refusal}")
            raise error.with_traceback(refusal.__traceback__) from None
        call.objects = arguments.objects
        if self._streams is None and call.is_on_host() and not self._calls_compiled:
            if trial.may_round_differently:  # A timing must not decide the bits.
                self._is_plain = True
                return None
            call.race = _replay.Race()
        # A recording whose tensors have moved would only keep their old memory alive.
        kept = [each for each in self._calls if not each[1].guard.has_moved()]
        self._calls = [(arguments.key, call), *kept[: _MOST_KEPT - 1]]
        return call

    def _any_trial(self, arguments: Arguments) -> tuple[Trial | None, CapturedCall | None]:
        """Tells a function that reads values that it is being captured, and tries again.

        Transformers then leaves out its shortcut for a mask that is all ones. A function is not
        told at first, since it may then take other kernels than in a plain call.
        """
        try:
            return self._steady_trial(arguments)
        except ValueReadError:
            with capture_announced():
                trial, like = self._steady_trial(arguments)
            if trial is not None:
                trial.may_round_differently = True
            return trial, like

    def _steady_trial(self, arguments: Arguments) -> tuple[Trial | None, CapturedCall | None]:
        """Records until two calls in a row do the same, and change no Python value.

        That finds what a guard cannot see, such as a clock or an iterator. It also returns an
        earlier recording that has the same kernels, if there is one.
        """
        last: list[str] = []
        with contextlib.ExitStack() as undo_later:
            for attempt in range(3):
                trial = Trial(self._fn, arguments)
                with contextlib.ExitStack() as undo:
                    undo.enter_context(trial.undone())
                    trial.run()
                    self._calls_compiled |= trial.watcher.calls_compiled
                    if trial.change:  # The next trial shows whether it happens only once.
                        undo_later.push(undo.pop_all())
                        trial.restore_gradients()
                        continue
                lines, earlier = trial.signature(), last
                same = (c for _, c in self._calls if c.signature == hash(tuple(lines)))
                if (like := next(same, None)) or lines == earlier:
                    return (trial, like) if attempt == (0 if like else 1) else (None, None)
                last = lines
        if trial.change:
            raise RefusalError(
                f"changes {trial.change} in each call, which a replay would not; make that change "
                f"outside the function, or to a tensor in place, {USE_THE_BACK_END}"
            )
        pairs = itertools.zip_longest(lines, earlier, fillvalue="its end")
        where = next(now for now, then in pairs if now != then).partition(" [")[0][:60]
        raise RefusalError(
            f"differs between two calls with the same arguments, first in {where}; pass what "
            "changes, such as a time or the next batch, as an argument"
        )


REMEDIES[Captured] = "put the module that was captured in the state in its place"


def _needs_plain_call() -> bool:
    return _replay.is_intercepted() or _compat.changes_autograd()
