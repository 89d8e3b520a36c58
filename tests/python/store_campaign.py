"""The jobs of test_store_campaign.py. They save NumPy arrays, and report in shared memory."""

import contextlib
import ctypes
import errno
import os
import signal
import warnings

import numpy as np
import torch.distributed as dist

import headrace as hr


class Progress(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64) for name in ("acknowledged", "restores", "errors", "should_stop")
    ]


def state_at(step, elements, writer=0):
    """Every word depends on the step and the writer, so a mixture of two saves shows."""
    mark = 2 * (step + 2) + writer
    return {
        "model": {"weight": np.arange(elements, dtype=np.uint32) + np.uint32(mark)},
        "optim": {"moment": np.full(20_000, mark, np.float32), "step": step, "writer": writer},
    }


def resume(checkpointer, elements, owed):
    """Restores, checks that the result is exact and no older than `owed`, and gives its step."""
    state = state_at(-1, elements)
    step = checkpointer.restore(state)
    step = -1 if step is None else step
    assert step >= owed, f"step {owed} was acknowledged, but step {step} came back"
    np.testing.assert_equal(state, state_at(step, elements, state["optim"]["writer"]))
    return step, state["optim"]["writer"]


def begin(variables):
    os.environ.update(variables)
    warnings.filterwarnings("error", ".*damaged.*")


def train(url, variables, elements, progress, saves_per_job):
    """Resumes and saves until it is told to stop. It goes on after any error of the store."""
    begin(variables)
    while not progress.should_stop:
        checkpointer = hr.Checkpointer(url, keep=1)
        with _counting_errors(progress):
            last, _ = resume(checkpointer, elements, progress.acknowledged)
            progress.restores += 1
            for step in range(last + 1, last + 1 + saves_per_job):
                with _counting_errors(progress):
                    checkpointer.save(step, state_at(step, elements)).wait()
                    progress.acknowledged = step
        with _counting_errors(progress):
            checkpointer.close()


@contextlib.contextmanager
def _counting_errors(progress):
    try:
        yield
    except hr.StorageError:
        progress.errors += 1


def train_as_rank(rank, ranks, meeting, *arguments):
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("headrace", f"file://{meeting}", rank=rank, world_size=ranks)
    try:
        train(*arguments)
    except hr.RankError:  # The other rank was killed first.
        signal.alarm(60)
        signal.pause()


def finish(url, variables, elements, progress):
    """Resumes and saves once, where nothing may fail."""
    begin(variables)
    with hr.Checkpointer(url, keep=1) as checkpointer:
        step = resume(checkpointer, elements, progress.acknowledged)[0] + 1
        checkpointer.save(step, state_at(step, elements))
    progress.acknowledged = step


def race(url, variables, writer, rounds, barrier, committed):
    """In each round both writers resume from one step, and save the next at the same moment."""
    begin(variables)
    owed, winner = -1, None
    try:
        for index in range(rounds + 1):
            checkpointer, step, found = _resumed(url, owed)
            assert winner in {None, found}, "the other writer has replaced an acknowledged step"
            barrier.wait()
            if index == rounds:
                return
            try:
                with checkpointer:
                    checkpointer.save(step + 1, state_at(step + 1, 1000, writer)).wait()
                    committed[2 * index + writer] = True
            except (hr.StorageError, hr.UsageError):
                pass
            barrier.wait()
            outcomes = committed[2 * index : 2 * index + 2]
            assert not all(outcomes), f"both writers committed step {step + 1}"
            owed, winner = (step + 1, outcomes.index(True)) if any(outcomes) else (step, None)
    except BaseException:
        barrier.abort()
        raise


def _resumed(url, owed):
    while True:
        try:
            checkpointer = hr.Checkpointer(url, keep=1)
            return checkpointer, *resume(checkpointer, 1000, owed)
        except hr.StorageError as error:
            if error.errno != errno.EREMOTEIO:
                raise
