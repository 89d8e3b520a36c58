"""`hr.open(...).restore` of GPT-2 from the page cache, beside each format's own loader.

Every tensor is already there, and the clock includes the opening. The peak memory is measured at
our first call on each file, before any peer has run on it. Later rounds are the best case for a
peer that allocates, since PyTorch's allocator then has the pages at hand, so the first round, which
is the one that a resuming job has, gets a figure of its own.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import headrace as hr
from benchmarks.estimate import Estimate
from benchmarks.figure import Figure
from benchmarks.job import Job
from benchmarks.process import PeakMemory
from benchmarks.settings import Settings
from benchmarks.timing import interleaved, timed


def measure(settings: Settings) -> Iterator[Figure]:
    job = Job.gpt2(tiny=settings.tiny)
    job.step()
    contest = partial(_contest, job)
    folder = settings.directory

    path = folder / "job.pt"
    torch.save({name: each.state_dict() for name, each in job.state.items()}, path)
    yield from contest("torch.load", path, job.state, _with_torch, 2, settings.part(0.25))

    dcp.save(_flat_state(job), checkpoint_id=(path := folder / "dcp"), no_dist=True)
    yield from contest("dcp.load", path, job.state, _with_dcp, 2, settings.part(0.4))

    weights = {"model": job.model}
    safetensors.torch.save_model(job.model, str(path := folder / "model.safetensors"))
    yield from contest("safetensors", path, weights, _with_safetensors, 1, settings.part(0.5))

    # The model goes through bfloat16 first, so that it gets its own values back from the cast.
    safetensors.torch.save_model(job.model.bfloat16(), str(path))
    job.model.float()
    yield from contest("safetensors, cast", path, weights, _with_safetensors, 1, settings)


def _contest(
    job: Job,
    peer_name: str,
    path: Path,
    state: dict[str, Any],
    load: Callable[[Job, Path], object],
    target: float,
    settings: Settings,
) -> Iterator[Figure]:
    def ours() -> None:
        hr.open(path).restore(state, cast=True)

    saved = job.fingerprint()
    parameters = [each.detach() for each in job.model.parameters()]
    for tensor in job.tensors() if "optim" in state else parameters:
        tensor.zero_()
    peak = PeakMemory()
    ours()
    extra = peak.extra_bytes()
    if job.fingerprint() != saved:
        raise AssertionError(f"hr.open restored another state than {path.name} has")

    rivals = {"ours": partial(_seconds, ours), "peer": partial(_seconds, partial(load, job, path))}
    our_times, peer_times = interleaved(rivals, settings.each_round(3)).values()
    note = " / ".join(f"{1e3 * Estimate.median(t).value:.0f} ms" for t in (our_times, peer_times))
    ratio = Estimate.paired_ratio(peer_times, our_times)
    yield Figure(f"open and restore: speed / {peer_name}", ratio, "x", (">=", target), note)
    first = Estimate(peer_times[0] / our_times[0])
    yield Figure(f"open and restore, first round: speed / {peer_name}", first, "x")
    yield Figure(f"extra memory, beside {peer_name}", Estimate(extra / 2**20), "MiB", ("<=", 256))
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _seconds(call: Callable[[], object]) -> float:
    time.sleep(0.05)  # PyTorch's threads spin for a while after the rival's last copy.
    return timed(call)


def _flat_state(job: Job) -> dict[str, Any]:
    return dict(zip(job.state, get_state_dict(job.model, job.optim), strict=True))


def _with_torch(job: Job, path: Path) -> None:
    for name, saved in torch.load(path).items():
        job.state[name].load_state_dict(saved)


def _with_dcp(job: Job, path: Path) -> None:
    dcp.load(state := _flat_state(job), checkpoint_id=path, no_dist=True)
    set_state_dict(
        job.model, job.optim, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )


def _with_safetensors(job: Job, path: Path) -> None:
    job.model.load_state_dict(safetensors.torch.load_file(path), strict=False)
