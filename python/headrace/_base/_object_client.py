"""Makes the requests of the C++ `ObjectClient` with obstore, which signs and retries them."""

import atexit
import contextlib
import errno
import functools
import hashlib
import os
import re
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import UsageError

_INSTALL = "run `pip install 'headrace[cloud]'`"

try:
    import obstore
    from obstore import exceptions
except ImportError:
    raise UsageError(f"URLs of object stores need the package obstore; {_INSTALL}") from None

# The members of the C++ `ObjectInfo`.
_Info = tuple[int, int, str, str, bool]

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "HEADRACE_STORE_TIMEOUT")
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS")
_DEFAULT_TIMEOUT = 120.0
_THREAD_COUNT = "TOKIO_WORKER_THREADS"
_MOST_THREADS = 16
# A file of up to this size is copied and sent in one request. An upload in parts takes three.
_MOST_JOINED_BYTES = 2 << 20
# Finds the run in the key of a step's file.
_RUN_OF_KEY = re.compile(r"(.*/|)(?:step|checkpoint)-\d[^/]*/", re.DOTALL)

_clients: dict[str, "Client"] = {}
_requesting_process: int | None = None
_started = threading.Event()


class Client:
    """The client of one bucket, with the settings that the environment had when it was made."""

    def __init__(self, bucket: str) -> None:
        self.settings = _settings()
        self._bucket = bucket
        self._store = _store_of(bucket, self.settings)

    def get(self, key: str, offset: int, count: int) -> tuple[_Info, Any] | None:
        options: Any = {"range": (offset, offset + count)} if count else {"head": True}
        try:
            result = obstore.get(self._store, key, options=options)
            info = _info_of(
                result.meta, is_ours=self._mark(key).items() <= result.attributes.items()
            )
            return info, result.bytes() if count else b""
        except FileNotFoundError as error:
            if _lacks_bucket(error):
                raise
            return None
        except exceptions.GenericError as error:
            if not count or "416 Range Not Satisfiable" not in str(error):
                raise
        return self.get(key, 0, 0)  # The object ends before the offset, as an empty one does.

    def list(self, prefix: str) -> tuple[dict[str, _Info], list[str]]:
        found = obstore.list_with_delimiter(self._store, prefix or None)
        start = len(prefix) + bool(prefix)
        # Some tools mark a folder with an empty object of its own name.
        files = {
            name: _info_of(each) for each in found["objects"] if (name := each["path"][start:])
        }
        return files, [name for each in found["common_prefixes"] if (name := each[start:])]

    def put(self, key: str, content: bytes, version: str | None) -> _Info:
        mode: Any = "overwrite" if version is None else "create"
        if version:
            e_tag, generation = version.split("\n")
            mode = {"e_tag": e_tag, "version": generation} if generation else {"e_tag": e_tag}
        result = obstore.put(
            self._store, key, content, mode=mode, attributes=self._mark(key), use_multipart=False
        )
        return _info_of_written(result, len(content))

    def upload(self, key: str, size: int, part_size: int, next_piece: Callable[[], Any]) -> _Info:
        def pieces() -> Any:
            # No variable may keep a piece, since its memory is needed for the next.
            while (waiting := [next_piece()])[0] is not None:
                yield waiting.pop()

        in_parts = size > _MOST_JOINED_BYTES
        result = obstore.put(
            self._store,
            key,
            pieces() if in_parts else b"".join(map(bytes, pieces())),
            attributes=self._mark(key),
            use_multipart=in_parts,
            chunk_size=part_size,
        )
        return _info_of_written(result, size)

    def copy(self, source: str, target: str) -> bool:
        try:
            obstore.copy(self._store, source, target)
        except FileNotFoundError:
            return False
        return True

    def remove(self, keys: Any, tries: int = 3) -> None:
        try:
            obstore.delete(self._store, keys)
        except exceptions.GenericError as error:
            # obstore does not repeat a POST whose reply is lost, but this one is safe to repeat.
            if tries == 1 or "status code" in str(error):
                raise
            self.remove(keys, tries - 1)
        except FileNotFoundError:  # GCS and Azure report a missing key, and stop there.
            for key in keys if len(keys) > 1 else ():
                self.remove([key])

    def _mark(self, key: str) -> dict[str, str]:
        """Returns the metadata that tells our objects from a user's under the same names.

        A copy on the server keeps the metadata, so it names the run that the object was made for.
        """
        run = found[1] if (found := _RUN_OF_KEY.match(key)) else ""
        return {"headrace": hashlib.sha256(f"{self._bucket}/{run}".encode()).hexdigest()[:16]}


