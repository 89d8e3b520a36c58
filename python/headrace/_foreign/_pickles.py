"""Reads a pickle without running any of its code.

Every class and function that a pickle names is replaced by a stand-in, which only records what the
pickle does with it. Nothing is imported, and nothing that the pickle names is called.
"""

import functools
import io
import mmap
import pickle
import pickletools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

MAX_PICKLE_BYTES = 1 << 30

_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "numpy.core": "numpy._core"}
# By opcode, the size of its argument, or one of pickletools' negative codes for a varying size.
# Extension codes would bypass `find_class`, and the text form of PUT could take any index.
_ARGUMENT_BYTES = {
    ord(each.code): each.arg.n if each.arg else 0
    for each in pickletools.opcodes
    if not each.name.startswith("EXT") and each.name != "PUT"
}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_STOP, _LONG_BINPUT, _GLOBAL, _INST = pickle.STOP + pickle.LONG_BINPUT + pickle.GLOBAL + pickle.INST


class StandIn:
    """Records a call of the class or function `name`, and what was then put into the result.

    Each name has a subclass, which is also what stands for a mere mention of the name.
    """

    __slots__ = ("arguments", "elements", "items", "state")

    name: ClassVar[str]  # such as "collections.OrderedDict"
    class_name: ClassVar[str]  # the same in the form "collections:OrderedDict"
    arguments: tuple[Any, ...]
    state: Any  # This is usually the object's attributes.
    items: list[tuple[Any, Any]]  # those of a dict's subclass
    elements: list[Any]  # those of a list's subclass

    def __new__(cls, *arguments: Any, **_keywords: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.items, self.elements = arguments, None, [], []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


def name_of(value: Any) -> str | None:
    """Returns the name that a stand-in, or its class, stands for. Other values give None."""
    kind = value if type(value) is type else type(value)
    return kind.name if issubclass(kind, StandIn) else None


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """Returns the items of a dict, or of the stand-in for an instance of a subclass of dict."""
    if type(value) is dict:
        return list(value.items())
    if not isinstance(value, StandIn):
        return None
    if value.name == "collections.Counter":
        return items_of(value.arguments[0])
    if value.name == "collections.OrderedDict" and value.arguments:  # Python 2 wrote it so.
        return [(key, item) for key, item in value.arguments[0]]
    is_dict = value.name in {"collections.OrderedDict", "collections.defaultdict"}
    return value.items if is_dict or value.items else None


def bytes_of(value: Any) -> bytes:
    """Returns bytes, which the pickle protocol of `torch.save` writes as a call on a string."""
    if type(value) in {bytes, bytearray}:
        return bytes(value)
    text = value.arguments[0] if name_of(value) == "_codecs.encode" else value
    if name_of(value) == "builtins.bytes" and not value.arguments:
        return b""
    return str.encode(text, "latin-1")


def unpickle(
    data: bytes | mmap.mmap, start: int = 0, persistent_load: Callable[[Any], Any] | None = None
) -> tuple[Any, int]:
    """Returns the value of the pickle at an offset, and the offset of its end."""
    end = _end_of(data, start)
    unpickler = _Unpickler(io.BytesIO(data[start:end]), encoding="utf-8", errors="surrogateescape")
    unpickler.load_persistent = persistent_load
    return unpickler.load(), end


class _Unpickler(pickle.Unpickler):
    load_persistent: Callable[[Any], Any] | None

    def find_class(self, module: str, name: str) -> type[StandIn]:
        return _stand_in_for(module, name)

    def persistent_load(self, identifier: Any) -> Any:
        if self.load_persistent is None:
            raise ValueError("its pickle refers to data that is stored elsewhere")
        return self.load_persistent(identifier)


@functools.lru_cache(1024)
def _stand_in_for(module: str, name: str) -> type[StandIn]:
    for old, new in _OLD_MODULES.items():
        if f"{module}.".startswith(f"{old}."):
            module = new + module.removeprefix(old)
    names = {"name": f"{module}.{name}", "class_name": f"{module}:{name}"}
    return type("StandIn", (StandIn,), {"__slots__": (), **names})


def _end_of(data: bytes | mmap.mmap, start: int) -> int:
    """Steps over a pickle's opcodes, and checks the sizes that they claim.

    The unpickler would allocate memory for a string or a memo of any size before it read on.
    """
    at, limit = start, min(len(data), start + MAX_PICKLE_BYTES)
    while at < limit:
        code = data[at]
        at += 1
        if (size := _ARGUMENT_BYTES.get(code)) is None:
            raise ValueError(f"its pickle has the opcode {code:#04x}, which no checkpoint uses")
        if size >= 0:
            if code == _STOP:
                return at
            if code == _LONG_BINPUT and int.from_bytes(data[at : at + 4], "little") > at - start:
                raise ValueError("its pickle has more values than bytes")
            at += size
        elif width := _LENGTH_BYTES.get(size):
            at += width + int.from_bytes(data[at : at + width], "little")
        else:
            for _ in range(2 if code in {_GLOBAL, _INST} else 1):
                at = data.find(b"\n", at, limit) + 1 or limit
    raise ValueError(f"its pickle is cut short, or has over {MAX_PICKLE_BYTES} bytes")
