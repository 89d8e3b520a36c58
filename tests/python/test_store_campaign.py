"""Kills, faults of the network and racing writers, on MinIO. `make soak` runs it at full length."""

import ctypes
import json
import os
import random
import signal
import time

import pytest
import store_campaign as jobs
from launch import CONTEXT, endpoint

import headrace as hr
from benchmarks.s3.proxy import at_random

SOAK = bool(os.environ.get("HEADRACE_SOAK"))
# The elements of a weight that takes one request, and of one that is uploaded in parts.
SMALL, LARGE = 50_000, 4_500_000


@pytest.fixture
def start():
    started = []

    def start_job(job, *arguments):
        started.append(CONTEXT.Process(target=job, args=arguments))
        started[-1].start()
        return started[-1]

    yield start_job
    for process in started:
        process.kill()
        process.join()


@pytest.fixture
def progress():
    return CONTEXT.RawValue(jobs.Progress, -1)


def wait_until(is_done, *processes):
    deadline = time.monotonic() + 300
    while not is_done():
        assert all(each.is_alive() for each in processes), (
            "the job has failed; see its standard error"
        )
        assert time.monotonic() < deadline
        time.sleep(0.001)


def join(process):
    process.join(300)
    assert process.exitcode == 0, "the job has failed; see its standard error"


def finish(start, url, proxy, objects, elements, progress):
    """Checks that one more save works, and leaves no object but its own and the run's two.

    An upload that was held up until its step had been deleted may stay too.
    """
    proxy.choose = lambda _: None
    proxy.drain()
    join(start(jobs.finish, url, endpoint(), elements, progress))
    keys = {each["path"] for each in objects.list().collect()}
    keys -= {".headrace/head", ".headrace/lease"}
    late = [each for each in proxy.requests if each.fault in {"late request", "stall"}]
    paths = {each.path.partition("?")[0] for each in late}
    retired = json.loads(bytes(objects.get(".headrace/head").bytes()))["retired"]
    keys -= {
        key
        for key in keys
        if key.partition("/")[0] in retired and url.removeprefix("s3:/") + f"/{key}" in paths
    }
    [folder] = {key.partition("/")[0] for key in keys}
    assert folder.partition(".")[0] == f"step-{progress.acknowledged}"


@pytest.mark.parametrize(
    ("ranks", "elements", "kills"), [(1, SMALL, 100), (1, LARGE, 50), (2, SMALL, 50)]
)
def test_kills_lose_no_acknowledged_save(
    s3, proxy, objects, start, progress, tmp_path, ranks, elements, kills
):
    generator = random.Random(ranks * elements)
    kills = kills if SOAK else kills // 12
    for index in range(kills):
        fatal = len(proxy.requests) + generator.randrange(80 * ranks)
        # That request may have arrived, may never arrive, or arrives while the next job runs.
        fault = generator.choice([None, "lost request", "stall"])
        proxy.stall = generator.uniform(0.05, 0.4)
        proxy.choose = lambda _, n=fatal, fault=fault: fault if len(proxy.requests) == n else None
        meeting = tmp_path / f"store-{index}"
        job = [
            start(
                jobs.train_as_rank, rank, ranks, meeting, s3, endpoint(), elements, progress, 1000
            )
            for rank in range(ranks)
        ]
        wait_until(lambda n=fatal: len(proxy.requests) > n, *job)
        if index == kills - 1:
            wait_until(lambda: progress.acknowledged >= 0, *job)
        for process in job:
            process.kill()
        for process in job:
            process.join()
            assert process.exitcode == -signal.SIGKILL
    assert progress.errors == 0, "a dead writer kept the next one out"
    finish(start, s3, proxy, objects, elements, progress)
    print(f"{kills} kills, {progress.restores} restores, {progress.acknowledged + 1} steps")


@pytest.mark.parametrize("elements", [SMALL, LARGE])
def test_faults_lose_no_acknowledged_save(s3, proxy, objects, start, progress, elements):
    proxy.choose, proxy.stall = at_random(elements, 0.1), 0.4
    variables = endpoint() | {"HEADRACE_STORE_TIMEOUT": "0.3"}
    job = start(jobs.train, s3, variables, elements, progress, 2)
    faults = 100 if SOAK else 15
    wait_until(lambda: proxy.faults >= faults and progress.acknowledged > 0, job)
    progress.should_stop = True
    join(job)
    finish(start, s3, proxy, objects, elements, progress)
    print(
        f"{proxy.faults} faults, {progress.errors} errors, {progress.restores} restores, "
        f"{progress.acknowledged + 1} steps"
    )


@pytest.mark.parametrize("fault", ["lost reply", "cut body"])
def test_one_fault_in_a_deletion_is_no_error(s3, proxy, fault):
    faults = iter([fault])
    proxy.choose = lambda request: next(faults, None) if "?delete" in request.path else None
    with hr.Checkpointer(s3, keep=1) as checkpointer:
        for step in range(2):
            checkpointer.save(step, jobs.state_at(step, 1))
    assert (proxy.faults, checkpointer.steps()) == (1, [1])


@pytest.mark.parametrize("rate", [0, 0.05], ids=["no faults", "faults"])
def test_racing_writers_never_both_commit(s3, proxy, objects, start, progress, rate):
    rounds = 100 if SOAK else 5
    proxy.choose, proxy.stall = at_random(0, rate), 0.1
    barrier, committed = CONTEXT.Barrier(2), CONTEXT.RawArray(ctypes.c_bool, 2 * rounds)
    variables = endpoint() | {"HEADRACE_STORE_TIMEOUT": "10"}
    writers = [start(jobs.race, s3, variables, i, rounds, barrier, committed) for i in range(2)]
    for writer in writers:
        join(writer)
    assert sum(committed) > (0 if rate else rounds - 1)
    finish(start, s3, proxy, objects, 1000, progress)
    wins = f"{sum(committed[::2])} and {sum(committed[1::2])} wins"
    print(f"{rounds} races, {proxy.faults} faults, {wins}")
