"""What a recording yields: kernels, and the buffers that they read and write.

A run keeps one tensor for each buffer in a list, its *values*. Any other tensor of that buffer is
made from that one when a kernel needs it, so a view is never a kernel.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from headrace.torch._capture import _compat

Values = list[Any]
Reader = Callable[[Values], Any]
# This is `BufferPart` in kernel_plan.h.
Part = tuple[int, int, int, Sequence[int], Sequence[int]]


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # In bytes.
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: Tensor, origin: int = 0) -> Self:
        offset = int(tensor.storage_offset()) * tensor.itemsize - origin
        bits = tensor.is_conj(), tensor.is_neg()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, *bits)

    def over(self, storage: torch.UntypedStorage, origin: int = 0) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, (origin + self.offset) // tensor.itemsize, self.shape, self.strides)
        tensor = tensor.conj() if self.is_conj else tensor
        return _compat.negated_view(tensor) if self.is_neg else tensor


@dataclass(eq=False, slots=True)
class Buffer:
    """One storage. `layout` is that of the tensor which stands for it among the values."""

    layout: Layout
    size: int
    device: torch.device
    # The buffer is the input with this key, or that tensor which outlives the call. With neither,
    # the call makes it.
    source: Any = None
    resident: Tensor | None = None
    index: int = -1  # It is numbered at its first use.
    is_filled: bool = True
    is_constant: bool = False  # Its values depend only on shapes and Python's values.

    @property
    def is_given(self) -> bool:
        return self.source is not None or self.resident is not None

    def allocate(self) -> Tensor:
        dtype, shape, strides, *_ = self.layout
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)


@dataclass(frozen=True, slots=True)
class View:
    """A tensor. Its offset counts from that of its buffer's layout. An empty one has no buffer."""

    index: int | None
    layout: Layout
    device: torch.device

    def reader(self, buffers: Sequence[Buffer], shares_version: bool = False) -> Reader:
        """With `shares_version`, autograd notices a write to the tensor as one to its buffer."""
        index, layout = self.index, self.layout
        dtype, shape, strides, offset, *bits = layout
        if index is None:
            return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        base = buffers[index].layout
        if layout == Layout(base.dtype, base.shape, base.strides, 0, base.is_conj, base.is_neg):
            return itemgetter(index)
        if dtype == base.dtype and not any((*bits, base.is_conj, base.is_neg)):
            elements, reinterpret = offset // dtype.itemsize, _compat.reinterpret
            if shares_version:
                reinterpret = _alias
            return lambda values: reinterpret(values[index], shape, strides, elements)
        return lambda values: layout.over(
            values[index].untyped_storage(), Layout.of(values[index]).offset
        )


def _alias(base: Tensor, shape: Any, strides: Any, elements: int) -> Tensor:
    return base.detach().as_strided(shape, strides, base.storage_offset() + elements).detach()


def reader_of_all(
    views: Sequence[Any], buffers: Sequence[Buffer], shares_version: bool = False
) -> Reader:
    """Returns a reader of a list. Equal views give one tensor, and anything else gives itself."""
    places: dict[View, list[int]] = {}
    for position, view in enumerate(views):
        if isinstance(view, View):
            places.setdefault(view, []).append(position)
    readers = [
        (view.reader(buffers, shares_version), positions) for view, positions in places.items()
    ]

    def read(values: Values) -> list[Any]:
        items = list(views)
        for reader, positions in readers:
            tensor = reader(values)
            for position in positions:
                items[position] = tensor
        return items

    return read


