"""What the tests of the local tier share. It does not import torch, so scripts start quickly."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

import headrace as hr


def state_at(step, rank=None):
    """With a `rank`, the state also has a value that differs between ranks."""
    weights = {name: np.full(70_000, step + i, np.float32) for i, name in enumerate("abcd")}
    own = {} if rank is None else {"own": np.full(300_000, 100 * step + rank, np.int64)}
    return {"model": weights, "step": step, **own}


def assert_state(state, step, rank=None):
    np.testing.assert_equal(state, state_at(step, rank))


def restored(ckpt, rank=None, **arguments):
    """Restores, checks every value, and returns the step."""
    state = state_at(-1, rank)
    step = ckpt.restore(state, **arguments)
    assert_state(state, -1 if step is None else step, rank)
    return step


def save_steps(run, local, steps, **options):
    with hr.Checkpointer(run, local=local, **options) as ckpt:
        restored(ckpt)
        for step in steps:
            ckpt.save(step, state_at(step))
            ckpt.wait()


def files_in(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def local_steps(local):
    return sorted(int(each.name[5:]) for each in Path(local).glob("*/*/step-*"))


def local_step(local, step):
    (folder,) = Path(local).glob(f"*/*/step-{step}")
    return folder


def stored_steps(run):
    return hr.Checkpointer(run, distributed=False).steps()


def until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def stall_copy_of(ckpt, step, state, **arguments):
    """Saves a step, and returns when its copy is stuck. It needs the fixture `slow_run`."""
    ckpt.wait()
    Path(os.environ["STALL"]).touch()
    ckpt.save(step, state, **arguments).wait()
    until(lambda: any(ckpt.path(step).parent.glob(".headrace/saving-*")))


def end_stall():
    Path(os.environ["STALL"]).unlink(missing_ok=True)


_libc = ctypes.CDLL(None, use_errno=True)


def own_mounts():
    """Gives this thread and its later ones mounts of their own, and says whether it could."""
    new_namespace, recursive_and_private = 0x20000, 0x44000
    return (
        _libc.unshare(new_namespace) == 0
        and _libc.mount(b"none", b"/", None, recursive_and_private, None) == 0
    )


def mount_memory(folder, size):
    assert _libc.mount(b"none", bytes(folder), b"tmpfs", 0, f"size={size}".encode()) == 0


def move_to_node(folder, node):
    """Returns the path of a node's disk, which the test sees as `folder / "disks" / node`.

    Where a process may have mounts of its own, the path is the same on every node, and the other
    disks cannot be reached at all.
    """
    disk, local, bind = folder / "disks" / node, folder / "local", 0x1000
    disk.mkdir(parents=True, exist_ok=True)
    local.mkdir(exist_ok=True)
    if not own_mounts():
        return disk
    assert _libc.mount(bytes(disk), bytes(local), None, bind, None) == 0
    mount_memory(disk.parent, 4096)
    return local
