"""`Program` and `Graph`, which run operations concurrently by what they read and write."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, TypedDict, TypeVar, Unpack

from headrace import _native
from headrace._base._checks import int32, printable, whole_number
from headrace._base._errors import UsageError, operation_error
from headrace._framework import _frameworks
from headrace._program import _modes, _rng_ordering
from headrace._program._access_set import AccessSet
from headrace._program._address_guard import AddressGuard
from headrace._runtime import _active_runs
from headrace._runtime._stream import device_name, native_stream
from headrace._runtime._task import Task

T = TypeVar("T")


class OperationOptions(TypedDict, total=False):
    """The keyword arguments that every operation takes."""

    stream: Any  # An `hr.Stream` or a framework's stream; by default, the program assigns one.
    priority: int  # a lower one is more urgent
    name: str | None


class Operation(Generic[T]):
    """One item of a program. A later one that lists it in `reads` may use its `value`."""

    def __init__(
        self, name: str, perform: Callable[..., T] | None, is_watched: bool = False
    ) -> None:
        self.name = name
        self._is_watched = is_watched  # for undeclared draws
        # python/bindings/program/python_work.cpp calls the function, and sets the result.
        self._perform = perform
        self._result: tuple[T] | None = None

    @property
    def value(self) -> T:
        """The last result of the function. After a replay on a device, the graph's own tensors."""
        if self._result is None:
            raise UsageError(f"{self.name!r} has no value: it has not run, or it has failed")
        return self._result[0]

    def __repr__(self) -> str:
        return f"<headrace.Operation {self.name!r}>"

    def _raise(self, error: BaseException, is_captured: bool) -> NoReturn:
        if isinstance(error, Exception):
            raise operation_error(self.name, error, is_captured) from error
        raise error


