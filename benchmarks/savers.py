"""The peers that save a PyTorch job."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.disk import CORES, fsync
from benchmarks.job import Job
from benchmarks.saver import Peer

# DCP says this on every call from a single process.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")

# Several writers fill a fast disk, but each takes a core and the GIL from training.
DCP_THREADS = max(1, CORES // 4)


def dcp_ranks(job: Job) -> dict[str, Any]:
    return {"no_dist": job.savers_group is None, "process_group": job.savers_group}


class TorchSave(Peer[Job]):
    name = "torch.save"

    def write(self, folder: Path, state: dict[str, Any]) -> Callable[[], object]:
        folder.mkdir()
        partial = folder / "state.partial"
        torch.save(state, partial)
        fsync(partial)
        partial.rename(folder / "state.pt")
        return lambda: None

    def durable(self) -> bool:
        return True


class Dcp(Peer[Job]):
    name = "DCP async_save"

    def write(self, folder: Path, state: dict[str, Any]) -> Callable[[], object]:
        saving: Any = dcp.async_save(state, checkpoint_id=folder, **dcp_ranks(self.job))
        wait: Callable[[], object] = saving.result
        return wait


class DcpStager(Peer[Job]):
    """Stages on a background thread into reused memory, which is pinned for a GPU."""

    name = "DCP with a stager"

    def __init__(self, job: Job, directory: Path) -> None:
        super().__init__(job, directory)
        on_gpu = job.batch.is_cuda
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=on_gpu,
                use_shared_memory=False,
                use_async_staging=True,
                use_non_blocking_copy=on_gpu,
            )
        )
        # In torch 2.11 the stager closes itself after one save, and fails the next. With that
        # undone it keeps its buffers, as it does in later releases.
        vars(self._stager._state_dict_stager)["close"] = lambda: None
        self._staged: Future[None] | None = None

    @staticmethod
    def writer(folder: Path) -> dcp.StorageWriter:
        return dcp.FileSystemWriter(folder, thread_count=DCP_THREADS)

    def write(self, folder: Path, state: dict[str, Any]) -> Callable[[], object]:
        writer = self.writer(folder)
        saving: Any = dcp.async_save(
            state, storage_writer=writer, async_stager=self._stager, **dcp_ranks(self.job)
        )
        self._staged = saving.staging_completion
        wait: Callable[[], object] = saving.upload_completion.result
        return wait

    def fence(self) -> AbstractContextManager[object]:
        if self._staged is not None:
            self._staged.result()
        return nullcontext()

    def close(self) -> None:
        super().close()
        self._stager.close()


class TorchCheckpointing(Peer[Job]):
    """Stages on a thread into reused shared memory, and writes from another process."""

    name = "torch-checkpointing"

    def __init__(self, job: Job, directory: Path) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(job, directory)
        # Its direct I/O writes unaligned buffers, which ext4 and XFS refuse.
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self._manager = CheckpointManager.Config(storage_config=storage).build()

    def write(self, folder: Path, state: dict[str, Any]) -> Callable[[], object]:
        saving = self._manager.save(os.fspath(folder), state)
        assert saving is not None
        return saving.result

    def fence(self) -> AbstractContextManager[object]:
        return self._manager.lock()

    def close(self) -> None:
        super().close()
        self._manager.close()
