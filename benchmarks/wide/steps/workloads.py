"""Functions of PyTorch whose time goes to other things than large kernels."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.wide.case import MIB, Calls, Inputs

# On the host, `capture`, the back end and the offloads may take this many times PyTorch's time.
TARGET = 1.1


@dataclass(frozen=True)
class Workload:
    fn: Callable[..., Any]
    batches: list[tuple[Any, ...]]  # A sample calls `fn` with each of these arguments.
    model: nn.Module = field(default_factory=nn.Module)
    optim: Any = None

    def run(self, fn: Callable[..., Any]) -> Any:
        return [fn(*batch) for batch in self.batches], self.model


Draw = Callable[[Inputs], Workload]


def twins(draw: Draw, inputs: Inputs) -> tuple[Workload, Workload]:
    """Draws two workloads that are equal, and share nothing."""
    state, seed = inputs.rng.bit_generator.state, inputs.settings.seed

    def one() -> Workload:
        inputs.rng.bit_generator.state = state
        torch.manual_seed(seed)
        return draw(inputs)

    return one(), one()


def beside(ours: Callable[[], Any], peer: Callable[[], Any], warm_up: int) -> Calls:
    """Both calls return what `Workload.run` does."""
    for call in (ours, peer) * warm_up:
        call()

    def outcome(returned: tuple[Any, nn.Module]) -> Any:
        results, model = returned
        return results, model.state_dict(), [each.grad for each in model.parameters()]

    return Calls(ours, peer, outcome=outcome)


def _random(inputs: Inputs, *shape: int) -> Tensor:
    return torch.tensor(inputs.array(*shape))


def _of_model(model: nn.Module, *batches: Tensor) -> Workload:
    return Workload(model, [(each,) for each in batches], model)


class _CellLoop(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(width, width)

    def forward(self, sequence: Tensor) -> Tensor:
        state, outputs = None, []
        for each in sequence:
            state = self.cell(each, state)
            outputs.append(state[0])
        return torch.stack(outputs)


def cell_loop(lengths: tuple[int, ...], inputs: Inputs) -> Workload:
    width, rows = inputs.between(32, 96), inputs.between(4, 16)
    batches = (_random(inputs, 1 + inputs.size(each - 1), rows, width) for each in lengths)
    return _of_model(_CellLoop(width), *batches)


class _Residual(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * super().forward(x).tanh()


def layers(count: int, low: int, high: int, inputs: Inputs) -> Workload:
    width = max(4, inputs.size(inputs.between(low, high)))
    model = nn.Sequential(*(_Residual(width, width) for _ in range(inputs.size(count))))
    return _of_model(model, _random(inputs, max(2, width // 8), width))


def chain(operations: int, inputs: Inputs) -> Workload:
    count = inputs.size(operations // 2)

    def fn(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(count):
            x = x.sin() + y
        return x

    return Workload(fn, [tuple(_random(inputs, 2, inputs.between(16, 256)))])


class _Recurrence(nn.Module):
    def __init__(self, steps: int, decay: Tensor) -> None:
        super().__init__()
        self.steps, self.decay = steps, nn.Parameter(decay)

    def states(self, x: Tensor) -> list[Tensor]:
        return [x := (x * self.decay).cos() for _ in range(self.steps)]

    def forward(self, x: Tensor) -> Tensor:
        return self.states(x)[-1]


def recurrence(steps: int, inputs: Inputs) -> Workload:
    decay, x = _random(inputs, 2, inputs.between(16, 256))
    return _of_model(_Recurrence(inputs.size(steps), decay.clone()), x.clone())


def all_states(steps: int, inputs: Inputs) -> Workload:
    """Each result needs a gradient, and depends on all the earlier ones."""
    work = recurrence(steps, inputs)
    return replace(work, fn=work.model.states)  # type: ignore[arg-type]


def moving_average(count: int, inputs: Inputs) -> Workload:
    """One operation writes all of these tensors."""
    averages, values = ([_random(inputs, 16) for _ in range(inputs.size(count))] for _ in range(2))

    def fn() -> Tensor:
        torch._foreach_lerp_(averages, values, 0.01)
        return averages[-1].clone()

    return Workload(fn, [()])


def columns_written(columns: int, inputs: Inputs) -> Workload:
    """Each operation reads one column of a matrix, and writes the next."""
    count = 1 + inputs.size(columns)

    def fn(x: Tensor) -> Tensor:
        table = x[:, None].repeat(1, count)
        for index in range(1, count):
            table[:, index].add_(table[:, index - 1], alpha=0.5)
        return table

    return Workload(fn, [(_random(inputs, inputs.between(16, 64)),)])


def large_arguments(inputs: Inputs) -> Workload:
    shape = inputs.matrix(inputs.size(32 * MIB)).shape
    batch = tuple(_random(inputs, *shape) for _ in range(3))
    return Workload(lambda x, y, z: (x * y + z).relu(), [batch])


def many_results(count: int, inputs: Inputs) -> Workload:
    def fn(x: Tensor) -> dict[str, Tensor]:
        return {f"head {index}": row * 2 for index, row in enumerate(x)}

    return Workload(fn, [(_random(inputs, inputs.size(count), inputs.between(16, 64)),)])


def many_arguments(count: int, inputs: Inputs) -> Workload:
    pieces = [_random(inputs, inputs.between(16, 256)) for _ in range(inputs.size(count))]
    return Workload(lambda xs: torch.cat([each * 2 for each in xs]), [(pieces,)])


class _Towers(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([tower(x) for tower in self], 1)


def towers(inputs: Inputs) -> Workload:
    width = inputs.size(inputs.between(128, 256))
    each = (nn.Sequential(*(_Residual(width, width) for _ in range(3))) for _ in range(6))
    return _of_model(_Towers(each), _random(inputs, 64, width))


class _Decoder(nn.Module):
    cache: Tensor

    def __init__(self, cache: Tensor) -> None:
        super().__init__()
        self.register_buffer("cache", cache)

    def forward(self, x: Tensor) -> Tensor:
        for keys in self.cache:
            keys[-1] = x
            x = x + (keys[-32:] @ x).softmax(0) @ keys[-32:]
        return x


def decoder(inputs: Inputs) -> Workload:
    """A call writes a few rows of a cache of 64 MiB."""
    cache = _random(inputs, 16, inputs.size(16_384), 64)
    return _of_model(_Decoder(cache), _random(inputs, 64))


def forward(draw: Draw, inputs: Inputs) -> Workload:
    work = draw(inputs)
    work.model.requires_grad_(False)
    return work


def backward(model: nn.Module, fn: Callable[..., Tensor], *batch: Any) -> Tensor:
    model.zero_grad()
    loss = fn(*batch).square().mean()
    loss.backward()
    return loss.detach()


def training(draw: Draw, make_optim: Callable[..., Any], inputs: Inputs) -> Workload:
    work = draw(inputs)
    optim = make_optim(work.model.parameters())

    def step(*batch: Any) -> Tensor:
        loss = backward(work.model, work.fn, *batch)
        optim.step()
        return loss

    return Workload(step, work.batches, work.model, optim)


LSTM = partial(cell_loop, (48,))
LSTM_OF_4_LENGTHS = partial(cell_loop, (12, 20, 28, 36))
SMALL_LAYERS = partial(layers, 1000, 8, 32)
LARGE_LAYERS = partial(layers, 4, 700, 1400)
ONE_LAYER = partial(layers, 1, 16, 64)
ADAM = partial(torch.optim.Adam, lr=1e-4)
FUSED_ADAM = partial(ADAM, fused=True)
SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