class Program:
    """A list of operations. Running it gives what running them in order would.

    Args:
        device: Such as "cpu" or "cuda:0".
        streams: How many operations may run at once: by default 8 on a device, and on the host one
            for each core.
    """

    def __init__(self, device: Any = "cpu", streams: int | None = None) -> None:
        self._device = device_name(device)
        if self._device != "cpu" and sys.modules.get("paddle") and not _frameworks.executor():
            raise UsageError("a program on a device cannot follow Paddle's streams; use PyTorch's")
        limit = 0 if streams is None else whole_number("streams", streams, least=1)
        self._native = _native.Program(_native.Device(self._device), limit)
        self._operations = _OperationList(self._device)

    def add(
        self,
        fn: Callable[[], T],
        reads: Any = (),
        writes: Any = (),
        stream: Any = None,
        priority: int = 0,
        name: str | None = None,
    ) -> Operation[T]:
        """Adds a call of `fn`, which will run under the grad and autocast modes of this moment.

        `reads` and `writes` list tensors, arrays, modules, optimizers, random generators, groups
        and earlier operations.
        """
        if not callable(fn):
            raise UsageError(f"fn must be callable, not {fn!r}")
        own_name = getattr(fn, "__name__", "")
        name = self._name(name, own_name if str(own_name).isidentifier() else None)
        indices = self._operations.indices
        read, written = AccessSet.of(reads, indices), AccessSet.of(writes, indices)
        uses = read.resources | written.resources
        modes, runs_concurrently = _modes.present(self._device)
        if not runs_concurrently:
            uses.add(_rng_ordering.DEFAULTS)
        # On a device one thread calls every operation in order, so draws cannot race, and autograd
        # numbers its nodes in that order.
        on_host = self._device == "cpu"
        is_watched = on_host and _rng_ordering.DEFAULTS not in uses

        adapter = _frameworks.executor()
        tensors = read.tensors + written.tensors
        on_stream = adapter.performer(fn, self._device, tensors) if adapter else None
        operation: Operation[T] = Operation(name, on_stream or fn, is_watched)
        work = _native.Work(
            operation,
            on_stream is not None,
            modes,
            _rng_ordering.WATCH if is_watched else None,
            adapter.node_counter() if adapter and on_host else None,
        )
        declaration = _native.Declaration(
            read.views(writable=False),
            written.views(writable=True),
            self._operations.dependencies(read, written),
            [*uses, *written.implied],
            [*read.implied, *([_rng_ordering.DEFAULTS] if is_watched else [])],
            *self._placement(stream, priority),
            name,
        )
        self._native.add(work, declaration)
        self._operations = self._operations.appended(operation, read, written)
        return operation

    def copy(self, dst: Any, src: Any, **where: Unpack[OperationOptions]) -> Operation[Any]:
        """Adds an `hr.copy`.

        Like `concat` and `split`, it declares its own tensors, and runs without Python.
        """
        return self._add_copy(self._native.copy, "copy", dst, src, where)

    def concat(
        self, tensors: Sequence[Any], axis: int = 0, *, out: Any, **where: Unpack[OperationOptions]
    ) -> Operation[Any]:
        axis = int32("axis", axis)
        return self._add_copy(self._native.concat, "concat", out, list(tensors), where, axis)

    def split(
        self, t: Any, outs: Sequence[Any], axis: int = 0, **where: Unpack[OperationOptions]
    ) -> Operation[Any]:
        axis = int32("axis", axis)
        return self._add_copy(self._native.split, "split", list(outs), t, where, axis)

    def run(self) -> Task[None]:
        """Starts the operations. On a device, the framework's current stream follows them."""
        return self._operations.start(self._native.run)

    def capture(self) -> "Graph":
        """Captures the operations so far as one graph. This blocks, and changes no data.

        On a device it calls each function four times, three of them to warm up. A replay there
        calls none.
        """
        listed = self._operations
        listed.check_addresses()
        adapter = _frameworks.executor() if listed.follows() else None
        if adapter is None:
            return Graph(self._native.capture([], None), listed, None, [])
        operations = listed.operations
        recorder = adapter.recorder(self._device, listed.generators, listed.tensors)
        before = [operation._result for operation in operations]
        try:
            with _rng_ordering.undone(listed.generators):
                native = self._native.capture(listed.follows(), recorder)
            results = [(operation, operation._result) for operation in operations]
        finally:
            for operation, result in zip(operations, before, strict=True):
                operation._result = result
        return Graph(native, listed, recorder, results)

    def graphviz(self) -> str:
        """Draws the stream assignment, with a box for each stream and a dashed arrow per event."""
        return self._native.graphviz()

    def __repr__(self) -> str:
        return f"<headrace.Program of {self._operations.count} operations on {self._device}>"

    def _add_copy(
        self,
        add: Callable[..., int],
        kind: str,
        dst: Any,
        src: Any,
        where: OperationOptions,
        *axis: int,
    ) -> Operation[Any]:
        if unknown := where.keys() - OperationOptions.__annotations__.keys():
            raise TypeError(f"{kind}() takes no argument {min(unknown)!r}")
        operation: Operation[Any] = Operation(self._name(where.get("name"), kind), None)
        operation._result = (dst,)
        read, written = AccessSet.of_tensors(src), AccessSet.of_tensors(dst)
        placement = self._placement(where.get("stream"), where.get("priority", 0))
        empty = _native.Views()
        more = _native.Declaration(empty, empty, [], [], [], *placement, operation.name)
        add(written.views(writable=True), read.views(writable=False), more, *axis)
        self._operations = self._operations.appended(operation, read, written)
        return operation

    def _name(self, given: str | None, default: str | None) -> str:
        if given is not None and not isinstance(given, str):
            raise UsageError(f"name must be text, not {given!r}")
        return printable(given or default or f"operation {self._operations.count}")

    def _placement(self, stream: Any, priority: int) -> tuple[_native.Stream | None, int]:
        native = None if stream is None else native_stream(stream)
        if native and self._device != "cpu":
            _keep_forever(native)
        return native, int32("priority", priority)


