"""The protocols that a framework's adapter implements, and the registry of adapters.

An adapter registers itself when it is imported. It is imported by name, and only once the program
has imported its framework or a checkpoint needs that framework.
"""

import functools
import importlib
import importlib.util
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol, TypeVar

from headrace import _native
from headrace._base._errors import UsageError
from headrace._base._launcher import declares_ranks, paddle_env, torchrun_env
from headrace._framework._memory_headroom import SnapshotBuffer
from headrace._framework._optimizer_step_tracker import OptimizerStepTracker

T = TypeVar("T")
# This is the tensor that has the memory; its address, dtype, shape, strides and device; and whether
# the framework knows it to be pinned although the back end cannot tell.
Description = tuple[Any, tuple[int, str, tuple[int, ...], tuple[int, ...], _native.Device], bool]
# This is a list of new tensors, or else one flat tensor and a function that cuts it into them.
Allocated = list[Any] | tuple[Any, Callable[[], list[Any]]]

_ADAPTERS = {
    "torch": "headrace.torch._adapter",
    "paddle": "headrace.paddle._adapter",
    "numpy": "headrace._numpy",
}
_TRAINING = ("torch", "paddle")
_registered: dict[str, "Framework"] = {}
_registered_for_training: dict[str, "TrainingFramework"] = {}


class Tensors(Protocol):
    """Describes and allocates a framework's tensors."""

    def reader(self, kind: type[Any]) -> _native.TensorReader:
        """Returns the native reader for a class of tensors. It calls these hooks of the adapter:

        - `describe(tensor, writable)` returns a `Description`, or raises `UsageError`. The reader
          calls it for the first tensor of each dtype and device, and for unusual tensors.
        - `owner_of(tensor)` returns an object that keeps the tensor's memory alive.
        - `note_write(tensors)` works as the method of that name does.
        - `empty(like, shape)` returns a new tensor with the dtype and device of `like`.
        - `empty_like(tensors, size, device)` returns `Allocated` memory on the named device, for
          copies of tensors that have `size` bytes in all.
        """

    def aliases(self, tensors: Sequence[Any]) -> list[Any]:
        """Returns aliases that, while held, keep a save from guarding tensors a program writes."""

    def note_write(self, tensors: Sequence[Any]) -> None:
        """Tells autograd that the tensors are about to change."""


