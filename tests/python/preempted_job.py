"""One rank of a torchrun job, which runs the loop of docs/checkpoints.md as it is printed.

With no argument it trains until it is stopped. With a number of steps it trains to there, and then
again from the start in another folder, with no break.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from support import bits, network
from torchdata.stateful_dataloader import StatefulDataLoader

import headrace as hr

PAGE = Path(__file__).parents[2] / "docs/checkpoints.md"
LOOP = PAGE.read_text().split("```python\n")[1].split("```")[0]


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())  # one write, so ranks do not mix


def epochs(loader):
    while True:
        yield from loader


def train(name, steps):
    rank = dist.get_rank()
    Path(name).mkdir(exist_ok=True)
    os.chdir(name)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(network())
    optim = torch.optim.AdamW(model.parameters())
    sched = torch.optim.lr_scheduler.StepLR(optim, 7, 0.9)
    loader = StatefulDataLoader(
        torch.randn(56, 256), 8, shuffle=True, num_workers=2, multiprocessing_context="fork"
    )
    batches = epochs(loader)

    def train_one_step(step):
        say(name, rank, step)
        optim.zero_grad()
        model(next(batches)).square().mean().backward()
        time.sleep(0.01)
        optim.step()
        sched.step()

    names = {"model": model, "optim": optim, "sched": sched, "loader": loader, "steps": steps}
    names |= {"hr": hr, "train_one_step": train_one_step}
    exec(LOOP.replace('"rng":', '"loader": loader, "rng":'), names)
    torch.save([bits(each) for each in model.state_dict().values()], f"weights-{rank}.pt")
    batches.close()
    os.chdir("..")


if __name__ == "__main__":
    say("started")
    dist.init_process_group("gloo")
    if sys.argv[1:]:
        train("preempted", int(sys.argv[1]))
        train("unbroken", int(sys.argv[1]))
    else:
        train("preempted", sys.maxsize)
    dist.destroy_process_group()
