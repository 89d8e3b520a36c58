"""The savers of a PyTorch job to MinIO, and bare transfers with obstore.

Make them only while `minio` runs, which gives every client its keys and its endpoint.
"""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import obstore
import torch.distributed.checkpoint as dcp
from obstore.store import S3Store
from s3torchconnector import S3ClientConfig
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from benchmarks.disk import MIB
from benchmarks.s3.environment import REGION
from benchmarks.s3.server import BUCKET
from benchmarks.savers import DcpStager

_BY_PATH = S3ClientConfig(force_path_style=True)


def url_of(folder: Path) -> str:
    """Returns the place in the bucket that stands for a local folder."""
    return f"s3://{BUCKET}{folder.absolute()}"


def delete(folder: Path) -> None:
    store = S3Store.from_url(url_of(folder))
    store.delete([each["path"] for each in store.list().collect()])


def _fsspec_options() -> dict[str, Any]:
    names = {
        "endpoint_url": "AWS_ENDPOINT_URL",
        "key": "AWS_ACCESS_KEY_ID",
        "secret": "AWS_SECRET_ACCESS_KEY",
    }
    return {option: os.environ[variable] for option, variable in names.items()}


class DcpInBucket(DcpStager):
    @staticmethod
    def reader(folder: Path) -> dcp.StorageReader:
        raise NotImplementedError

    def sync(self, wait: Callable[[], object], folder: Path) -> None:  # noqa: ARG002
        wait()

    def delete(self, folder: Path) -> None:
        delete(folder)


class DcpConnector(DcpInBucket):
    name = "DCP on s3torchconnector"

    @staticmethod
    def writer(folder: Path) -> dcp.StorageWriter:
        return S3StorageWriter(REGION, url_of(folder), s3client_config=_BY_PATH)

    @staticmethod
    def reader(folder: Path) -> dcp.StorageReader:
        return S3StorageReader(REGION, url_of(folder), s3client_config=_BY_PATH)


class DcpS3fs(DcpInBucket):
    name = "DCP on s3fs"

    @staticmethod
    def writer(folder: Path) -> dcp.StorageWriter:
        return FsspecWriter(url_of(folder), sync_files=False, **_fsspec_options())

    @staticmethod
    def reader(folder: Path) -> dcp.StorageReader:
        return FsspecReader(url_of(folder), **_fsspec_options())


PEERS = (DcpConnector, DcpS3fs)

# Requests in flight, and the size of each. A baseline is the best of these.
PATTERNS = [(12, 8 * MIB), (6, 32 * MIB)]


def random_bytes(count: int) -> memoryview:
    pages = mmap.mmap(-1, count + -count % mmap.PAGESIZE, mmap.MAP_PRIVATE)
    np.random.default_rng(0).random(out=np.frombuffer(pages, np.float64))
    return memoryview(pages)


def bare_put(folder: Path, data: memoryview, requests: int, size: int) -> None:
    parts = (data[at : at + size] for at in range(0, len(data), size))
    store = S3Store.from_url(url_of(folder))
    obstore.put(store, "bare", parts, chunk_size=size, max_concurrency=requests)


def bare_get(folder: Path, requests: int, size: int) -> None:
    """Fetches every object in ranges, and drops the bytes."""
    store = S3Store.from_url(url_of(folder))
    ranges = [
        (each["path"], at) for each in store.list().collect() for at in range(0, each["size"], size)
    ]

    def fetch(key: str, at: int) -> int:
        return len(store.get_range(key, start=at, length=size))

    with ThreadPoolExecutor(requests) as pool:
        list(pool.map(fetch, *zip(*ranges, strict=True)))