class Distributed(Protocol):
    """Unwraps and wraps a framework's distributed tensors. A spec describes how one is sharded."""

    def unwrapped(self, tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Returns the local pieces and the specs. A plain tensor is its own piece, with no spec."""

    def wrapped(self, pieces: Sequence[Any], specs: Sequence[Any]) -> list[Any]: ...

    def check_alike(self, outs: Sequence[Any], specs: Sequence[Any]) -> None:
        """Raises if the specs of destinations differ from those of their sources."""


class Streams(Protocol):
    """Finds a framework's devices and streams."""

    def device_name(self, device: Any) -> str: ...

    def uses(self, device: str) -> bool:
        """Whether the framework may have work queued on the device."""

    def devices_in_use(self) -> list[str]:
        """Returns the devices on which the program may have queued work, and starts none."""

    def current_stream(self, device: str) -> _native.Stream: ...

    def stream_in_use(self) -> Any:
        """Returns the current stream of the current device, if the program has used a device."""

    def borrow(self, stream: Any) -> _native.Stream | None:
        """Wraps one of the framework's streams. Returns None for any other object."""


class Ranks(Protocol):
    """Forms groups of a job's ranks through the framework's store."""

    def join(self, place: Any, timeout: float) -> _native.Group:
        """Joins all ranks of the job, or those in `place`, which is a store, a rank and a size."""

    def join_to_save(self, timeout: float) -> _native.Group | None:
        """Joins a group for a checkpointer. Returns None if there are no other ranks to reach."""


class StateTensors(Protocol):
    """The tensors of a state that is being saved. `FlatState` defines these members."""

    optimized: set[int]
    known_holders: dict[int, int]
    known_views: dict[int, int]

    def tensors(self) -> list[Any]: ...


class Recorder(Protocol):
    """Records a graph. It also has the methods of `Recorder` in program.h."""

    def check(self) -> None:
        """Raises if a tensor that the graph uses has moved."""


class Modes(Protocol):
    """A framework's thread-local modes, such as whether it records gradients."""

    def __hash__(self) -> int: ...

    def probes(self) -> list[tuple[Callable[[], bool], bool]]:
        """Returns quick functions, each with the value that it gives under these modes."""

    def enter(self, stack: ExitStack) -> None:
        """Puts these modes in force on this thread, until the stack is closed."""

    def thread_set_ups(self) -> list[Callable[[], object]]:
        """Returns what a thread has to call before it runs some operations."""

    def runs_concurrently(self) -> bool:
        """Whether several threads may run the framework's operations at once."""


class Executor(Protocol):
    """Runs a framework's operations as part of a program, and records them in graphs."""

    def performer(
        self, fn: Callable[[], T], device: str, tensors: Sequence[Any]
    ) -> Callable[[int], T] | None:
        """Wraps `fn` to run on a stream given by its handle, and under any mode that `Modes` lacks.

        Returns None if `fn` needs no wrapper.
        """

    def node_counter(self) -> _native.ThreadCounter | None:
        """Returns the counter that numbers autograd's nodes, if this thread would now make any."""

    def current_stream(self, device: str) -> _native.Stream | None:
        """Returns None if the framework has no streams on the device."""

    def members(self, item: Any) -> list[Any] | None:
        """Returns what a module, an optimizer or the like stands for in `reads` and `writes`."""

    def implied_by(self, item: Any) -> list[int]:
        """Returns the addresses of a parameter's gradient, or of an optimizer's state."""

    def is_generator(self, item: Any) -> bool: ...

    def is_default_generator(self, item: Any) -> bool: ...

    def default_generator_memory(self) -> list[tuple[int, int]]:
        """Returns addresses and sizes of bytes that any draw from the host's generator changes."""

    def default_draws_undone(self) -> AbstractContextManager[object]: ...

    def recorder(
        self, device: str, generators: Sequence[Any], tensors: Sequence[Any]
    ) -> Recorder: ...


class Framework(Protocol):
    """The members that every adapter has, including NumPy's."""

    tensor_type: type
    tensors: Tensors


class TrainingFramework(Framework, Protocol):
    """The adapter of a framework that also has optimizers, streams and ranks."""

    optimizer_type: type
    steps: OptimizerStepTracker
    streams: Streams
    ranks: Ranks
    graphs: Executor | None

    def watch(self) -> None:
        """Starts to follow optimizer steps."""

    def steps_as_spans(self) -> AbstractContextManager[object]:
        """Shows optimizer steps in the open trace."""

    def rank_among_several(self) -> int | None:
        """Returns this process's rank, if the job has more than one."""

    def resharder(self) -> _native.Resharder: ...

    def distributed(self, tensors: Sequence[Any]) -> Distributed | None:
        """Returns None unless one of the tensors is a distributed tensor of this framework."""

    def present_modes(self, device: str, /) -> Modes:
        """Returns this thread's modes, for an operation of a program on the device."""

    def snapshot_buffer(self, device: str, wanted: int, /) -> SnapshotBuffer | None:
        """Takes spare memory for a snapshot, if the allocator can take it back when it needs to."""

    def tensor_sizes(self, value: Any) -> dict[int, tuple[str, int]]:
        """Returns, by id, the device and whole size of a tensor or of a module's or optimizer's."""

    def loading(self, owner: Any) -> AbstractContextManager[object]:
        """Surrounds `owner.load_state_dict`, to keep the state of its optimizers exact."""

    def restored(self, tensors: Sequence[Any]) -> None:
        """Notes that the tensors now hold a checkpoint's values."""

    def fence(
        self, state: StateTensors, views: _native.Views, saver: _native.Checkpointer, room: float
    ) -> set[int]:
        """Returns the ids of the tensors that `saver` may copy after the call, and makes that safe.

        Doing so may cost at most `room` bytes of host memory.
        """


def register(name: str, framework: Framework) -> None:
    _registered[name] = framework


def register_training(name: str, framework: TrainingFramework) -> None:
    _registered[name] = _registered_for_training[name] = framework


@functools.cache
def named(name: str) -> Framework:
    """Returns a framework's adapter, and imports both if need be."""
    try:
        importlib.import_module(_ADAPTERS[name])
    except ModuleNotFoundError as error:
        raise UsageError(f"this needs {name}, which is not installed") from error
    return _registered[name]


@functools.cache
def _named_for_training(name: str) -> TrainingFramework:
    named(name)
    return _registered_for_training[name]


def loaded() -> Iterator[Framework]:
    """Yields the adapters of the frameworks that the program has imported."""
    return (named(name) for name in _ADAPTERS if sys.modules.get(name))


def training() -> tuple[TrainingFramework, ...]:
    """Returns the adapters of the training frameworks that the program has imported."""
    # Every small copy comes here, and this is faster than a comprehension.
    return _training_among(sys.modules.get("torch") is None, sys.modules.get("paddle") is None)


@functools.cache
def _training_among(*are_absent: bool) -> tuple[TrainingFramework, ...]:
    pairs = zip(_TRAINING, are_absent, strict=True)
    return tuple(_named_for_training(name) for name, is_absent in pairs if not is_absent)


def executor() -> Executor | None:
    return _named_for_training("torch").graphs if sys.modules.get("torch") else None


def launcher(name: str | None = None) -> Ranks:
    """Returns a framework's `ranks`: by default, of the framework that knows this job's ranks."""
    return _named_for_training(name or _framework_with_ranks()).ranks


def resharder() -> _native.Resharder:
    return _named_for_training(_framework_with_ranks()).resharder()


def may_have_ranks() -> bool:
    has_variables = declares_ranks(paddle=False) or declares_ranks(paddle=True)
    return bool(sys.modules.get("torch")) or has_variables


def rank_and_size() -> tuple[int, int]:
    """Returns this process's rank and the job's number of ranks, without reaching another rank."""
    if (group := _default_process_group()) is not None:
        return group.rank(), group.size()
    job = paddle_env() or torchrun_env()
    return (job.rank, job.size) if job else (0, 1)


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
    if declares_ranks(paddle=True):
        return "paddle"
    # Either can go by torchrun's variables.
    imported = filter(sys.modules.get, _TRAINING)
    return next(imported, None) or next(filter(_is_installed, _TRAINING), "torch")


def _is_installed(framework: str) -> bool:
    if framework in sys.modules:
        return sys.modules[framework] is not None
    # A bare folder of that name, as beside a script, has no origin.
    return getattr(importlib.util.find_spec(framework), "origin", None) is not None


def installed_or_fallback(framework: str) -> str:
    """Returns the framework if it is installed, or else another that is in use, or NumPy."""
    return framework if _is_installed(framework) else in_use()


def in_use() -> str:
    return next(filter(sys.modules.get, _TRAINING), "numpy")


def current_streams(device: str) -> list[_native.Stream]:
    """Returns each framework's current stream on a device that one of its tensors is on."""
    adapters = training()
    if len(adapters) == 1:
        return [adapters[0].streams.current_stream(device)]
    return [each.streams.current_stream(device) for each in adapters if each.streams.uses(device)]


def streams_in_use(other_than: str | None = None) -> list[_native.Stream]:
    """Returns each framework's current stream on each device that it has used."""
    streams = []
    for adapter in training():
        for device in adapter.streams.devices_in_use():
            if device != other_than:
                streams.append(adapter.streams.current_stream(device))  # noqa: PERF401
    return streams


def distributed(tensors: Sequence[Any]) -> Distributed | None:
    for adapter in training():
        if found := adapter.distributed(tensors):
            return found
    return None


@functools.cache
def of(kind: type) -> Tensors:
    """Returns the `tensors` part of the framework whose tensor type this is."""
    for adapter in loaded():
        if issubclass(kind, adapter.tensor_type):
            return adapter.tensors
    raise UsageError(f"expected a tensor or an array, not {kind.__qualname__}")


def reader_of(kind: type) -> _native.TensorReader:
    """Makes the reader for a class of tensors. The bindings call this once for each class."""
    return of(kind).reader(kind)


def note_write(tensors: Sequence[Any]) -> None:
    for kind, run in itertools.groupby(tensors, type):
        of(kind).note_write(list(run))


describe = _native.describe
