"""Copies, states and programs of Paddle's tensors."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import paddle

import headrace as hr
from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.wide import copy_cases, program_cases, state_cases
from benchmarks.wide.case import Calls, Case, Inputs
from benchmarks.wide.library import Library
from benchmarks.wide.race import race


def _copy(dst: Any, src: Any) -> None:
    paddle.assign(src, dst)


def _copy_all(destinations: Sequence[Any], sources: Sequence[Any]) -> None:
    for dst, src in zip(destinations, sources, strict=True):
        paddle.assign(src, dst)


PADDLE = Library(
    "Paddle",
    tensor=paddle.to_tensor,
    clear=lambda tensor: tensor.zero_(),
    clone=paddle.assign,
    copy=_copy,
    copy_all=_copy_all,
    concat=paddle.concat,
    split=lambda whole, sizes, axis, outs: _copy_all(outs, paddle.split(whole, sizes, axis)),
    add_to=lambda out, other: out.add_(other),
    sin=paddle.sin,
    save=lambda state, path: paddle.save(state, str(path)),
    load=lambda path: paddle.load(str(path)),
)
TENSORS: dict[str, copy_cases.Draw] = {
    "5,000 small tensors": partial(state_cases.small_tensors, 5000),
    **{name: state_cases.TENSORS[name] for name in ("300 mixed tensors", "8 x 32 MiB")},
}


def layers(inputs: Inputs, count: int, low: int, high: int) -> tuple[Any, Any]:
    """A model, and a batch for it."""
    widths = [inputs.between(low, high) for _ in range(inputs.size(count) + 1)]
    model = paddle.nn.Sequential(*itertools.starmap(paddle.nn.Linear, itertools.pairwise(widths)))
    return model, paddle.to_tensor(inputs.array(8, widths[0]))


def _job(inputs: Inputs, shape: tuple[int, int, int]) -> dict[str, Any]:
    model, batch = layers(inputs, *shape)
    optim = paddle.optimizer.AdamW(parameters=model.parameters())
    model(batch).sum().backward()
    optim.step()
    optim.clear_grad()
    return {"model": model, "optim": optim}


def _save_job(shape: tuple[int, int, int], inputs: Inputs) -> Calls:
    return state_cases.saves_of_job(PADDLE, inputs, _job(inputs, shape))


def _restore_job(shape: tuple[int, int, int], inputs: Inputs) -> Calls:
    job = _job(inputs, shape)
    run, file = state_cases.saved(PADDLE, inputs, job, state_cases.state_dicts(job))
    checkpointer = inputs.enter(hr.Checkpointer(run))

    def peer() -> None:
        for name, state in PADDLE.load(file).items():
            job[name].set_state_dict(state)

    return Calls(
        lambda: checkpointer.restore(job),
        peer,
        reset=lambda: [each.detach().zero_() for each in job["model"].parameters()],
        outcome=lambda _: state_cases.state_dicts(job),
    )


CASES = [
    *copy_cases.cases(PADDLE, {}),
    *state_cases.cases(PADDLE, TENSORS, {}, fills=True),
    *(
        Case(f"Paddle: {call} of {name} and AdamW", peer, partial(prepare, shape))
        for name, shape in state_cases.MODELS.items()
        for call, peer, prepare in (
            ("save", "its save, synced", _save_job),
            ("restore", "set_state_dict", _restore_job),
        )
    ),
    *program_cases.cases(PADDLE, program_cases.SMALL_TARGETS),
]


def measure(settings: Settings) -> Iterator[Figure]:
    paddle.set_device("cpu")
    return race(CASES, settings)