class Graph:
    """A captured program, which later additions do not change. It keeps its tensors alive."""

    def __init__(
        self,
        native: _native.Graph,
        listed: "_OperationList",
        recorder: _frameworks.Recorder | None,
        results: list[tuple[Operation[Any], Any]],
    ) -> None:
        self._native = native
        self._operations = listed
        self._recorder = recorder
        self._results = results

    def replay(self) -> Task[None]:
        """Runs like `Program.run`. Raises if one of the graph's tensors was resized or moved."""
        if self._recorder is not None:
            self._recorder.check()
        task = self._operations.start(self._native.replay)
        for operation, result in self._results:
            operation._result = result
        return task


_Entry = tuple[Operation[Any], AccessSet, AccessSet]


class _OperationList:
    """The first `count` operations of a program.

    Each addition makes a new one, so that a graph or a run keeps its own count and caches. They all
    share one growing list of entries.
    """

    def __init__(self, device: str, shorter: "_OperationList | None" = None) -> None:
        self.device = device
        self.indices: dict[Any, int] = shorter.indices if shorter else {}
        self._entries: list[_Entry] = shorter._entries if shorter else []
        # For each value: the last operation to write it, and those that have read it since.
        self._users: dict[int, list[int]] = shorter._users if shorter else {}
        self._guard: AddressGuard = shorter._guard if shorter else AddressGuard()
        self.count, self._tensor_count = len(self._entries), len(self._guard)

    def dependencies(self, read: AccessSet, written: AccessSet) -> list[int]:
        """Returns the earlier operations to wait for, because this one uses their values."""
        if not (read.after or written.after):
            return []
        writers = {self._users[value][0] for value in read.after}
        return sorted(writers.union(*(self._users[value] for value in written.after)))

    def appended(
        self, operation: Operation[Any], read: AccessSet, written: AccessSet
    ) -> "_OperationList":
        self.indices[operation] = self.count
        self._entries.append((operation, read, written))
        for value in read.after:
            self._users[value].append(self.count)
        for value in (*written.after, self.count):
            self._users[value] = [self.count]
        self._guard.add(operation.name, read.tensors + written.tensors)
        return _OperationList(self.device, self)

    @functools.cached_property
    def operations(self) -> list[Operation[Any]]:
        return [operation for operation, _, _ in self._entries[: self.count]]

    @property
    def _accesses(self) -> list[AccessSet]:
        return [each for _, *both in self._entries[: self.count] for each in both]

    @functools.cached_property
    def generators(self) -> list[Any]:
        return list({id(g): g for each in self._accesses for g in each.generators}.values())

    @property
    def tensors(self) -> list[Any]:
        return [tensor for each in self._accesses for tensor in each.tensors]

    @functools.cached_property
    def _is_watched(self) -> bool:
        return any(operation._is_watched for operation in self.operations)

    def check_addresses(self) -> None:
        self._guard.check(self._tensor_count)

    @functools.cached_property
    def _copy_destinations(self) -> list[Any]:
        """Returns the tensors that our own copies write, of which autograd has to be told."""
        entries = self._entries[: self.count]
        return [t for op, _, written in entries if op._perform is None for t in written.tensors]

    @functools.cached_property
    def _on_host(self) -> _native.Views:
        return self._guard.on_host(self._tensor_count)

    def follows(self) -> list[_native.Stream]:
        adapter = _frameworks.executor()
        stream = adapter.current_stream(self.device) if adapter else None
        return [] if stream is None else [stream]

    def start(self, begin: Callable[[list[_native.Stream], object], _native.Task]) -> Task[None]:
        self.check_addresses()
        if self._is_watched:
            _rng_ordering.follow_defaults()
        _frameworks.note_write(self._copy_destinations)
        follows = self.follows()
        for_pinned = _native.streams_to_follow(self._on_host) if self.device == "cpu" else []
        native = begin(follows + for_pinned, self)
        if self.device == "cpu":
            _active_runs.add(native)
        return Task(native, lambda: None, self.device if follows else None, bool(follows))


@functools.cache
def _keep_forever(stream: _native.Stream) -> None:
    """Keeps a stream alive, since a framework's allocator may use any stream that it has seen."""
