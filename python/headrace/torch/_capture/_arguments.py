"""Takes the arguments of a call apart, and says what a recording of that call depends on."""

from typing import Any

import torch
from torch import Tensor

from headrace.torch._capture import _compat, _recording
from headrace.torch._capture._guard import ATOMS


def _settings() -> tuple[Any, ...]:
    casts = [torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in _KINDS]
    device = torch.get_default_device() if _compat.function_mode_count() else None
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), device, *casts
    return *modes, *_recording.kernel_settings(), *[f() for f in _compat.OPERATOR_SETTINGS.values()]


_KINDS = ("cpu", "cuda")


class Arguments:
    """Calls with equal keys may share a recording. A tensor that comes twice is listed once."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._leaves = [*args, *kwargs.values()]
        self._structure: Any = tuple(kwargs)
        if not all(isinstance(each, (Tensor, *ATOMS)) for each in self._leaves):
            self._leaves, self._structure = _compat.tree_flatten((args, kwargs))
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # The key has their ids, so they have to be kept alive.
        positions: dict[int, int] = {}
        described: list[Any] = []
        for each in self._leaves:
            if isinstance(each, ATOMS):
                described.append((type(each), repr(each)))
            elif not isinstance(each, Tensor):
                self.objects.append(each)
                described.append((type(each), id(each)))
            elif id(each) in positions:
                described.append(positions[id(each)])
            else:
                positions[id(each)] = len(self.tensors)
                self.tensors.append(each)
                described.append(_described(each))
        self.key = self._structure, _settings(), tuple(described)

    def texts(self) -> list[str]:
        return [each for each in self._leaves if type(each) is str]

    def with_tensors(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        others = dict(zip(map(id, self.tensors), tensors, strict=True))
        leaves = [others.get(id(each), each) for each in self._leaves]
        if type(self._structure) is not tuple:
            return _compat.tree_unflatten(leaves, self._structure)  # type: ignore[no-any-return]
        count = len(leaves) - len(self._structure)
        return tuple(leaves[:count]), dict(zip(self._structure, leaves[count:], strict=True))

    def difference_from(self, key: Any) -> str:
        if self.key[0] == key[0] and self.key[1] != key[1]:
            return "grad mode, autocast or one of PyTorch's settings"
        for position, (now, then) in enumerate(zip(self.key[2], key[2], strict=False)):
            if self.key[0] == key[0] and now != then:
                if isinstance(leaf := self._leaves[position], Tensor):
                    return f"the shape or type of argument {position}"
                kind = "" if isinstance(leaf, ATOMS) else f", a {type(leaf).__name__},"
                return f"argument {position}{kind}"
        return "the structure of the arguments"


def _described(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return (tensor.layout,)
    flags = tensor.requires_grad, tensor.is_leaf, tensor.is_conj(), tensor.is_neg()
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), flags