class InterruptibleClient:
    """Makes a `Client`'s requests on other threads, since obstore lets no signal end a wait."""

    def __init__(self, client: Client, is_abandoned: Callable[[], bool]) -> None:
        self._client = client
        self._is_abandoned = is_abandoned

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, getattr(self._client, name))

    def _call(self, request: Callable[..., Any], *arguments: Any) -> Any:
        reply: Future[Any] = Future()

        def run() -> None:
            try:
                reply.set_result(request(*arguments))
            except BaseException as error:
                reply.set_exception(error)

        try:
            threading.Thread(target=run, name="store request", daemon=True).start()
        except RuntimeError:  # Python starts no thread during its exit.
            run()
        while not wait([reply], timeout=0.05).done:
            if self._is_abandoned():
                raise InterruptedError
        return reply.result()


def connect(bucket: str) -> None:
    """Makes this process use the environment's current settings for a bucket."""
    if bucket not in _clients or _clients[bucket].settings != _settings():
        try:
            _clients[bucket] = Client(bucket)
        except Exception as error:
            raise UsageError(f"cannot make a client for {bucket}: {explain(error)[1]}") from None


def client_of(bucket: str) -> Client:
    """Returns the client for a request."""
    global _requesting_process  # noqa: PLW0603
    if _requesting_process not in {None, os.getpid()}:
        raise UsageError(
            "this process was forked from one that had used an object store, and the client's "
            'threads do not survive that; start it with the "spawn" method'
        )
    if _requesting_process is None:
        _requesting_process = os.getpid()
        _start_obstores_threads()
    _started.wait()
    if bucket not in _clients:
        connect(bucket)
    return _clients[bucket]


def explain(error: Exception) -> tuple[int, str]:
    """Returns the `ObjectClient`'s code for a failure, and a description that holds no secret."""
    words = str(error).partition("\n\nDebug source")[0]
    # The body of a reply may repeat the request's keys, so only its code and message are kept.
    said = re.findall(r"<(?:Code|Message)>([^<\n]*)", words)
    status = re.search(r"status code: (\d{3}[\w ]*)", words)
    if status:
        words = ": ".join([f"the server answered {status[1]}", *said[:2]])
    elif causes := re.findall(r'(?:message|error): "([^"]+)"', str(error)):
        words += f" ({causes[-1]})"
    words = re.sub(r"(?<=://)[^/\s]*@|\?[^\s)]*|<.*", "", words, flags=re.DOTALL)
    for settings in [_settings(), *(each.settings for each in list(_clients.values()))]:
        for name, value in settings.items():
            if _SECRET_NAME.search(name) and len(value) >= 8:
                words = re.sub(rf"(?<![\w/.]){re.escape(value)}(?![\w/.])", f"${name}", words)

    code = status[1][:3] if status else ""
    if _lacks_bucket(error):
        return errno.ENODEV, "the bucket does not exist; create it, or correct its name"
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return errno.EEXIST, words
    if code in {"401", "403"} or isinstance(
        error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
    ):
        return errno.EACCES, f"{words}; check the credentials, and their rights to this prefix"
    if re.search(r"/latest/api/token|computeMetadata|/metadata/identity", str(error)):
        return errno.EACCES, "no credentials were found in variables, files or this machine's role"
    if "redirect" in words.lower():
        words += "; set AWS_REGION to the bucket's region"
    return errno.EREMOTEIO, words.encode(errors="backslashreplace").decode()


