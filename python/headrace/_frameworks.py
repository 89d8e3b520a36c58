"""Finds the adapter that speaks for a value. A framework is never imported just to ask."""

import functools
import importlib
import importlib.util
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from headrace import _native
from headrace._errors import UsageError

if TYPE_CHECKING:
    from headrace._capture import FlatState
    from headrace._spare import SnapshotBuffer
    from headrace._steps import Steps

T = TypeVar("T")

_ADAPTERS = {
    "torch": "headrace.torch._adapter",
    "paddle": "headrace.paddle._adapter",
    "numpy": "headrace._numpy",
}
_TRAINING = ("torch", "paddle")


class Adapter(Protocol):
    """What a framework's adapter module provides."""

    TENSOR: type

    def describe(self, tensors: Sequence[Any], views: _native.Views, writable: bool) -> list[str]:
        """Adds the tensors to `views`, and gives the devices that they are on, but for the host."""

    def places(self, tensors: Sequence[Any]) -> list[Any]:
        """For each tensor, a value that changes with its address, shape or strides."""

    def aliases(self, tensors: Sequence[Any]) -> list[Any]:
        """What to hold so that no save guards these, since a program writes them unannounced."""

    def note_write(self, tensors: Sequence[Any]) -> None:
        """Tells autograd that these are about to change."""

    def empty_like(
        self, tensors: Sequence[Any], views: _native.Views, device: str
    ) -> tuple[Callable[[], list[Any]], _native.Views]:
        """New tensors like those in `views`: a function that gives them, and their views."""

    def empty(self, like: Any, shape: Sequence[int]) -> Any:
        """A new tensor with the dtype and device of `like`."""


class Distributed(Protocol):
    """A framework's distributed tensors. A spec says how one is laid out."""

    def unwrapped(self, tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The local pieces and the specs. Any other tensor is its own piece, and has no spec."""

    def wrapped(self, pieces: Sequence[Any], specs: Sequence[Any]) -> list[Any]: ...

    def check_alike(self, outs: Sequence[Any], specs: Sequence[Any]) -> None:
        """Raises if the specs of destinations differ from those of their sources."""


class TrainingAdapter(Adapter, Protocol):
    """One whose framework has optimizers, streams and ranks."""

    OPTIMIZER: type
    STEPS: "Steps"

    def watch(self) -> None:
        """Starts to follow optimizer steps."""

    def steps_as_spans(self) -> AbstractContextManager[object]:
        """Shows optimizer steps in the open trace."""

    def rank_among_several(self) -> int | None: ...

    def device_name(self, device: Any) -> str: ...

    def uses(self, device: str) -> bool:
        """Whether the framework may have work queued there."""

    def current_stream(self, device: str) -> _native.Stream: ...

    def distributed(self, tensors: Sequence[Any]) -> Distributed | None:
        """None if none of these is one of the framework's distributed tensors."""

    def stream_in_use(self) -> Any:
        """The current stream of the current device, if the program has used one."""

    def devices_in_use(self) -> list[str]:
        """The devices on which the program may have queued work. Asking starts none of them."""

    def borrow(self, stream: Any) -> _native.Stream | None: ...

    def snapshot_buffer(self, device: str, wanted: int) -> "SnapshotBuffer | None":
        """Spare memory for a snapshot, if the framework's allocator can take it back at need."""

    def tensor_sizes(self, value: Any) -> dict[int, tuple[str, int]]:
        """The device and whole size of a tensor, or of those in a module or an optimizer, by id."""

    def loading(self, owner: Any) -> AbstractContextManager[object]:
        """Surrounds a call to the loader of `owner`, to keep the state of its optimizers exact."""

    def restored(self, tensors: Sequence[Any]) -> None:
        """Hears that these now hold a checkpoint's values."""

    def fence(
        self, capture: "FlatState", views: _native.Views, saver: _native.Checkpointer, room: float
    ) -> set[int]:
        """Gives the ids of the tensors that `saver` may copy after the call, and makes that safe.

        Doing so may cost at most `room` bytes of host memory.
        """


class Recorder(Protocol):
    """Also has the methods of `Recorder` in program.h."""

    def check(self) -> None:
        """Raises if a tensor that the graph uses has moved."""


class Executor(Protocol):
    """What a framework provides for its operations to be part of a program."""

    def performer(
        self, fn: Callable[[], T], device: str, tensors: Sequence[Any]
    ) -> Callable[[int], T]:
        """Calls `fn` under this thread's present modes, on the stream whose handle it is given."""

    def current_stream(self, device: str) -> _native.Stream | None:
        """None if the framework has no streams there."""

    def members(self, item: Any) -> list[Any] | None:
        """What a module, an optimizer or the like stands for in `reads` and `writes`."""

    def implied_by(self, item: Any) -> list[int]:
        """The addresses of a parameter's gradient, or of an optimizer's state."""

    def is_generator(self, item: Any) -> bool: ...

    def is_default_generator(self, item: Any) -> bool: ...

    def default_generator_state(self) -> object: ...

    def default_draws_undone(self) -> AbstractContextManager[object]: ...

    def recorder(
        self, device: str, generators: Sequence[Any], tensors: Sequence[Any]
    ) -> Recorder: ...


def executor() -> Executor | None:
    return _torch_executor() if sys.modules.get("torch") else None


def for_paddle(fn: Callable[[], T]) -> Callable[[], T] | None:
    """`fn` as an operation of a program, if Paddle is in use."""
    if not sys.modules.get("paddle"):
        return None
    executor = importlib.import_module("headrace.paddle._executor")
    return cast(Callable[[], T], executor.under_present_modes(fn))


@functools.cache
def _torch_executor() -> Executor:
    return cast(Executor, importlib.import_module("headrace.torch._executor"))


class Launcher(Protocol):
    def join(self, place: tuple[Any, int, int] | None, timeout: float) -> _native.Group:
        """A group of the job's ranks, or of those that meet in a store: this one among how many."""

    def join_to_save(self, timeout: float) -> _native.Group | None:
        """A checkpointer's own group, if the job has other ranks that can be reached."""


def launcher(framework: str | None = None) -> Launcher:
    """By default, that of the framework which knows this job's ranks."""
    framework = framework or _framework_with_ranks()
    named(framework)
    return cast(Launcher, importlib.import_module(f"headrace.{framework}._rendezvous"))


def resharder() -> _native.Resharder:
    module = importlib.import_module(f"headrace.{_framework_with_ranks()}._resharder")
    return cast(_native.Resharder, module.current())


def may_have_ranks() -> bool:
    sizes = map(os.environ.get, ("WORLD_SIZE", "PADDLE_TRAINERS_NUM"))
    return bool(sys.modules.get("torch")) or any(size not in {None, "", "1"} for size in sizes)


def has_inherited_process_group() -> bool:
    """Whether this is a forked child whose parent had initialized `torch.distributed`."""
    return _default_process_group() in _inherited_groups


def _default_process_group() -> Any:
    # The module may still be being imported, by another thread of the parent.
    return getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)


