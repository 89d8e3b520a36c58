"""These tests run where Paddle is installed and PyTorch is not: see `make test`."""

import os

import paddle
import pytest
from ranks import Ranks, start_server

import headrace as hr
from benchmarks.s3.environment import confine_clients

os.environ.setdefault("HEADRACE_CHECK", "1")
confine_clients()
start_server()


@pytest.fixture(autouse=True)
def _seeded():
    paddle.seed(0)


@pytest.fixture
def ckpt(tmp_path):
    with hr.Checkpointer(tmp_path / "run") as checkpointer:
        yield checkpointer


@pytest.fixture(scope="session")
def _pair():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture
def pair(_pair):
    """Two ranks under Paddle's variables, which the tests share until one fails."""
    _pair.start_if_stopped()
    return _pair
