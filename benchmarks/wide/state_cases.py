"""Cases of `save`, `load` and `restore`, for any library.

A save lasts until it is durable and the one before is gone, on both sides. Reads come from the page
cache.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import headrace as hr
from benchmarks.disk import cache, fsync
from benchmarks.wide.case import MIB, Calls, Case, Inputs
from benchmarks.wide.copy_cases import Draw, Wrap
from benchmarks.wide.library import Library


def named(tensors: Any) -> dict[str, Any]:
    return {f"layers.{index}.weight": tensor for index, tensor in enumerate(tensors)}


def small_tensors(count: int, inputs: Inputs, wrap: Wrap) -> dict[str, Any]:
    return named(wrap(inputs.array(inputs.between(16, 256))) for _ in range(inputs.size(count)))


TENSORS: dict[str, Draw] = {
    "one small tensor": lambda i, wrap: named([wrap(i.matrix(1024))]),
    "20,000 small tensors": partial(small_tensors, 20_000),
    "300 mixed tensors": lambda i, wrap: named(map(wrap, i.mixed(i.size(300)))),
    "8 x 32 MiB": lambda i, wrap: named(wrap(i.matrix(i.size(32 * MIB))) for _ in range(8)),
    "16 x 8 MiB, transposed": lambda i, wrap: named(
        wrap(i.matrix(i.size(8 * MIB))).T for _ in range(16)
    ),
}
# The number of layers, and their least and greatest width.
MODELS = {"1,000 small layers": (1000, 8, 32), "12 large layers": (12, 700, 1400)}


def cases(
    library: Library, draws: Mapping[str, Draw], targets: Mapping[str, float], *, fills: bool
) -> Iterator[Case]:
    """With `fills`, each drawn value is a dict of tensors, and is also restored in place."""
    kinds = {"save": (_save, "its save, synced"), "load": (_load, "its load")}
    if fills:
        kinds["restore"] = (_restore, "its load, and a copy")
    for (what, draw), (kind, (prepare, peer)) in itertools.product(draws.items(), kinds.items()):
        name = f"{kind} of {what}"
        bound = partial(prepare, library, draw)
        yield Case(f"{library.name}: {name}", peer, bound, targets.get(name))


def save_durably(library: Library, state: Any, path: Path) -> Path:
    unfinished = path.with_suffix(".partial")
    library.save(state, unfinished)
    fsync(unfinished)
    unfinished.replace(path)
    fsync(path.parent)
    return path


def saves(library: Library, inputs: Inputs, state: Any, plain: Callable[[], Any]) -> Calls:
    """`plain` gives what the library's own save takes in place of `state`."""
    checkpointer = inputs.enter(hr.Checkpointer(inputs.folder / "run", keep=1))
    steps = itertools.count()

    def ours() -> None:
        checkpointer.save(next(steps), state)
        checkpointer.wait()

    return Calls(
        ours,
        lambda: save_durably(library, plain(), inputs.folder / "peer"),
        outcome=lambda path: library.load(path) if path else checkpointer.load(),
    )


def state_dicts(job: dict[str, Any]) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in job.items()}


def saves_of_job(library: Library, inputs: Inputs, job: dict[str, Any]) -> Calls:
    """Only the models are compared, since an optimizer's tree is not its `state_dict`."""
    calls = saves(library, inputs, job, partial(state_dicts, job))
    return Calls(calls.ours, calls.peer, outcome=lambda path: calls.outcome(path)["model"])


def saved(library: Library, inputs: Inputs, state: Any, plain: Any) -> tuple[Path, Path]:
    """Saves both ways. Gives our run's folder and the library's file, both in the page cache."""
    run = inputs.folder / "run"
    with hr.Checkpointer(run) as checkpointer:
        checkpointer.save(0, state)
    file = save_durably(library, plain, inputs.folder / "peer")
    cache(inputs.folder)
    return run, file


def _save(library: Library, draw: Draw, inputs: Inputs) -> Calls:
    state = {"entry": draw(inputs, library.tensor)}
    return saves(library, inputs, state, lambda: state)


def _load(library: Library, draw: Draw, inputs: Inputs) -> Calls:
    state = {"entry": draw(inputs, library.tensor)}
    run, file = saved(library, inputs, state, state)
    return Calls(inputs.enter(hr.Checkpointer(run)).load, lambda: library.load(file))


def _restore(library: Library, draw: Draw, inputs: Inputs) -> Calls:
    state = {"entry": draw(inputs, library.tensor)}
    run, file = saved(library, inputs, state, state)
    checkpointer, live = inputs.enter(hr.Checkpointer(run)), list(state["entry"].values())
    return Calls(
        lambda: checkpointer.restore(state),
        lambda: library.copy_all(live, list(library.load(file)["entry"].values())),
        reset=lambda: [library.clear(tensor) for tensor in live],
        outcome=lambda _: live,
    )
