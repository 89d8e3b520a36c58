"""Records the kernels of one call, and undoes what they wrote."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from headrace._base._errors import UsageError
from headrace.torch import _compat as _shared
from headrace.torch import _memory
from headrace.torch._capture import _compat, _operators, _tape
from headrace.torch._capture._tape import Buffer, Kernel, Layout, Part, Tape, View, flattened

USE_THE_BACK_END = 'or use torch.compile(backend="headrace"), which captures the parts around it'
_MOVE_IT = f"move that out of the function, {USE_THE_BACK_END}"
_CPU = torch.device("cpu")
_aten = torch.ops.aten


class RefusalError(UsageError):
    """The function does something that a replay could not repeat."""


class ValueReadError(RefusalError):
    """The function reads a tensor's value in Python."""


class _Active(threading.local):
    recording: "Recording | None" = None


ACTIVE = _Active()


def kernel_settings() -> list[Any]:
    return [read() for read in _compat.KERNEL_SETTINGS.values()]


class Recording(_shared.TorchDispatchMode):
    """A dispatch mode that runs each operator, and notes its kernel and its buffers."""

    supports_higher_order_operators = True

    def __init__(self, on_given: Callable[[Tensor], None] = lambda _: None) -> None:
        """`on_given` is called with each operand whose memory existed before the call."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers: list[Buffer] = []
        self.kernels: list[Kernel] = []
        # These are the given buffers whose writes autograd has to be told of.
        self.versioned: set[int] = set()
        self._on_given = on_given
        # These are by storage id. The weak references keep an id from being reused.
        self._known: dict[int, tuple[Buffer, StorageWeakRef]] = {}
        self._backup, self._backed_up = _tape.Backup(), set[Buffer]()
        self._depends_on_host: str | None = None
        self._settings = kernel_settings()
        self._undo = contextlib.ExitStack()
        self._refusal: RefusalError | None = None

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Restores the written memory and the generators when the block ends."""
        with _tape.draws_undone(), self._undo:
            self._undo.callback(self._forget)
            yield

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        ACTIVE.recording = self
        # A cached cast would look like a tensor that outlives the call.
        torch.clear_autocast_cache()
        try:
            with torch.autograd.set_multithreading_enabled(False), self:
                yield
        except Exception:
            if self._refusal is None:
                raise
        finally:
            ACTIVE.recording = None
            torch.clear_autocast_cache()
        if self._refusal is not None:  # The function may have caught it.
            raise self._refusal

    def refuse(
        self, what: str, remedy: str = _MOVE_IT, kind: type[RefusalError] = RefusalError
    ) -> NoReturn:
        self._refusal = self._refusal or kind(f"{what}; {remedy}")
        raise self._refusal

    def add_input(self, tensor: Tensor, source: Any) -> bool:
        """Makes the tensor's storage an input. Returns False if that storage is known already."""
        self._refuse_unsupported(tensor)
        if _key(tensor) in self._known:
            return False
        self._add_buffer(tensor).source = source
        return True

    def add_empty(self, tensor: Tensor) -> None:
        buffer = self._add_buffer(tensor)
        buffer.is_filled, buffer.is_constant = False, True

    def restore_at_end(self, generator: torch.Generator) -> Tensor:
        """Returns the generator's present state."""
        with _compat.without_dispatch_modes():
            self._undo.callback(generator.set_state, state := generator.get_state())
        return state

    def stands_for_resident(self, tensor: Tensor) -> bool:
        return self._buffer_of(tensor).resident is tensor

    def is_constant(self, tensor: Tensor) -> bool:
        return not _size(tensor) or self._buffer_of(tensor).is_constant

    def view_of(self, tensor: Tensor) -> View:
        self._refuse_unsupported(tensor)
        if not _size(tensor):
            return View(None, Layout.of(tensor), tensor.device)
        buffer = self._buffer_of(tensor)
        return View(self._number(buffer), Layout.of(tensor, buffer.layout.offset), tensor.device)

    def result_view_of(self, tensor: Tensor) -> View:
        view = self.view_of(tensor)
        if view.index is not None and not self.buffers[view.index].is_filled:
            self._refuse_unfilled("returns")
        return view

    def add_compiled(
        self, name: str, launch: Callable[..., Any], args: Sequence[Any], reads: Sequence[bool]
    ) -> None:
        """Calls and records a generated kernel, which writes the tensors not marked in `reads`.

        It stays within a piece of a new buffer that it writes, but may read beyond its arguments.
        """
        flags = zip(args, itertools.chain(reads, itertools.repeat(False)), strict=False)
        tensors = [(each, flag) for each, flag in flags if isinstance(each, Tensor) and _size(each)]
        written = [each for each, is_read in tensors if not is_read]
        with _compat.without_dispatch_modes():
            self._note_writes(written, is_constant=False)
            launch(*args)
        device = tensors[0][0].device if tensors else _CPU
        if device == _CPU:
            self._depends_on_host = name
        parts = [self._part(each, is_whole=self._buffer_of(each).is_given) for each in written]
        read = [self._part(each, is_whole=True) for each, is_read in tensors if is_read]
        views = [self.view_of(each) if isinstance(each, Tensor) else each for each in args]
        self.kernels.append(Kernel(name, launch, views, {}, device, read, parts))

    def tapes(self, ends: Sequence[int], needed: Sequence[Iterable[Any]]) -> list[Tape]:
        """Cuts the kernels into tapes at `ends`. The caller needs the views `needed` after each."""
        devices = {kernel.device for kernel in self.kernels} - {_CPU}
        if len(devices) > 1:
            self.refuse("uses several GPUs", "capture the part of each GPU by itself")
        later = {v.index for each in needed for v in each if isinstance(v, View)} - {None}
        made_on_host = {i for k in self.kernels if k.device == _CPU for i in k.buffers}
        if devices and (self._depends_on_host or later & made_on_host):
            name = self._depends_on_host or "a result"
            self.refuse(f"computes both on the GPU and, in {name}, on the host")
        # What the host computes for a GPU is constant, and its kernels have their own copies.
        groups = [
            [each for each in self.kernels[start:end] if not devices or each.device != _CPU]
            for start, end in itertools.pairwise([0, *ends])
        ]
        earlier = {buffer.index for buffer in self.buffers if buffer.is_given}
        tapes = []
        for position, kernels in enumerate(groups):
            after = {i for group in groups[position + 1 :] for k in group for i in k.buffers}
            tapes.append(Tape(self.buffers, kernels, earlier, after | later))  # type: ignore[arg-type]
            earlier |= tapes[-1].used
        return tapes

    def signature(self) -> list[str]:
        """Returns a line for each kernel, which is the same if a replay would do the same."""

        def text(item: Any) -> str:
            if isinstance(item, list):
                return str(list(map(text, item)))
            if isinstance(item, View) and item.index is not None:
                buffer = self.buffers[item.index]
                tensor = buffer.resident
                place = tensor is not None and (_key(tensor), _shared.storage_address(tensor))
                return f"{item}{buffer.is_given and (buffer.layout, buffer.source, place)}"
            if isinstance(item, Tensor):
                flat = _tape.copy_of_buffer(item).untyped_storage().cpu()
                content = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(flat)
                return f"{Layout.of(item)}{hash(content.numpy().tobytes())}"
            is_generator = isinstance(item, torch.Generator)
            return repr(_shared.generator_address(item) if is_generator else item)

        lines = [f"{k.name} {text([*k.args, *k.kwargs, *k.kwargs.values()])}" for k in self.kernels]
        return [*lines, f"its settings {[self._settings, torch.is_inference_mode_enabled()]}"]

    def __torch_dispatch__(
        self, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, _shared.SCHEMA):
            self.refuse(f"calls the higher-order operator {func}")
        # Outside inference mode, autograd has already taken such operators apart.
        if torch.is_inference_mode_enabled() and (composite := _compat.composite_kernel(func)):
            with self:
                return composite(*args, **kwargs)
        operator = _operators.describe(func)
        if operator.is_collective:
            self.refuse(f"calls the collective {func}")
        if torch.Tag.cudagraph_unsafe in func.tags:
            self.refuse(f"calls {func}, which has the tag cudagraph_unsafe")
        if func is _aten.lift_fresh.default:
            is_new = _key(args[0]) not in self._known
            return self._add_constants(operator.name, args[0]) if is_new else args[0]
        named = dict(zip(operator.names, args, strict=False)) | kwargs
        tensors = _tensors(list(named.values()))
        for tensor in tensors:
            self._refuse_unsupported(tensor)
            if _size(tensor) and self._buffer_of(tensor).is_given:
                self._on_given(tensor)
        if operator.allocates:
            self.add_empty(result := func(*args, **kwargs))
            return result
        if operator.changes_layout:
            return self._change_layout(func, args, kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        return self._add_operator(func, args, kwargs, named, tensors)

    def _add_operator(
        self, func: Any, args: Any, kwargs: Any, named: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        operator = _operators.describe(func)
        draws = _operators.draws(func, named)
        sources = [] if operator.takes_only_a_shape else tensors
        is_constant = operator.is_own and not draws and all(map(self.is_constant, sources))
        has_shape_from_data = _operators.has_shape_from_data(func, named)
        if has_shape_from_data or _operators.gives_data_to_python(func):
            if is_constant and not operator.written:
                return self._add_constants(operator.name, func(*args, **kwargs))
            if has_shape_from_data:
                self.refuse(f"calls {func}, whose result has a shape that depends on data")
            self.refuse(
                f"reads a tensor's value with {func}, as `if` and `item()` do", kind=ValueReadError
            )

        declared = _tensors([named.get(name) for name in operator.written])
        hidden = _tensors([named.get(name) for name in operator.undeclared_writes(named)])
        written = [each for each in declared + hidden if _size(each)]
        written_ids = set(map(id, written))
        read = [each for each in tensors if _size(each) and id(each) not in written_ids]
        seeds = {id(named[name]) for name in _operators.SEEDS if name in named}
        data = [each for each in read if sources and each.numel() and id(each) not in seeds]
        if not all(self._buffer_of(each).is_filled for each in data):
            self._refuse_unfilled(f"passes to {func}")
        for each in named.values():
            if isinstance(each, torch.Generator):
                self.restore_at_end(each)
        constants = {id(each) for each in tensors if each.is_cpu and self.is_constant(each)}
        # The operator may resize an argument, so this describes them first.
        before = {id(each): Layout.of(each) for each in declared}
        was_empty = {id(each) for each in declared if not _size(each)}
        self._note_writes(written, is_constant)
        result = func(*args, **kwargs)

        results = flattened(result)
        new: dict[int, tuple[int, Tensor]] = {}
        for position, each in enumerate(results):
            if isinstance(each, Tensor):
                self._refuse_unsupported(each)
                if _size(each) and (_key(each) not in self._known or id(each) in was_empty):
                    new.setdefault(_key(each), (position, each))
            elif each is not None and tensors and not operator.is_own:
                self.refuse(f"calls {func}, which returns a value to Python")
        if not (new or written) and (result is not None or not tensors):
            return result  # It has only made a view, or looked at a layout.
        if any(Layout.of(each) != before[id(each)] for each in written if id(each) in before):
            self.refuse(f"has {func} resize its output", "pass an output of the right shape")
        self._refuse_changed_settings(func)

        outputs = [*written, *(each for _, each in new.values())]
        device = next((each.device for each in outputs + tensors if not each.is_cpu), _CPU)
        if device == _CPU and not is_constant:
            self._depends_on_host = operator.name
        if device != _CPU and outputs and all(each.is_cpu for each in outputs):
            if is_constant and not written:
                return self._add_constants(operator.name, result)
            self.refuse(f"copies to the host with {func}, which waits for the GPU")
        copied = set() if device == _CPU else {id(t) for t in read if t.is_cpu} - seeds
        if copied - constants:
            self.refuse(
                f"passes a tensor of the host to {func} on the GPU",
                "move that tensor to the GPU before the call",
            )
        is_copy = func in {_aten.copy_.default, getattr(_aten, _compat.TO_COPY).default}

        def described(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return list(map(described, item))
            if not isinstance(item, Tensor):
                return item
            if id(item) in copied:
                return item.to(device) if is_copy or item.dim() else item.clone()
            if id(item) in was_empty:
                return View(None, before[id(item)], item.device)
            return self.view_of(item)

        kernel = Kernel(
            operator.name,
            _operators.replayer(func, result),
            described(args),
            {name: described(each) for name, each in kwargs.items()},
            device,
            [self._part(each) for each in read if id(each) not in copied],
            [self._part(each) for each in written],
            draws=draws,
        )
        self.versioned.update(self._part(each)[0] for each in declared if id(each) not in was_empty)
        for position, each in new.values():
            buffer = self._add_buffer(each)
            buffer.is_constant = is_constant
            kernel.makes.append((position, self._number(buffer)))
        self.kernels.append(kernel)
        return result

    def _add_constants(self, name: str, result: Any) -> Any:
        """Records kernels that make the tensors of `result` from copies."""
        for tensor in filter(_size, _tensors(result)):
            self._refuse_unsupported(tensor)
            buffer = self._add_buffer(tensor)
            buffer.is_constant = True
            copy = _tape.copy_of_buffer
            made = [(0, self._number(buffer))]
            self.kernels.append(Kernel(name, copy, [copy(tensor)], {}, tensor.device, [], [], made))
        return result

    def _change_layout(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0]
        key, size = _key(tensor), _size(tensor)
        result = func(*args, **kwargs)
        if _key(tensor) == key and _size(tensor) != size:
            if size:
                self.refuse(f"grows a tensor with {func}", "allocate it at its full size")
            self.add_empty(tensor)
        return result

    def _note_writes(self, tensors: list[Tensor], is_constant: bool) -> None:
        for tensor in tensors:
            buffer = self._buffer_of(tensor)
            buffer.is_filled = True
            buffer.is_constant &= is_constant
            if buffer.is_given and buffer not in self._backed_up:
                self._backed_up.add(buffer)
                self._backup.add(tensor)

    def _part(self, tensor: Tensor, is_whole: bool = False) -> Part:
        index = self._number(self._buffer_of(tensor))
        if is_whole:
            return index, 0, 0, (), ()
        size = tensor.itemsize
        strides = [stride * size for stride in tensor.stride()]
        return index, int(tensor.storage_offset()) * size, size, tuple(tensor.shape), strides

    def _buffer_of(self, tensor: Tensor) -> Buffer:
        if (known := self._known.get(_key(tensor))) is not None:
            return known[0]
        if tensor.grad_fn is not None:
            self.refuse(
                f"uses a tensor of shape {list(tensor.shape)} that an earlier forward pass made",
                "pass that tensor as an argument, or detach it",
            )
        buffer = self._add_buffer(tensor)
        buffer.resident = tensor
        return buffer

    def _add_buffer(self, tensor: Tensor) -> Buffer:
        buffer = Buffer(Layout.of(tensor), _size(tensor), tensor.device)
        self._known[_key(tensor)] = buffer, StorageWeakRef(tensor.untyped_storage())
        return buffer

    def _number(self, buffer: Buffer) -> int:
        if buffer.index < 0:
            buffer.index = len(self.buffers)
            self.buffers.append(buffer)
        return buffer.index

    def _forget(self) -> None:
        self._backup.restore()
        self._backup, self._on_given = _tape.Backup(), lambda _: None

    def _refuse_unsupported(self, tensor: Tensor) -> None:
        is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if (
            _memory.is_wrapper(type(tensor))
            or not is_plain
            or not (tensor.is_cpu or tensor.is_cuda)
        ):
            self.refuse(f"uses a tensor that is {_memory.unsupported_reason(tensor)}")

    def _refuse_unfilled(self, verb: str) -> NoReturn:
        self.refuse(
            f"{verb} an empty tensor that no operator of PyTorch has filled",
            "if an extension fills it, register that with torch.library.custom_op",
        )

    def _refuse_changed_settings(self, func: Any) -> None:
        pairs = zip(_compat.KERNEL_SETTINGS, kernel_settings(), self._settings, strict=True)
        for name, now, before in pairs:
            if now != before:
                self.refuse(f"changes {name} for {func}", "set that before the call")


def _key(tensor: Tensor) -> int:
    return int(_shared.storage_id(tensor.untyped_storage()))


def _size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _tensors(item: Any) -> list[Tensor]:
    return [each for each in flattened(item) if isinstance(each, Tensor)]
