"""Incremental saves, a local tier, and an object store, which is a MinIO on loopback.

A save lasts until it is durable in its last place and the old steps are gone, on both sides.
"""

import io
import itertools
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from obstore.store import S3Store

import headrace as hr
from benchmarks.disk import cache, fsync
from benchmarks.figure import Figure
from benchmarks.s3.server import BUCKET, minio
from benchmarks.settings import Settings
from benchmarks.wide.case import MIB, Calls, Case, Inputs
from benchmarks.wide.copy_cases import Draw
from benchmarks.wide.race import race
from benchmarks.wide.state_cases import TENSORS, named, save_durably
from benchmarks.wide.torch_library import TORCH

ONE, MANY, MIXED, LARGE = (
    "one small tensor",
    "20,000 small tensors",
    "300 mixed tensors",
    "8 x 32 MiB",
)
DRAWS: dict[str, Draw] = {
    **TENSORS,
    "one table of 128 MiB": lambda i, wrap: named([wrap(i.matrix(i.size(128 * MIB)))]),
}
State = dict[str, dict[str, torch.Tensor]]
# Each gives the tensors in which one element changes before the save of a step.
Changes = Callable[[list[torch.Tensor], int], list[torch.Tensor]]
CHANGES: dict[str, Changes] = {
    "none changing": lambda _tensors, _step: [],
    "all changing": lambda tensors, _step: tensors,
    "every tenth changing": lambda tensors, _step: tensors[::10],
    "another changing each time": lambda tensors, step: [tensors[37 * step % len(tensors)]],
}
INCREMENTAL = [
    (ONE, "none changing"),
    (MANY, "none changing"),
    (MANY, "every tenth changing"),
    (MIXED, "all changing"),
    (MIXED, "another changing each time"),
    (LARGE, "none changing"),
    ("16 x 8 MiB, transposed", "none changing"),
    ("one table of 128 MiB", "all changing"),
]
SETTLING_SAVES = 4  # By then an incremental checkpointer has both copies of each part.
KEPT_STEPS = 100


def _state(name: str, inputs: Inputs) -> State:
    return {"entry": DRAWS[name](inputs, torch.tensor)}


def _saver(checkpointer: hr.Checkpointer, state: State, first: int = 0) -> Callable[[], Any]:
    steps = itertools.count(first)

    def save() -> Callable[[], Any]:
        checkpointer.save(next(steps), state)
        checkpointer.wait()
        return checkpointer.load

    return save


def _saves(ours: Callable[[], Any], peer: Callable[[], Any]) -> Calls:
    """Each call returns a function that loads what it has saved."""
    return Calls(ours, peer, outcome=lambda load: load())


def _restores(state: State, ours: Callable[[], Any], peer: Callable[[], Any]) -> Calls:
    live = list(state["entry"].values())
    return Calls(ours, peer, lambda: [each.zero_() for each in live], lambda _: live)


def _resume(state: State, directory: Path | str, **options: Any) -> None:
    with hr.Checkpointer(directory, **options) as checkpointer:
        checkpointer.restore(state)


def _fill(state: State, load: Callable[[], State]) -> None:
    TORCH.copy_all(list(state["entry"].values()), list(load()["entry"].values()))


