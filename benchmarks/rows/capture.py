"""`hr.torch.capture` and the compile back end on unchanged models, beside PyTorch's own ways.

Each rival of a GPU row has a process of its own, so that all compile at once and each has its own
peak of memory. They are timed in turn, once all are ready.
"""

import contextlib
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import headrace as hr
from benchmarks import models
from benchmarks.disk import CORES
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.gpu import Gpu
from benchmarks.process import keep_freed_memory
from benchmarks.settings import Settings
from benchmarks.timing import interleaved, timed

CALLS = 10
TIMING_SECONDS = 12  # Of a row's time, this much is kept from compiling.
FORWARD, TRAINING = "forward", "forward and backward"
Work = Callable[[Tensor], Any]


def with_capture(settings: Settings) -> Iterator[Figure]:
    yield from _race(settings, "capture", "one-stream graph", 1.5, [FORWARD, TRAINING])


def with_back_end(settings: Settings) -> Iterator[Figure]:
    yield from _race(settings, "back end", "reduce-overhead", 1.6, [FORWARD])


def on_host(settings: Settings) -> Iterator[Figure]:
    keep_freed_memory()
    cases = [
        (name, mode, ours, peers)
        for ours, peers in (("capture", ["eager"]), ("back end", ["eager", "inductor"]))
        for name in ("googlenet", "bert", "small")
        for mode in (FORWARD, TRAINING)
        if re.search(settings.only, f"{name}, {mode}, {ours}")
    ]
    for done, (name, mode, ours, peers) in enumerate(cases):
        torch.compiler.reset()
        model, x = models.build("small" if settings.tiny else name, "cpu")
        calls = 50 if name == "small" else 1
        with torch.set_grad_enabled(mode == TRAINING):
            ways = {way: _prepared(way, mode, model, x) for way in (ours, *peers)}
            rivals = {way: partial(timed, partial(_repeat, f, x, calls)) for way, f in ways.items()}
            times = interleaved(rivals, settings.part(1 / (len(cases) - done)).each_round(5))
        for peer in peers:
            ratio = Estimate.paired_ratio(times[ours], times[peer])
            note = _note(times, 1e6 / calls)
            yield Figure(f"{name}, {mode}, {ours}: time / {peer}", ratio, "x", ("<=", 1.1), note)


def _race(
    settings: Settings, ours: str, peer: str, least: float, modes: list[str]
) -> Iterator[Figure]:
    names = (
        ["small"] if settings.tiny else [n for n in models.MODELS if re.search(settings.only, n)]
    )
    with contextlib.ExitStack() as stack:
        pairs = {
            name: {way: stack.enter_context(_server(settings, name, way)) for way in (ours, peer)}
            for name in names
        }
        late = []
        for mode in modes:
            for rival in (each for pair in pairs.values() for each in pair.values()):
                rival.pipe.send(mode)
            peaks, until = {}, settings.deadline - TIMING_SECONDS
            for name, pair in list(pairs.items()):
                if all(each.pipe.poll(max(0, until - time.monotonic())) for each in pair.values()):
                    peaks[name] = {way: rival.pipe.recv() for way, rival in pair.items()}
                    continue
                late.append(name)
                for rival in pairs.pop(name).values():
                    rival.process.kill()
            for name, pair in pairs.items():
                rivals = {way: rival.seconds for way, rival in pair.items()}
                times = interleaved(rivals, range(settings.rounds), warm_up=1)
                speed = Estimate.paired_ratio(times[peer], times[ours])
                bound = least if name in models.BRANCHING and mode == FORWARD else 1
                case = f"{name}, {mode}, {ours}"
                yield Figure(
                    f"{case}: speed / {peer}", speed, "x", (">=", bound), _note(times, 1e6)
                )
                sizes = {way: [size] for way, size in peaks[name].items()}
                peak = Estimate.paired_ratio(sizes[ours], sizes[peer])
                note = _note(sizes, 2**-20, "MiB")
                yield Figure(f"{case}: reserved memory / {peer}", peak, "x", ("<=", 1.5), note)
    if late:
        raise TimeoutError(f"{', '.join(late)} was not ready in time; give the row more --seconds")


def _note(samples: dict[str, list[float]], scale: float, unit: str = "us") -> str:
    medians = {way: Estimate.median(each).value * scale for way, each in samples.items()}
    return ", ".join(f"{way} {value:,.0f} {unit}" for way, value in medians.items())


class _Rival(NamedTuple):
    pipe: Connection
    process: BaseProcess

    def seconds(self) -> float:
        self.pipe.send(None)
        return float(self.pipe.recv())


@contextlib.contextmanager
def _server(settings: Settings, name: str, way: str) -> Iterator[_Rival]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, settings, name, way))
    process.start()
    theirs.close()
    try:
        yield _Rival(ours, process)
    finally:
        process.kill()
        process.join()


def _serve(pipe: Connection, settings: Settings, name: str, way: str) -> None:
    """Answers a mode with the memory that its calls reserve, and None with the time of one."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, CORES // 4)))
    torch.set_num_threads(1)
    gpu = Gpu(settings.gpu)
    model, x = models.build(name, settings.gpu)
    work: Work | None = None
    while True:
        if (mode := pipe.recv()) is None:
            pipe.send(gpu.wall_seconds(partial(_repeat, work, x, CALLS)) / CALLS)
            continue
        work = None
        torch.set_grad_enabled(mode == TRAINING)
        work = _prepared(way if gpu.real else _ON_HOST.get(way, way), mode, model, x)
        if gpu.real:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        _repeat(work, x, 2)
        pipe.send(torch.cuda.max_memory_reserved() if gpu.real else 1)


_ON_HOST = {"one-stream graph": "eager", "reduce-overhead": "inductor"}
_COMPILE: dict[str, dict[str, Any]] = {
    "back end": {"backend": "headrace"},
    "inductor": {},
    "reduce-overhead": {"mode": "reduce-overhead"},
}


def _prepared(way: str, mode: str, model: nn.Module, x: Tensor) -> Work:
    forward = torch.compile(model, **_COMPILE[way]) if way in _COMPILE else model

    def training(x: Tensor) -> Tensor:
        model.zero_grad()
        loss = _first(forward(x)).square().mean()
        loss.backward()
        return loss.detach()

    work: Work = training if mode == TRAINING else forward
    if way == "capture":
        work = hr.torch.capture(work, x)
    elif way == "one-stream graph":
        work = _torch_graph(work, x)
    _repeat(work, x, 4)
    return work


def _torch_graph(work: Work, example: Tensor) -> Work:
    """Captures as PyTorch's manual does, and copies the input and the result as `capture` does."""
    graph, stream, fixed = torch.cuda.CUDAGraph(), _side_stream(), example.clone()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _repeat(work, fixed, 3)
    with torch.cuda.graph(graph, stream=stream):
        result = _first(work(fixed))

    def replay(x: Tensor) -> Tensor:
        fixed.copy_(x)
        graph.replay()
        return result.clone()

    return replay


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _first(output: Any) -> Tensor:
    result: Tensor = output if isinstance(output, Tensor) else output[0]
    return result


def _repeat(work: Any, x: Tensor, calls: int) -> None:
    for _ in range(calls):
        work(x)
