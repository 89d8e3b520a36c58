"""The training job. `train` holds all that headrace asks of it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import headrace as hr

BATCH, WINDOW = 2, 64

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class Recipe:
    model: str
    tokens: list[int]
    steps: int


class FineTuning:
    def __init__(self, recipe: Recipe) -> None:
        torch.manual_seed(0)
        self.model: torch.nn.Module = transformers.AutoModelForCausalLM.from_pretrained(
            recipe.model, dtype=torch.float32
        )
        self.model.train()
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=5e-5, fused=True)
        self.sched = torch.optim.lr_scheduler.CosineAnnealingLR(self.optim, recipe.steps)
        self.windows = torch.tensor(recipe.tokens).unfold(0, min(WINDOW, len(recipe.tokens)), 1)

    def next_batch(self) -> torch.Tensor:
        # Batches and dropout both come from torch's generator, so an exact resume needs its state.
        return self.windows[torch.randint(len(self.windows), (BATCH,))]

    def step(self) -> float:
        batch = self.next_batch()
        loss = self.model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optim.step()
        self.sched.step()
        self.optim.zero_grad()
        return float(loss.item())

    def digest(self) -> str:
        sha = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            sha.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return sha.hexdigest()


def train(job: FineTuning, steps: int, directory: Path) -> Iterator[tuple[int, float]]:
    """Goes on from the last checkpoint, if there is one, and yields each step with its loss."""
    state = {"model": job.model, "optim": job.optim, "sched": job.sched, "rng": hr.torch.Rng()}
    with hr.Checkpointer(directory, keep=2) as ckpt:
        last = ckpt.restore(state)
        for step in range(0 if last is None else last + 1, steps):
            loss = job.step()
            if step == steps - 1 or ckpt.ready():
                ckpt.save(step, state)
            yield step, loss


def train_without_saving(job: FineTuning, steps: int) -> Iterator[tuple[int, float]]:
    for step in range(steps):
        yield step, job.step()