def _incremental_save(name: str, changes: Changes, inputs: Inputs) -> Calls:
    def saver(state: State, incremental: bool) -> Callable[[], Any]:
        run, steps = inputs.folder / str(incremental), itertools.count()
        save = _saver(inputs.enter(hr.Checkpointer(run, 2, incremental=incremental)), state)
        elements = [x[tuple(size // 3 for size in x.shape)] for x in state["entry"].values()]

        def change_and_save() -> Any:
            if changed := changes(elements, next(steps)):
                torch._foreach_add_(changed, 1)
            return save()

        for _ in range(SETTLING_SAVES):
            change_and_save()
        return change_and_save

    state = _state(name, inputs)
    twin = {"entry": {key: each.clone() for key, each in state["entry"].items()}}
    return _saves(saver(state, True), saver(twin, False))


def _incremental_resume(name: str, inputs: Inputs) -> Calls:
    state = _state(name, inputs)

    def resumer(incremental: bool) -> Callable[[], None]:
        run = inputs.folder / str(incremental)
        with hr.Checkpointer(run, 2, incremental=incremental) as checkpointer:
            for step in range(SETTLING_SAVES):
                checkpointer.save(step, state)
        cache(run)
        return partial(_resume, state, run, incremental=incremental)

    return _restores(state, resumer(True), resumer(False))


def _save_and_copy(state: State, folder: Path) -> Callable[[], Any]:
    partial_copy = Path(
        shutil.copyfile(save_durably(TORCH, state, folder / "near"), folder / "new")
    )
    fsync(partial_copy)
    far = partial_copy.replace(folder / "far")
    fsync(folder)
    return partial(TORCH.load, far)


def _tier_save(name: str, inputs: Inputs) -> Calls:
    state, folder = _state(name, inputs), inputs.folder
    checkpointer = inputs.enter(hr.Checkpointer(folder / "run", 1, local=folder / "local"))
    return _saves(_saver(checkpointer, state), partial(_save_and_copy, state, folder))


def _tier_resume(name: str, inputs: Inputs) -> Calls:
    state, run, local = _state(name, inputs), inputs.folder / "run", inputs.folder / "local"
    with hr.Checkpointer(run, local=local) as checkpointer:
        checkpointer.save(0, state)
    load = _save_and_copy(state, inputs.folder)
    cache(inputs.folder)
    return _restores(state, partial(_resume, state, run, local=local), partial(_fill, state, load))


def _url(inputs: Inputs, name: str) -> str:
    return f"s3://{BUCKET}/{inputs.folder.name}/{name}"


def _put(store: S3Store, state: State) -> Callable[[], Any]:
    file = io.BytesIO()
    torch.save(state, file)
    store.put("state.pt", file.getbuffer())
    return lambda: torch.load(io.BytesIO(store.get("state.pt").bytes()), weights_only=False)


def _store_save(name: str, inputs: Inputs) -> Calls:
    state = _state(name, inputs)
    checkpointer = inputs.enter(hr.Checkpointer(_url(inputs, "run"), 1))
    peer = partial(_put, S3Store.from_url(_url(inputs, "peer")), state)
    return _saves(_saver(checkpointer, state), peer)


def _store_resume(name: str, inputs: Inputs) -> Calls:
    state, run = _state(name, inputs), _url(inputs, "run")
    with hr.Checkpointer(run) as checkpointer:
        checkpointer.save(0, state)
    load = _put(S3Store.from_url(_url(inputs, "peer")), state)
    return _restores(state, partial(_resume, state, run), partial(_fill, state, load))


def _long_run(inputs: Inputs, state: State, steps: int) -> tuple[str, int]:
    run, count = _url(inputs, str(steps)), inputs.size(steps)
    with hr.Checkpointer(run) as checkpointer:
        for step in range(count):
            checkpointer.save(step, state)
    return run, count


def _store_next_save(inputs: Inputs) -> Calls:
    def saver(steps: int) -> Callable[[], Any]:
        run, count = _long_run(inputs, state, steps)
        checkpointer = inputs.enter(hr.Checkpointer(run, count))
        checkpointer.restore(state)
        return _saver(checkpointer, state, count)

    state = _state(ONE, inputs)
    return _saves(saver(KEPT_STEPS), saver(KEPT_STEPS // 10))


def _store_resume_long_run(inputs: Inputs) -> Calls:
    state = _state(ONE, inputs)
    runs = (_long_run(inputs, state, steps)[0] for steps in (KEPT_STEPS, KEPT_STEPS // 10))
    return _restores(state, *(partial(_resume, state, run) for run in runs))


def _cases(where: str, what: str, peer: str, prepare: Callable[..., Calls]) -> Iterator[Case]:
    for name in (ONE, MANY, MIXED, LARGE):
        yield Case(f"{where}: {what} of {name}", peer, partial(prepare, name))


CASES = [
    *(
        Case(
            f"incremental: save of {name}, {how}",
            "a full save",
            partial(_incremental_save, name, CHANGES[how]),
        )
        for name, how in INCREMENTAL
    ),
    *_cases("incremental", "resume", "that of a full save", _incremental_resume),
    *_cases("local tier", "save", "torch.save and a copy, synced", _tier_save),
    *_cases("local tier", "resume", "torch.load, and a copy", _tier_resume),
    *_cases("MinIO", "save", "torch.save and obstore", _store_save),
    *_cases("MinIO", "resume", "obstore and torch.load", _store_resume),
    Case("MinIO: a save beside 100 kept steps", "one beside 10", _store_next_save),
    Case("MinIO: a resume among 100 kept steps", "one among 10", _store_resume_long_run),
]


def measure(settings: Settings) -> Iterator[Figure]:
    with minio(settings.directory):
        yield from race(CASES, settings)
