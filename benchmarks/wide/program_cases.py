"""Cases of `Program`, for any library, beside a loop that calls the same functions."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import headrace as hr
from benchmarks.wide.case import KIB, Calls, Case, Inputs
from benchmarks.wide.library import Library


class Step(NamedTuple):
    fn: Callable[[], Any]
    reads: list[Any]
    writes: list[Any]


Draw = Callable[[Library, Inputs], list[Step]]


def _small(tensors: int, library: Library, inputs: Inputs) -> list[Step]:
    """Operation i adds to tensor i modulo `tensors`, so that is the number of chains."""
    one = library.tensor(inputs.array(inputs.between(16, 256)))
    outs, add = [library.clone(one) for _ in range(tensors)], library.add_to
    chosen = (outs[index % tensors] for index in range(400))
    return [Step(lambda out=out: add(out, one), [one], [out]) for out in chosen]  # type: ignore[misc]


def _large(library: Library, inputs: Inputs) -> list[Step]:
    one = library.tensor(inputs.array(inputs.size(inputs.between(200_000, 400_000))))
    outs = [library.clone(one) for _ in range(4)]

    def update(out: Any) -> None:
        library.add_to(out, library.sin(one))

    return [Step(partial(update, out), [one], [out]) for out in outs * 8]


STEPS: dict[str, Draw] = {
    "400 small operations": partial(_small, 4),
    "400 small operations on 400 tensors": partial(_small, 400),
    "32 large operations": _large,
}
SMALL_TARGETS = {
    "replay of 400 small operations": 2.0,
    "replay of 400 small operations on 400 tensors": 2.0,
    "Program.run of 400 small operations": 2.0,
}


def cases(library: Library, targets: Mapping[str, float]) -> Iterator[Case]:
    def case(name: str, peer: str, prepare: Callable[..., Calls], *arguments: Any) -> Case:
        bound = partial(prepare, library, *arguments)
        return Case(f"{library.name}: {name}", peer, bound, targets.get(name))

    for name, draw in STEPS.items():
        yield case(f"replay of {name}", "a loop", _run, draw, True)
    name, draw = next(iter(STEPS.items()))
    yield case(f"Program.run of {name}", "a loop", _run, draw, False)
    yield case("replay of 400 small copies", "a loop", _copies)


def program_of(steps: list[Step]) -> hr.Program:
    program = hr.Program()
    for step in steps:
        program.add(*step)
    return program


def beside_a_loop(library: Library, steps: list[Step], ours: Callable[[], Any]) -> Calls:
    functions, outs = [step.fn for step in steps], [step.writes[0] for step in steps]

    def loop() -> None:
        for fn in functions:
            fn()

    return Calls(ours, loop, lambda: [library.clear(out) for out in outs], lambda _: outs)


def _run(library: Library, draw: Draw, is_captured: bool, inputs: Inputs) -> Calls:
    steps = draw(library, inputs)
    program = program_of(steps)
    start = program.capture().replay if is_captured else program.run
    return beside_a_loop(library, steps, lambda: start().wait())


def _copies(library: Library, inputs: Inputs) -> Calls:
    program, steps = hr.Program(), []
    for _ in range(400):
        src = library.tensor(inputs.matrix(inputs.between(KIB // 4, 4 * KIB)))
        dst = library.clone(src)
        program.copy(dst, src)
        steps.append(Step(partial(library.copy, dst, src), [src], [dst]))
    graph = program.capture()
    return beside_a_loop(library, steps, lambda: graph.replay().wait())
