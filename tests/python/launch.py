"""Runs a test as every rank of a job, each in a process of its own."""

import faulthandler
import inspect
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

# A server that has imported all this saves seconds for each rank.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "headrace.torch._adapter",
    ]
)
LONGEST = float(os.environ.get("HEADRACE_TEST_SECONDS", "120"))  # for one job
ENGINES = {"shared memory": {}, "Gloo": {"HEADRACE_SHM": "0"}}


def on_ranks(*sizes, backend="headrace", engines=("shared memory",), killed=(), timeout=100):
    """The test takes `rank` and `size`, and may take `folder`. Ranks in `killed` die by SIGKILL."""

    def decorate(body):
        @pytest.mark.parametrize("engine", engines)
        @pytest.mark.parametrize("size", sizes)
        def test(size, engine, tmp_path):
            name = f"{body.__module__}:{body.__name__}.body"
            launch(name, size, tmp_path, backend, ENGINES[engine], killed, timeout)

        test.body = body
        return test

    return decorate


def endpoint():
    """The present endpoint of the store. A child would get the one that its server started with."""
    return {name: os.environ[name] for name in os.environ.keys() & {"AWS_ENDPOINT_URL"}}


def launch(
    name,
    size,
    folder,
    backend="headrace",
    variables=None,
    killed=(),
    timeout=100,
    statuses=None,
    **arguments,
):
    """Each rank's standard error goes to "rank N.stderr" in `folder`."""
    store = folder / f"store-{time.monotonic_ns()}"
    settings = (
        name,
        size,
        folder,
        store,
        backend,
        endpoint() | (variables or {}),
        timeout,
        arguments,
    )
    ranks = [CONTEXT.Process(target=_be_rank, args=(rank, *settings)) for rank in range(size)]
    try:
        for process in ranks:
            process.start()
        deadline = time.monotonic() + LONGEST
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        errors = "\n".join(
            f"{each.stem}: {each.read_text()}"
            for each in sorted([*folder.glob("*.error"), *folder.glob("*.stderr")])
            if each.stat().st_size
        )
        expected = statuses or [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
        assert [process.exitcode for process in ranks] == expected, errors
    finally:
        for process in filter(lambda each: each.pid, ranks):
            process.kill()
            process.join()


def _be_rank(rank, name, size, folder, store, backend, variables, timeout, arguments):
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    with (folder / f"rank {rank}.stderr").open("w") as log:
        os.dup2(log.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stuck = (folder / f"rank {rank}, stuck.error").open("w")
    faulthandler.dump_traceback_later(0.9 * LONGEST, file=stuck)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        body = pkgutil.resolve_name(name)
        if backend:
            dist.init_process_group(
                backend, f"file://{store}", timedelta(seconds=timeout), size, rank
            )
        if "folder" in inspect.signature(body).parameters:
            arguments["folder"] = folder
        body(rank, size, **arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:  # pytest's own failures are not Exceptions
        (folder / f"rank {rank}.error").write_text(traceback.format_exc())
        sys.exit(1)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def wait_for(path):
    """Orders ranks without the group."""
    while not path.exists():
        time.sleep(0.01)
