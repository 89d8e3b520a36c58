"""`local=` with `incremental=True`: which files the copy reuses in the directory."""

import itertools

import numpy as np
import pytest
from reuse import parts_of
from support import flip
from tiers import (
    stored_steps,
)

import headrace as hr

pytestmark = pytest.mark.filterwarnings("error")


FROZEN = {name: np.arange(1 << 19, dtype=np.int32) + i for i, name in enumerate("abc")}


def save_frozen(ckpt, steps):
    for step in steps:
        ckpt.save(step, {"frozen": FROZEN, "step": step})
        ckpt.wait()


@pytest.mark.parametrize("keep", [1, 3])
def test_an_incremental_copy_uploads_no_unchanged_file(s3, proxy, local, cli, keep):
    with hr.Checkpointer(s3, local=local, keep=keep, incremental=True) as ckpt:
        save_frozen(ckpt, range(3))
        before = proxy.sent
        save_frozen(ckpt, range(3, 6))
    with hr.Checkpointer(s3, local=local, keep=keep, incremental=True) as ckpt:
        assert ckpt.restore({"frozen": dict(FROZEN), "step": 0}) == 5
        save_frozen(ckpt, [6, 7])
    assert proxy.sent - before < 1 << 20
    cli("verify", s3)


def test_the_two_newest_copied_steps_share_no_file_whatever_is_skipped(tier_job, run, cli):
    tier_job("""
frozen = {"frozen": np.arange(1 << 19)}
with hr.Checkpointer(RUN, local=LOCAL, incremental=True) as ckpt:
    ckpt.save(0, frozen)
    for first in range(1, 12, 3):
        stall_copy_of(ckpt, first, frozen)
        for step in (first + 1, first + 2):
            ckpt.save(step, frozen).wait()
        end_stall()
""")
    steps = stored_steps(run)
    assert steps == [0, 1, 3, 4, 6, 7, 9, 10, 12]
    files = [set(parts_of(run / f"step-{step}").values()) for step in steps]
    assert all(older.isdisjoint(newer) for older, newer in itertools.pairwise(files))
    assert len(set().union(*files)) == 4
    cli("verify", run)


def test_damage_in_the_directory_is_not_carried_forward(run, local, cli):
    with hr.Checkpointer(run, local=local, keep=2, incremental=True) as ckpt:
        save_frozen(ckpt, range(3))
        flip(run / "step-2" / min(parts_of(run / "step-2")), -1)
        with pytest.warns(UserWarning, match="the next step gets a new copy"):
            save_frozen(ckpt, range(3, 20))
    cli("verify", run)
