"""Runs a real MinIO, which is installed from conda-forge at its first use."""

import contextlib
import fcntl
import http.client
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.s3.environment import confine_clients

BUCKET = "runs"
_PREFIX = Path(__file__).parents[2] / "build" / "minio"


def program() -> Path:
    """Returns the `minio` on the path, or else the one in build/, which it installs if need be."""
    if found := shutil.which("minio"):
        return Path(found)
    installed = _PREFIX / "bin" / "minio"
    _PREFIX.parent.mkdir(exist_ok=True)
    with _PREFIX.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists():
            if not shutil.which("micromamba"):
                raise RuntimeError(
                    "The tests and benchmarks of object storage need MinIO's server. Put `minio` "
                    "on the path, or `micromamba`, which then installs it from conda-forge."
                )
            shutil.rmtree(_PREFIX, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(_PREFIX)]
            source = ["--override-channels", "--channel", "conda-forge", "minio-server"]
            subprocess.run(create + source, check=True)
    return installed


@contextlib.contextmanager
def minio(parent: Path | None = None, *, yields: bool = False) -> Iterator[subprocess.Popen[bytes]]:
    """Serves the empty bucket `BUCKET` at the endpoint of `confine_clients`, and with its keys.

    The data lie in a temporary folder under `parent`. The server dies with this thread. If it
    `yields`, it runs only on idle cores, and so takes as little from a client as it can.
    """
    port = confine_clients().getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="minio-", dir=parent) as folder:
        data, log = Path(folder, "data"), Path(folder, "log")
        (data / BUCKET).mkdir(parents=True)  # MinIO takes each folder of its drive for a bucket.
        tied = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
        idle = ["chrt", "--idle", "0"] if yields else []
        command = [*tied, *idle, str(program()), "server", str(data), f"--address=127.0.0.1:{port}"]
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            # The console would listen on every interface, and the other two would call its makers.
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            # Deleted objects would otherwise fill the disk for five minutes.
            "MINIO_API_DELETE_CLEANUP_INTERVAL": "1s",
        }
        with log.open("w") as output:
            server = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"MinIO did not start. It printed:\n{log.read_text()}")
                time.sleep(0.05)
            yield server
        finally:
            server.kill()
            server.wait()


def _is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as server:
        try:
            server.request("GET", "/minio/health/cluster")
            return server.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False
