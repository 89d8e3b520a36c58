import json
import os
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest
import torch
from capturing import use_host_graphs
from hypothesis import HealthCheck, settings

import headrace as hr
from benchmarks.s3 import server
from benchmarks.s3.environment import confine_clients
from benchmarks.s3.proxy import Proxy
from headrace.torch._capture import _function, _inductor

os.environ.setdefault("HEADRACE_CHECK", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
confine_clients()

# Sums then round alike here and in children, and no idle thread spins on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

PRELUDE = (
    "import os, signal, sys, time\nimport numpy as np\nimport headrace as hr\nRUN = sys.argv[1]\n"
)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def ckpt(run):
    with hr.Checkpointer(run) as checkpointer:
        yield checkpointer


@pytest.fixture(scope="session")
def _minio(tmp_path_factory):
    with server.minio(tmp_path_factory.getbasetemp()):
        yield


@pytest.fixture
def s3(_minio):
    """The URL of an empty prefix on MinIO. Every process of the session has its keys."""
    return f"s3://{server.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def objects(s3):
    """A plain client of the objects under `s3`."""
    from obstore.store import from_url

    return from_url(s3)


@pytest.fixture
def proxy(objects, monkeypatch):  # noqa: ARG001
    """Clients that are made from now on reach MinIO through this proxy, but `objects` does not."""
    with Proxy() as started:
        monkeypatch.setenv("AWS_ENDPOINT_URL", started.endpoint)
        yield started


@pytest.fixture
def cli(capsys):
    """Checks the exit code, and gives all that was printed."""
    from headrace.cli import main  # an offline GPU machine may lack what it imports

    def call(*words, status=0):
        got = main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert got == status, out + err
        return json.loads(out) if "--json" in words else out + err

    return call


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def _slow_streams(monkeypatch):
    """Streams made from now on lag, so that a missing guard or order shows."""
    monkeypatch.setenv("HEADRACE_REORDER", "7")


@pytest.fixture(params=["host", "fixed addresses"])
def device(request, monkeypatch):
    """Runs a test of a capture on the host's path, and on a GPU's path with host tensors."""
    if request.param != "host":
        use_host_graphs(monkeypatch)
    return "cpu"


@pytest.fixture
def real_device():
    return "cpu"


@pytest.fixture
def trials(monkeypatch):
    """Gives a list with an item for each recorded call."""
    made, trial = [], _function.Trial
    monkeypatch.setattr(_function, "Trial", lambda *args: made.append(1) or trial(*args))
    return made


@pytest.fixture
def replays(monkeypatch):
    """Gives a list with the tape of each replay that has run in place of Inductor's code."""
    tapes, call = [], _inductor._Replay.__call__

    def noting(self, inputs):
        if (outputs := call(self, inputs)) is not None:
            tapes.append(self.replayer.tape)
        return outputs

    monkeypatch.setattr(_inductor._Replay, "__call__", noting)
    return tapes


@pytest.fixture
def stalling(tmp_path):
    """The variables of a process whose syncs wait for as long as the file $STALL exists."""
    library = tmp_path / "stall.so"
    source = Path(__file__).with_name("stall_fsync.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library), "STALL": str(tmp_path / "gate")}


@pytest.fixture
def slow_run(stalling, run):
    """Like `stalling`, but only the files of a step that is being built in `run` wait."""
    return stalling | {"STALL_UNDER": str(run / ".headrace" / "saving")}


@pytest.fixture
def local(run):
    return run.with_name("run-disk")


@pytest.fixture
def tier_job(script, slow_run):
    """Runs a script that has the names of tiers.py, and `local` as LOCAL."""
    start = 'from tiers import *\nLOCAL = RUN + "-disk"\n'
    return lambda code, status=0: script(start + code, status=status, **slow_run)


@pytest.fixture
def spawn(run, tmp_path):
    """Starts a script in a process of its own, with the run's folder as RUN."""
    started = []

    def start(code, *arguments, **variables):
        script = tmp_path / f"script{len(started)}.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        command = [sys.executable, "-u", script, run, *map(str, arguments)]
        paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def script(spawn):
    """Runs a script to its end, checks its exit status, and gives all that it printed."""

    def run_script(code, *arguments, status=0, **variables):
        process = spawn(code, *arguments, **variables)
        out, err = process.communicate(timeout=200)
        assert process.returncode == status, err
        return out + err

    return run_script