@dataclass(eq=False, slots=True)
class Kernel:
    name: str
    function: Callable[..., Any]
    # A `View` stands for each tensor, alone or in a list.
    args: list[Any]
    kwargs: dict[str, Any]
    device: torch.device
    reads: list[Part]
    writes: list[Part]
    # These pair a position in the flattened result with the buffer that the kernel makes for it.
    makes: list[tuple[int, int]] = field(default_factory=list)
    draws: bool = False

    @property
    def buffers(self) -> list[int]:
        return [part[0] for part in self.reads + self.writes] + [each for _, each in self.makes]

    def launcher(
        self, buffers: Sequence[Buffer], values: Values, frees: list[int], allocates: list[int]
    ) -> Callable[[], None]:
        function, args, kwargs, makes = self.function, self.args, self.kwargs, self.makes
        positional = list(_readers(enumerate(args), buffers))
        named = list(_readers(kwargs.items(), buffers))

        def launch() -> None:
            for index in frees:
                values[index] = None
            for index in allocates:
                values[index] = buffers[index].allocate()
            given = args.copy()
            for position, read in positional:
                given[position] = read(values)
            keywords = kwargs | {name: read(values) for name, read in named} if named else kwargs
            result = function(*given, **keywords)
            if makes:
                results = (result,) if isinstance(result, Tensor) else flattened(result)
                for position, index in makes:
                    values[index] = results[position]

        return launch


def _readers(items: Iterable[tuple[Any, Any]], buffers: Sequence[Buffer]) -> Iterator[Any]:
    for key, item in items:
        if isinstance(item, View):
            yield key, item.reader(buffers)
        elif isinstance(item, list) and any(isinstance(each, View) for each in item):
            yield key, reader_of_all(item, buffers)


def flattened(item: Any) -> list[Any]:
    if isinstance(item, list | tuple):
        return [leaf for each in item for leaf in flattened(each)]
    return [item]


class Tape:
    """Kernels that run as one graph. It takes some values from its caller, and adds others."""

    def __init__(
        self, buffers: list[Buffer], kernels: list[Kernel], earlier: set[int], later: set[int]
    ) -> None:
        """`earlier` has the buffers that exist before the tape, and `later` those needed after."""
        self.buffers, self.kernels = buffers, kernels
        self.device = kernels[0].device if kernels else torch.device("cpu")
        self.used = {index for kernel in kernels for index in kernel.buffers}
        self.given = sorted(self.used & earlier)
        self.inputs = [index for index in self.given if buffers[index].resident is None]
        self.outputs = sorted((self.used - earlier) & later)
        self.written = sorted({part[0] for kernel in kernels for part in kernel.writes} & earlier)
        arguments = (each for k in kernels for each in (*k.args, *k.kwargs.values()))
        self.generators = [each for each in arguments if isinstance(each, torch.Generator)]

    @contextlib.contextmanager
    def undone(self, values: Values) -> Iterator[Callable[[], None]]:
        """Undoes the tape's writes and draws at the end, and yields a way to undo the writes."""
        backup = Backup()
        for index in self.written:
            backup.add(values[index])
        with draws_undone(self.generators):
            try:
                yield backup.restore
            finally:
                backup.restore()


class Backup:
    """Copies of storages. Restoring them does not count as a write for autograd."""

    def __init__(self) -> None:
        self._live: list[Tensor] = []
        self._kept: list[Tensor] = []

    def add(self, tensor: Tensor) -> None:
        with torch.inference_mode(False):
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            self._live.append(whole.set_(tensor.untyped_storage()))
            self._kept.append(whole.clone())

    def restore(self) -> None:
        if self._live:
            _compat.copy_each(self._live, self._kept)


@contextlib.contextmanager
def draws_undone(generators: Iterable[torch.Generator] = ()) -> Iterator[None]:
    on_devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as stack:
        for each in (torch.default_generator, *on_devices, *generators):
            stack.callback(each.set_state, each.get_state())
        yield


def copy_of_buffer(tensor: Tensor) -> Tensor:
    """Returns a tensor with the same layout, over a copy of the whole storage."""
    return Layout.of(tensor).over(tensor.untyped_storage().clone())


def without_repeats(tensor: Tensor) -> Tensor:
    """Narrows the axes of stride zero to one element, so that the tensor can be written."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    sizes = zip(tensor.shape, strides, strict=True)
    return tensor.as_strided([size if stride else min(size, 1) for size, stride in sizes], strides)


def stand_in(tensor: Tensor) -> Tensor:
    """Returns a copy with the same strides, in a storage of its own."""
    tensor = tensor.detach()
    own = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    own = own.conj() if tensor.is_conj() else own
    own = _compat.negated_view(own) if tensor.is_neg() else own
    without_repeats(own).copy_(without_repeats(tensor))
    return own
