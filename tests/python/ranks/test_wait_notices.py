"""A long wait for another rank says whom it is for. The late rank comes once it has read that."""

import os
import re
import runpy
import socket
import time
from pathlib import Path

import pytest
import torch
from launch import ENGINES, launch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import headrace as hr
from headrace.torch._distributed import _rendezvous

SOON = {"HEADRACE_WAIT_NOTICE": "0.2"}


def await_notice(rank, folder, words):
    """Holds up rank 2 until rank 0 has said that it waits for that rank alone."""
    log = folder / "rank 0.stderr"
    notice = rf"rank 0 has waited [\d.]+ s for rank 2 in {words}"
    while rank == 2 and not (log.exists() and re.search(notice, log.read_text())):
        time.sleep(0.01)


def be_late_to_the_calls_of_a_group(rank, size, folder):
    await_notice(rank, folder, "the forming of a group, and goes on until the timeout of 600 s")
    group = hr.Group()
    await_notice(rank, folder, r"all_reduce\(sum\) of F32\[3\]")
    assert group.all_reduce(torch.ones(3)).result().eq(size).all()
    await_notice(rank, folder, "receive from rank 2")
    if rank != 1:
        (group.send(torch.ones(1), 0) if rank else group.recv(torch.ones(1), 2)).wait()
    group.barrier()


def be_late_to_the_calls_above_a_group(rank, size, folder):
    model = hr.torch.DataParallel(nn.Linear(2, 2))
    await_notice(rank, folder, "the averaging of gradients.*no_sync")
    model(torch.ones(2)).sum().backward()

    mesh = DeviceMesh("cpu", list(range(size)), _init_backend=False)
    await_notice(rank, folder, "copy_to")
    rows = DTensor.from_local(torch.ones(1), mesh, [Shard(0)])
    hr.torch.copy_to(rows, placements=[Replicate()]).wait()

    with hr.Checkpointer(folder / "run") as ckpt:
        for step in (1, 2):  # the first also forms the checkpointer's groups
            await_notice(rank, folder, f"save of step {step}.*distributed=False")
            ckpt.save(step, {"x": 1}).wait()

    # Importing its package would take each rank seconds.
    module = runpy.run_path(str(Path(hr.__file__).parent / "transformers" / "_ranks.py"))
    await_notice(rank, folder, "the Trainer's checkpointing")
    assert module["from_each_rank"](size, lambda: rank) == [0, 1, 2]


def be_slow_to_connect(rank, _size, folder):
    network = _rendezvous._Rendezvous.network

    def slow_network(*arguments):
        log = folder / "rank 0.stderr"
        while rank == 1 and "for rank 1 in the connecting of a group" not in log.read_text():
            time.sleep(0.01)
        return network(*arguments)

    _rendezvous._Rendezvous.network = slow_network
    hr.Group().barrier()


def be_late_to_the_launchers_store(rank, _size, folder):
    os.environ["RANK"] = str(rank)
    await_notice(rank, folder, "the job's rendezvous")
    hr.Group().barrier()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_group_names_the_late_rank(tmp_path, engine):
    body = f"{__name__}:be_late_to_the_calls_of_a_group"
    launch(body, 3, tmp_path, variables=SOON | ENGINES[engine])


def test_the_layers_above_a_group_name_the_users_call(tmp_path):
    launch(f"{__name__}:be_late_to_the_calls_above_a_group", 3, tmp_path, "gloo", SOON)


def test_a_network_that_does_not_connect_is_announced(tmp_path):
    launch(f"{__name__}:be_slow_to_connect", 2, tmp_path, "gloo", SOON | ENGINES["Gloo"])


def test_the_launchers_rendezvous_names_the_late_rank(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    launch(f"{__name__}:be_late_to_the_launchers_store", 3, tmp_path, None, SOON | job)
