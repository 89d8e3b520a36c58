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
_DEEPEST_TUPLE, _MOST_REPEATED_ITEMS = 256, 1 << 20
# These may leave the first of their operands on the stack.
_KEEPING = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "BINPERSID"}


def _role_of(opcode: pickletools.OpcodeInfo) -> tuple[str, int | None]:
    """Returns what an opcode does to the stack, and how many values it takes: None for a mark."""
    name, before = opcode.name, opcode.stack_before
    count = None if pickletools.markobject in before else len(before)
    if name in _KEEPING or name in {"POP_MARK", "READONLY_BUFFER"}:
        return "drop", count and count - 1
    if "TUPLE" in name or name == "FROZENSET":
        return "tuple", count
    if name.endswith(("PUT", "GET")):
        return name[-3:].lower(), 0
    if name in {"FRAME", "MARK", "MEMOIZE", "POP", "STOP"}:
        return name.lower(), 0
    return "value" if opcode.stack_after else "drop", count


# By opcode, the size of its argument, or one of pickletools' negative codes, and then its role.
# Extension codes would bypass `find_class`, and the text form of PUT could take any index.
_OPCODES = {
    ord(each.code): (each.arg.n if each.arg else 0, _role_of(each))
    for each in pickletools.opcodes
    if not each.name.startswith("EXT") and each.name not in {"PUT", "GET", "DUP"}
}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_GLOBAL, _INST = pickle.GLOBAL + pickle.INST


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

    The unpickler would allocate memory for a string or a memo of any size before it read on. And
    hashing a tuple visits all that it holds, with no limit on time or depth. So this follows the
    stack, where a tuple has its depth and its number of items, and any other value is None.
    """
    at, limit = start, min(len(data), start + MAX_PICKLE_BYTES)
    stack: list[tuple[int, int] | None] = []
    memo: dict[int, tuple[int, int] | None] = {}
    marks: list[int] = []
    frame_end = start
    while at < limit:
        code, begin = data[at], at
        at += 1
        if code not in _OPCODES:
            raise ValueError(f"its pickle has the opcode {code:#04x}, which no checkpoint uses")
        size, (role, count) = _OPCODES[code]
        if size >= 0:
            at += size
        elif width := _LENGTH_BYTES.get(size):
            at += width + int.from_bytes(data[at : at + width], "little")
        else:
            for _ in range(2 if code in {_GLOBAL, _INST} else 1):
                at = data.find(b"\n", at, limit) + 1 or limit
        # The unpickler would skip the rest of the frame, and go on in the middle of an opcode.
        if begin < frame_end and (frame_end < at or role == "frame"):
            raise ValueError("its pickle has a frame that ends within a value")

        if role == "value" and count == 0:
            stack.append(None)
        elif role == "memoize":
            memo[len(memo)] = stack[-1]
        elif role == "get":
            stack.append(memo.get(int.from_bytes(data[at - size : at], "little")))
        elif role == "put":
            if (index := int.from_bytes(data[at - size : at], "little")) > at - start:
                raise ValueError("its pickle has more values than bytes")
            memo[index] = stack[-1]
        elif role == "mark":
            marks.append(len(stack))
        elif role == "frame":
            frame_end = at + int.from_bytes(data[at - size : at], "little")
        elif role == "stop":
            return at
        elif role == "pop":
            (marks if marks[-1:] == [len(stack)] else stack).pop()
        else:
            first = marks.pop() if count is None else len(stack) - count
            if role == "tuple":
                stack[first:] = [_measure(stack[first:], at - start + _MOST_REPEATED_ITEMS)]
            else:
                stack[first:] = [None] if role == "value" else []
    raise ValueError(f"its pickle is cut short, or has over {MAX_PICKLE_BYTES} bytes")


def _measure(items: list[tuple[int, int] | None], most: int) -> tuple[int, int]:
    depth, count = 0, len(items)
    for inner_depth, inner_count in filter(None, items):
        depth, count = max(depth, inner_depth), count + inner_count
    if depth == _DEEPEST_TUPLE or count > most:
        raise ValueError(f"its pickle has a tuple of {count} items in {depth + 1} levels")
    return depth + 1, count