def _note_inherited_process_group() -> None:
    if (group := _default_process_group()) is not None and group.size() > 1:
        _inherited_groups.add(group)


_inherited_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_note_inherited_process_group)


def _framework_with_ranks() -> str:
    if _default_process_group() is not None:
        return "torch"
    if os.environ.get("PADDLE_TRAINERS_NUM", "") not in {"", "1"}:
        return "paddle"
    # Either can go by torchrun's variables.
    imported = filter(sys.modules.get, _TRAINING)
    return next(imported, None) or next(filter(_is_installed, _TRAINING), "torch")


def _is_installed(framework: str) -> bool:
    if framework in sys.modules:
        return sys.modules[framework] is not None
    # A bare folder of that name, as beside a script, has no origin.
    return getattr(importlib.util.find_spec(framework), "origin", None) is not None


def stand_in_for(framework: str) -> str:
    """Whose tensors to make for its own: if it is missing, another in use, or else NumPy's."""
    return framework if _is_installed(framework) else in_use()


def in_use() -> str:
    return next(filter(sys.modules.get, _TRAINING), "numpy")


@functools.cache
def named(framework: str) -> Adapter:
    try:
        return cast(Adapter, importlib.import_module(_ADAPTERS[framework]))
    except ModuleNotFoundError as error:
        raise UsageError(f"this needs {framework}, which is not installed") from error


def loaded() -> Iterator[Adapter]:
    return (named(framework) for framework in _ADAPTERS if sys.modules.get(framework))


def training() -> list[TrainingAdapter]:
    return [cast(TrainingAdapter, named(each)) for each in _TRAINING if sys.modules.get(each)]


def current_streams(device: str) -> list[_native.Stream]:
    """Each framework has its own. Only for a device that a framework's tensor is on."""
    adapters = training()
    if len(adapters) > 1:
        adapters = [adapter for adapter in adapters if adapter.uses(device)]
    return [adapter.current_stream(device) for adapter in adapters]


def streams_in_use() -> list[_native.Stream]:
    """Gives each framework's current stream on each device that it has used."""
    streams = []
    for framework in _TRAINING:
        if sys.modules.get(framework):
            adapter: Any = named(framework)
            for device in adapter.devices_in_use():
                streams.append(adapter.current_stream(device))  # noqa: PERF401
    return streams


def distributed(tensors: Sequence[Any]) -> Distributed | None:
    for adapter in training():
        if found := adapter.distributed(tensors):
            return found
    return None


@functools.cache
def of(kind: type) -> Adapter:
    for adapter in loaded():
        if issubclass(kind, adapter.TENSOR):
            return adapter
    raise UsageError(f"expected a tensor or an array, not {kind.__qualname__}")


def note_write(tensors: Sequence[Any]) -> None:
    for kind, run in itertools.groupby(tensors, type):
        of(kind).note_write(list(run))


def describe(
    tensors: Sequence[Any], *, writable: bool = False, tracked: bool = True
) -> tuple[_native.Views, list[str]]:
    """Views that keep the tensors' memory alive, and their devices, but for the host.

    Autograd hears of a write if it is `tracked`, as those of PyTorch's own collectives are not.
    """
    views = _native.Views()
    devices: list[str] = []
    runs = (
        [tensors]
        if len(tensors) == 1
        else [list(run) for _, run in itertools.groupby(tensors, type)]
    )
    for run in runs:
        kind: type = type(run[0])
        adapter = of(kind)
        devices += adapter.describe(run, views, writable)
        if writable and tracked:
            adapter.note_write(run)
    return views, devices if len(devices) < 2 else list(dict.fromkeys(devices))