@atexit.register
def _let_ctrl_c_end_the_exit() -> None:
    """Runs before the exit's waits, which an outage can draw out to many minutes."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _native.end_at_second_interrupt()


def _start_obstores_threads() -> None:
    """Starts them as our own background threads are started: at a low priority, and a core short.

    obstore starts them at its first request, and they inherit the priority of that thread.
    """

    def start() -> None:
        with contextlib.suppress(OSError):  # The priority is only a hint.
            os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getpid()) + 1)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        obstore.list_with_delimiter(obstore.store.MemoryStore())

    is_chosen = _THREAD_COUNT in os.environ
    try:
        count = min(max(len(os.sched_getaffinity(0)) - 1, 1), _MOST_THREADS)
        os.environ.setdefault(_THREAD_COUNT, str(count))
        with contextlib.suppress(RuntimeError):  # Python starts no thread during its exit.
            (thread := threading.Thread(target=start)).start()
            thread.join()
    finally:
        _started.set()
        if not is_chosen:
            os.environ.pop(_THREAD_COUNT, None)


def _lacks_bucket(error: Exception) -> bool:
    return bool(re.search("<Code>(NoSuchBucket|ContainerNotFound)<", str(error)))


def _info_of(meta: Any, *, is_ours: bool = False) -> _Info:
    e_tag = meta["e_tag"] or ""
    version = f"{e_tag}\n{meta['version'] or ''}"
    return meta["size"], int(meta["last_modified"].timestamp()), e_tag.strip('"'), version, is_ours


def _info_of_written(result: Any, size: int) -> _Info:
    now = datetime.now(UTC)
    return _info_of({**result, "size": size, "last_modified": now}, is_ours=True)


def _settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}


def _store_of(bucket: str, settings: dict[str, str]) -> Any:
    text = settings.get("HEADRACE_STORE_TIMEOUT") or _DEFAULT_TIMEOUT
    try:
        timeout = timedelta(seconds=float(text))
    except (ValueError, OverflowError):
        timeout = timedelta()
    if timeout <= timedelta():
        raise UsageError(f"HEADRACE_STORE_TIMEOUT must be a number of seconds, not {text!r}")
    options: dict[str, Any] = _s3_options(settings) if bucket.startswith("s3:") else {}
    # By default a whole request has 30 seconds, which is too few for a large part.
    client_options: Any = {"timeout": 30 * timeout, "read_timeout": timeout}
    endpoints = [
        v for k, v in (settings | options).items() if re.search("(?i)endpoint|base_url", k)
    ]
    if any(each.startswith("http://") for each in endpoints):
        client_options["allow_http"] = True
    elif bucket.startswith("s3:") and "AWS_UNSIGNED_PAYLOAD" not in settings:
        # TLS protects the bytes, and hashing them for the signature takes a core for each GB/s.
        options["unsigned_payload"] = True
    retries: Any = {"retry_timeout": 2 * timeout}
    retries["backoff"] = {"init_backoff": timeout / 1200, "max_backoff": timeout / 8, "base": 3}
    return obstore.store.from_url(
        bucket, client_options=client_options, retry_config=retries, **options
    )


def _s3_options(settings: dict[str, str]) -> dict[str, Any]:
    """Returns what AWS's own files say, since obstore reads only variables."""
    files = [
        settings.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        settings.get("AWS_CONFIG_FILE", "~/.aws/config"),
    ]
    if "AWS_PROFILE" not in settings and not any(Path(f).expanduser().is_file() for f in files):
        return {}
    try:
        import botocore.session
    except ImportError:
        raise UsageError(f"AWS's profiles need the package botocore; {_INSTALL}") from None

    session = botocore.session.Session()
    profile = session.get_scoped_config()
    options: dict[str, Any] = {}
    if "region" in profile and not settings.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
        options["region"] = profile["region"]
    if "endpoint_url" in profile and not any(k.startswith("AWS_ENDPOINT") for k in settings):
        options["endpoint"] = profile["endpoint_url"]

    def credentials() -> dict[str, Any]:
        if (found := session.get_credentials()) is None:
            raise UsageError("no credentials were found in variables, files or this machine's role")
        key, secret, token, *_ = found.get_frozen_credentials()
        # botocore renews what expires within ten minutes, and obstore asks five minutes early.
        end = datetime.now(UTC) + timedelta(minutes=9)
        return {
            "access_key_id": key,
            "secret_access_key": secret,
            "token": token,
            "expires_at": end,
        }

    if not settings.keys() & {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}:
        options["credential_provider"] = credentials
    return options
