"""What offloading activations and optimizer state costs a 1B-parameter Llama, and what it saves.

A peak of reserved memory starts from an empty cache, and includes the first step.
"""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import headrace as hr
from benchmarks.disk import MIB
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.gpu import Gpu
from benchmarks.settings import Settings
from benchmarks.timing import interleaved, timed

MICRO_BATCHES = 4
MOMENTS = ("exp_avg", "exp_avg_sq")

Context = Callable[[], AbstractContextManager[Any]]


def llama_model(tiny: bool) -> LlamaForCausalLM:
    width, layers, words = (128, 2, 512) if tiny else (2048, 16, 32000)
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        vocab_size=words,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


class Llama:
    def __init__(self, device: str, tiny: bool) -> None:
        self.gpu = Gpu(device)
        with self.gpu.device:
            self.model = llama_model(tiny)

    def batch(self, rows: int, length: int) -> torch.Tensor:
        return torch.randint(self.model.config.vocab_size, (rows, length), device=self.gpu.device)

    def backward(self, batch: torch.Tensor, context: Context = contextlib.nullcontext) -> Any:
        with context(), torch.autocast("cuda", torch.bfloat16, enabled=self.gpu.real):
            loss = self.model(batch, labels=batch).loss
        loss.backward()
        return loss.detach()

    def run(self, step: Callable[[], object], count: int) -> tuple[list[float], int]:
        """Gives the seconds of each step, and the peak of reserved memory."""
        if self.gpu.real:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        seconds = [timed(step) for _ in range(count)]
        return seconds, torch.cuda.max_memory_reserved() if self.gpu.real else 0


def measure(settings: Settings) -> Iterator[Figure]:
    llama = Llama(settings.gpu, settings.tiny)
    yield from _activations(llama, settings.part(0.55))
    yield from _optimizer(llama, settings)
    yield _link(llama.gpu, settings)


def _link(gpu: Gpu, settings: Settings) -> Figure:
    """This rate bounds the optimizer's step, which moves the state less one ring each way."""
    leaving, arriving = (gpu.random(settings.size(256 * MIB) // 4) for _ in range(2))
    pairs = [(gpu.pinned_like(leaving), leaving), (arriving, gpu.pinned_like(arriving))]
    streams = [torch.cuda.Stream() if gpu.real else None for _ in pairs]

    def copy_both_ways() -> None:
        for stream, (target, source) in zip(streams, pairs, strict=True):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)

    rates = [leaving.nbytes / gpu.wall_seconds(copy_both_ways) / 1e9 for _ in range(10)]
    return Figure("bare copies, each way while both run", Estimate.median(rates[1:]), "GB/s")


def _activations(llama: Llama, settings: Settings) -> Iterator[Figure]:
    batch = llama.batch(4, settings.size(8192))
    ours = hr.torch.offload_activations()
    contexts: dict[str, Context] = {
        "plain": contextlib.nullcontext,
        "offloaded": lambda: ours,
        "save_on_cpu": partial(torch.autograd.graph.save_on_cpu, pin_memory=llama.gpu.real),
    }

    def step(context: Context) -> None:
        llama.backward(batch, context).item()
        llama.model.zero_grad()

    llama.model.gradient_checkpointing_enable()
    steps = {name: partial(step, context) for name, context in contexts.items()}
    peaks = {
        name: llama.run(each, 3 if name == "offloaded" else 1)[1] for name, each in steps.items()
    }
    rivals = {name: partial(timed, each) for name, each in steps.items()}
    times = interleaved(rivals, settings.each_round(least=2))
    llama.model.gradient_checkpointing_disable()
    yield from _figures("activations", times, peaks, ours.offloaded_bytes, 1.03)


def _optimizer(llama: Llama, settings: Settings) -> Iterator[Figure]:
    """The rivals take turns, since each changes what is on the device between steps."""
    batch = llama.batch(8, settings.size(1024))
    times, peaks, offloaded = {}, {}, 0
    for name in ("plain", ".to", "offloaded"):
        optimizer = torch.optim.AdamW(llama.model.parameters(), 1e-5, fused=True)
        if name == "offloaded":
            hr.torch.offload_optimizer(optimizer)
        step = partial(_accumulate, llama, batch, optimizer, moves=name == ".to")
        seconds, peaks[name] = llama.run(step, 2 + settings.rounds)
        times[name] = seconds[2:]
        moments = (state[key] for state in optimizer.state.values() for key in MOMENTS)
        offloaded = sum(each.nbytes for each in moments if each.is_cpu)
        del optimizer, step
    yield from _figures("optimizer", times, peaks, offloaded, 1.25)


def _accumulate(llama: Llama, batch: torch.Tensor, optimizer: Any, moves: bool) -> None:
    def move_to(device: Any) -> None:
        for state in optimizer.state.values() if moves else ():
            state.update({key: state[key].to(device, non_blocking=True) for key in MOMENTS})

    losses = [llama.backward(batch) for _ in range(MICRO_BATCHES)]
    move_to(llama.gpu.device)
    optimizer.step()
    optimizer.zero_grad()
    move_to("cpu")
    losses[-1].item()


def _figures(
    what: str, times: dict[str, list[float]], peaks: dict[str, int], offloaded: int, bound: float
) -> Iterator[Figure]:
    for name, samples in times.items():
        yield Figure(f"{what}: step, {name}", Estimate.median([1e3 * t for t in samples]), "ms")
        yield Figure(f"{what}: peak reserved, {name}", Estimate(peaks[name] / 1e9), "GB")
    yield Figure(f"{what}: offloaded", Estimate(offloaded / 1e9), "GB")
    ratio = Estimate.paired_ratio(times["offloaded"], times["plain"])
    yield Figure(f"{what}: step / plain", ratio, "x", ("<=", bound))
    saved = Estimate((peaks["plain"] - peaks["offloaded"]) / max(offloaded, 1))
    yield Figure(f"{what}: reserved memory saved / offloaded", saved, "x", (">=", 0.75))


def on_host(settings: Settings) -> Iterator[Figure]:
    """A script that asks for both offloads may also run where there is no device."""
    llama = Llama("cpu", tiny=True)
    batch = llama.batch(2, 64)

    def step(context: Context, optimizer: torch.optim.Optimizer) -> float:
        start = time.perf_counter()
        llama.backward(batch, context)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    plain, other = (torch.optim.AdamW(llama.model.parameters(), 1e-5) for _ in range(2))
    rivals = {
        "plain": partial(step, contextlib.nullcontext, plain),
        "activations": partial(step, hr.torch.offload_activations, plain),
        "optimizer": partial(step, contextlib.nullcontext, hr.torch.offload_optimizer(other)),
    }
    times = interleaved(rivals, settings.each_round(), warm_up=3)
    yield Figure("a plain step", Estimate.median([1e3 * t for t in times["plain"]]), "ms")
    for name in ("activations", "optimizer"):
        ratio = Estimate.paired_ratio(times[name], times["plain"])
        yield Figure(f"on the host, offload of {name}: step / plain", ratio, "x", ("<=", 1.1))
