"""Ranks restore from MinIO through a proxy, which counts what they read."""

import os
import signal
import threading

import pytest
import torch
from launch import ENGINES, launch

import headrace as hr

ELEMENTS = 5_000_000


def weight(step):
    return torch.arange(ELEMENTS, dtype=torch.int32) + step


def restores(_rank, _size, url, step):
    state = {"weight": torch.zeros(ELEMENTS, dtype=torch.int32)}
    with hr.Checkpointer(url) as checkpointer:
        assert checkpointer.restore(state) == step
    assert torch.equal(state["weight"], weight(step))


def restores_past_damage(rank, size, url):
    with pytest.warns(UserWarning, match="skipped damaged"):
        restores(rank, size, url, 1)


def loses_a_rank(rank, _size, url, folder):
    (folder / f"pid {rank}").write_text(str(os.getpid()))
    with pytest.raises(hr.RankError, match="rank 1"):
        restores(rank, 2, url, 2)


@pytest.fixture
def _saved(s3):
    with hr.Checkpointer(s3, keep=2) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {"weight": weight(step)})


@pytest.fixture(params=ENGINES)
def job(request, _saved, s3, tmp_path):
    def run_job(body, size, **arguments):
        name = f"{__name__}:{body.__name__}"
        launch(name, size, tmp_path, variables=ENGINES[request.param], url=s3, **arguments)

    return run_job


def test_replicas_fetch_each_byte_once(job, proxy):
    proxy.requests.clear()
    job(restores, 4, step=2)
    assert 1 <= proxy.received / weight(2).nbytes < 1.05


def test_damage_sends_all_ranks_back(job, objects):
    key = max(objects.list("step-2").collect(), key=lambda each: each["size"])["path"]
    content = bytearray(objects.get(key).bytes())
    content[-1] ^= 1
    objects.put(key, bytes(content))
    job(restores_past_damage, 3)


def test_a_rank_that_dies_while_it_reads_is_named(job, proxy, tmp_path):
    once = threading.Lock()

    def kill_rank_1(request):
        _, _, last_byte = request.headers.get("range", "0-0").partition("-")
        if int(last_byte) > 2 * ELEMENTS and once.acquire(blocking=False):
            os.kill(int((tmp_path / "pid 1").read_text()), signal.SIGKILL)

    proxy.choose = kill_rank_1
    job(loses_a_rank, 2, killed=[1])
