"""Finds out whether an optimizer gives the same bits when its step is cut into pieces.

Two copies of it with tiny parameters take a few steps, one as usual and one offloaded. That shows
a norm over all gradients, a statistic that parameters share, and state that is cached elsewhere.
"""

import collections
import contextlib
import copy
import inspect
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from headrace._base._errors import UsageError
from headrace.torch import _compat, _memory
from headrace.torch._offload import _host_state
from headrace.torch._offload._shared_values import are_equal
from headrace.torch._offload._streamed_step import StreamedStep, parameters_of

_EXTENT = 8
_PER_GROUP = 4
# Clipping and its like act only on gradients of some sizes, and some statistics need a few steps.
_GRADIENT_SCALES = (1.0, 1e3, 1e-3, 1.0, 30.0, 1.0)
# Coupling may begin after a warm-up, or come every so many steps. So a second round of steps has
# the counters pass this number, which most periods divide.
_LATE_STEP = 504_000


def objection_to(optimizer: Optimizer) -> str | None:
    """Says why the optimizer cannot step in pieces. It raises if no small copy of it can step."""
    try:
        return _compare(optimizer, with_state=False)
    except Exception:  # Its constructor may have made state that its step needs.
        return _compare(optimizer, with_state=True)


def _compare(optimizer: Optimizer, with_state: bool) -> str | None:
    plain, streamed = (_small_copy(optimizer, with_state) for _ in range(2))
    step = _compat.step_without_hooks(type(optimizer))
    takes_closure = "closure" in inspect.signature(step).parameters
    pieces = StreamedStep(ring_bytes=1, min_bytes=1, moves_host=True)

    def compare_round() -> str | None:
        calls = _train(plain, lambda kwargs: step(plain, **kwargs), takes_closure)
        if calls > len(_GRADIENT_SCALES):
            return "its step evaluates the closure more than once"
        try:
            _train(streamed, lambda kwargs: pieces.run(streamed, (), kwargs), takes_closure)
        except UsageError:
            return "it keeps a value that depends on all its parameters"
        except Exception as error:
            return f"its step fails for a part of its parameters, with {error!r}"
        finally:
            pieces.settle()
        if not all(map(are_equal, parameters_of(plain), parameters_of(streamed))):
            return "a parameter's update depends on the other parameters"
        return None

    first = _numbers_in(plain)
    if objection := compare_round():
        return objection
    # A counter is a number that has grown by the count of steps. One that they made began at zero.
    steps = len(_GRADIENT_SCALES)
    counters = {at: n for at, n in _numbers_in(plain).items() if n - first.get(at, 0) == steps}
    with contextlib.suppress(Exception):  # An optimizer may not be made for so many steps.
        for tables in map(_tables_of, (plain, streamed)):
            for (index, key), count in counters.items():
                tables[index][key] = tables[index][key] + int(_LATE_STEP - steps // 2 - count)
        return compare_round()
    return None


def _tables_of(optimizer: Optimizer) -> list[dict[Any, Any]]:
    states = [optimizer.state.get(each, {}) for each in parameters_of(optimizer)]
    return [vars(optimizer), optimizer.state, *optimizer.param_groups, *states]


def _numbers_in(optimizer: Optimizer) -> dict[tuple[int, Any], float]:
    """Returns the optimizer's single numbers, by the position of their table and their key."""
    return {
        (index, key): float(value)
        for index, table in enumerate(_tables_of(optimizer))
        for key, value in (table.items() if isinstance(table, dict) else ())
        if type(value) in {int, float}
        or (isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex())
    }


def _train(optimizer: Optimizer, step: Callable[[dict[str, Any]], Any], takes_closure: bool) -> int:
    """Takes the steps, and returns how often the closure was called."""
    generator, calls = torch.Generator().manual_seed(0), 0

    def closure() -> Tensor:
        nonlocal calls
        calls += 1
        return torch.ones((), device="cpu")

    with _seeded(optimizer), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for scale in _GRADIENT_SCALES:
            for each in parameters_of(optimizer):
                each.grad = _random_like(each, generator) * scale if each.requires_grad else None
            step({"closure": closure} if takes_closure else {})
    return calls


@contextlib.contextmanager
def _seeded(optimizer: Optimizer) -> Iterator[None]:
    """Gives both copies the same random draws, and leaves the program's generators as they were."""
    gpus = list({each.device.index for each in parameters_of(optimizer) if each.is_cuda})
    state = random.getstate()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(state)


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    values = torch.randn(tensor.shape, generator=generator, device="cpu")
    return values.to(tensor.device, tensor.dtype)


def _corner(tensor: Tensor) -> Tensor:
    piece: Tensor = _memory.local(tensor).detach()
    return piece[(slice(_EXTENT),) * piece.ndim]


def _small_copy(optimizer: Optimizer, with_state: bool) -> Optimizer:
    generator = torch.Generator().manual_seed(1)
    # Whatever in the optimizer refers to a parameter gets its stand-in.
    memo: dict[int, Any] = {}
    for each in parameters_of(optimizer):
        shape = [min(extent, _EXTENT) for extent in each.shape]
        like = torch.empty(shape, dtype=each.dtype, device=each.device)
        memo[id(each)] = Parameter(_random_like(like, generator), each.requires_grad)
    small = memo[id(optimizer)] = object.__new__(type(optimizer))
    state = memo[id(optimizer.state)] = collections.defaultdict(dict)

    for name, value in vars(optimizer).items():
        if name.endswith("hooks"):
            vars(small)[name] = collections.OrderedDict()
        elif name not in {"step", "load_state_dict", _host_state.ATTRIBUTE}:
            vars(small)[name] = _copied(value, memo)
    for key, value in optimizer.state.items():
        if not isinstance(key, Tensor):
            state[key] = _copied(value, memo)
        elif with_state and id(key) in memo:
            state[memo[id(key)]] = _shrunk(value, key.device)
    for group in small.param_groups:
        trained = [each for each in group["params"] if each.requires_grad]
        group["params"] = trained[:_PER_GROUP]
        # A warm-up's rate of zero, or a tiny one, would round every difference away.
        if isinstance(rate := group.get("lr"), float | Tensor):
            group["lr"] = rate * 0 + max(float(rate), 0.1)
    return small


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError):
        if isinstance(value, dict | list):  # Sharing it would let the copy change the original.
            raise
        return value  # It is a handle, such as a process group.


def _shrunk(state: Any, device: torch.device) -> Any:
    def shrink(tensor: Tensor) -> Tensor:
        corner = _corner(tensor)
        return corner.to(device if corner.ndim else corner.device, copy=True)

    return _compat.tree_map_only(Tensor, shrink, state)
