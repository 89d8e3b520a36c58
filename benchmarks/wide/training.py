"""The training time lost to a save, in jobs whose tensors are held in less usual ways."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import headrace as hr
from benchmarks.bursts import Bursts
from benchmarks.contest import SAVES_IN_A_BURST
from benchmarks.figure import Figure
from benchmarks.job import Job
from benchmarks.process import keep_freed_memory
from benchmarks.saver import Headrace, Saver
from benchmarks.savers import DcpStager
from benchmarks.settings import Settings
from benchmarks.wide.case import Case, Costs, Inputs
from benchmarks.wide.race import digest, race


class _Layers(Job):
    """12 layers of 1M weights: 150 MB with the optimizer."""

    def __init__(self, inputs: Inputs) -> None:
        widths = [inputs.size(inputs.between(900, 1150)) for _ in range(13)]
        blocks = (
            torch.nn.Sequential(layer, torch.nn.GELU())
            for layer in map(torch.nn.Linear, widths, widths[1:])
        )
        super().__init__(torch.nn.Sequential(*blocks), torch.tensor(inputs.array(64, widths[0])))
        self.saver: type[Headrace] = Headrace

    def backward(self) -> torch.Tensor:
        loss: torch.Tensor = self.model(self.batch).square().mean()
        loss.backward()
        return loss.detach()


class _StateDicts(Headrace):
    def state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.job.state.items()}


def _compiled(job: _Layers, inputs: Inputs) -> None:
    # The default back end takes many seconds to start.
    job.model.compile(backend="eager" if inputs.tiny else "inductor")


def _with_state_dicts(job: _Layers, _inputs: Inputs) -> None:
    job.saver = _StateDicts


def _with_ema(job: _Layers, _inputs: Inputs) -> None:
    utils: Any = torch.optim.swa_utils
    ema = job.state["ema"] = utils.AveragedModel(
        job.model, multi_avg_fn=utils.get_ema_multi_avg_fn()
    )
    job.optim.register_step_post_hook(lambda *_: ema.update_parameters(job.model))


def _frozen(job: _Layers, _inputs: Inputs) -> None:
    *frozen, last = job.model.children()
    for block in frozen:
        block.requires_grad_(False)
    job.optim = job.state["optim"] = torch.optim.AdamW(last.parameters(), fused=True)


def _mapped(job: _Layers, inputs: Inputs) -> None:
    path = inputs.folder / "weights.pt"
    torch.save(job.model.state_dict(), path)
    job.model.load_state_dict(torch.load(path, mmap=True), assign=True)
    _frozen(job, inputs)


Change = Callable[[_Layers, Inputs], None]
JOBS: dict[str, Change] = {
    "of a model and its optimizer": lambda _job, _inputs: None,
    "under torch.compile": _compiled,
    "of state_dict()s": _with_state_dicts,
    "with an EMA": _with_ema,
    "with frozen weights": _frozen,
    "with mapped weights": _mapped,
}


def _lost(change: Change, inputs: Inputs) -> Costs:
    job = _Layers(inputs)
    change(job, inputs)
    bursts = Bursts(job, quiet_steps=3)
    ours = inputs.enter(closing(job.saver(job, inputs.folder / "ours")))
    peer = inputs.enter(closing(DcpStager(job, inputs.folder / "peer")))

    def load_peer() -> Any:
        weights = {name: torch.empty_like(each) for name, each in job.model.state_dict().items()}
        [folder] = peer.directory.iterdir()
        dcp.load({"model": weights}, checkpoint_id=folder, no_dist=True)
        return weights

    def load_ours() -> Any:
        with hr.Checkpointer(ours.directory) as reader:
            return reader.load(only="model")["model"]

    for saver, load in ((ours, load_ours), (peer, load_peer)):
        expected = digest(job.model.state_dict())
        bursts.run(saver, saves=1)
        if digest(load()) != expected:
            raise AssertionError(f"{saver.name} did not save the weights at the call")
    bursts.rest()

    def sample(saver: Saver) -> float:
        return bursts.run(saver, SAVES_IN_A_BURST).lost_per_save

    return Costs(partial(sample, ours), partial(sample, peer))


CASES = [
    Case(f"PyTorch: time lost to a save {name}", DcpStager.name, partial(_lost, change))
    for name, change in JOBS.items()
]


def measure(settings: Settings) -> Iterator[Figure]:
    keep_freed_memory()
    torch.set_num_threads(1)
    return race(CASES, settings)
