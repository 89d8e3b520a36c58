"""Preempts a torchrun job again and again. With HEADRACE_SOAK=1 it runs at full length."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import assert_same

import headrace as hr

JOB = Path(__file__).with_name("preempted_job.py")


def family_of(pid):
    """A process and all its descendants."""
    found = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # it has just ended
            for child in listing.read_text().split():
                found += family_of(int(child))
    return found


def signal_each(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def signal_group(pid):
    """torchrun passes it on to the group of each rank, which holds that rank's workers."""
    os.killpg(pid, signal.SIGTERM)


def signal_all(pid):
    """As SLURM does. Ranks and workers then get a second signal from torchrun."""
    signal_each(reversed(family_of(pid)), signal.SIGTERM)


@contextlib.contextmanager
def torchrun(folder, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", JOB, *map(str, arguments)]
    with (
        (folder / "errors").open("w") as errors,
        subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                signal_each(family_of(process.pid), signal.SIGKILL)


def steps_begun(lines, rank):
    return [int(line.split()[2]) for line in lines if line.startswith(f"preempted {rank} ")]


SOAK = [[signal_group] * 20, [signal_all] * 20]


@pytest.mark.parametrize(
    "stops", SOAK if os.environ.get("HEADRACE_SOAK") else [[signal_group, signal_all]]
)
def test_a_preempted_job_takes_each_step_once_and_ends_as_an_unbroken_one(tmp_path, stops):
    moments = random.Random(0)
    checkpoints = hr.Checkpointer(tmp_path / "preempted/runs/gpt2")
    lines = []
    for number, stop in enumerate(stops):
        # Each rank prints a line as it starts, and one as it begins a step.
        while_starting = number % 5 == 4
        with torchrun(tmp_path) as process:
            count = 2 if while_starting else moments.randint(3, 30)
            lines += [process.stdout.readline() for _ in range(count)]
            assert lines[-1], (tmp_path / "errors").read_text()
            time.sleep(moments.uniform(0, 0.5 if while_starting else 0.05))
            stop(process.pid)
            lines += process.stdout.readlines()  # to the end of the last worker
            process.wait()
        last = steps_begun(lines, 0)[-1]
        assert checkpoints.steps()[-1] == last, (tmp_path / "errors").read_text()

    steps = last + 10
    with torchrun(tmp_path, steps) as process:
        lines += process.stdout.readlines()
        assert process.wait() == 0, (tmp_path / "errors").read_text()
    assert checkpoints.steps()[-1] == steps - 1
    for rank in range(2):
        assert steps_begun(lines, rank) == list(range(steps))
        folders = (tmp_path / "preempted", tmp_path / "unbroken")
        assert_same(*(torch.load(each / f"weights-{rank}.pt") for each in folders))
    sys.stdout.write(f"{len(stops)} stops by {stops[0].__name__}, {steps} steps\n")
