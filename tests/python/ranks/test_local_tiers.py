"""`local=` on several nodes, each with a disk that the others cannot see."""

import contextlib
import fcntl
import os
import random
import shutil
import signal
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from launch import ENGINES, launch
from support import flip
from tiers import assert_state, local_steps, move_to_node, state_at, stored_steps, until
from torch.distributed.tensor import Shard, distribute_tensor

import headrace as hr

WHOLE = torch.arange(1200 * 500.0).reshape(1200, 500)


def job_state(step, rank, size):
    """It has values of every kind: equal on all ranks, sharded, and different on each."""
    mesh = dist.init_device_mesh("cpu", (size,))
    sharded = distribute_tensor(WHOLE + step, mesh, [Shard(0)], src_data_rank=None)
    return state_at(step, rank) | {"sharded": sharded, "notes": [f"{step} {rank}"] * 2000}


def checked_restore(ckpt, rank, size, saved_by=None):
    """Returns the step and the warnings. With another number of ranks, all take rank 0's values."""
    state = job_state(-1, rank, size)
    with warnings.catch_warnings(record=True, action="always") as caught:
        step = ckpt.restore(state, per_rank="first")
    if step is not None:
        source = rank if saved_by in {None, size} else 0
        assert torch.equal(state.pop("sharded").full_tensor(), WHOLE + step)
        assert state.pop("notes") == [f"{step} {source}"] * 2000
        assert_state(state, step, source)
    return step, "\n".join(str(each.message) for each in caught)


def on_node(rank, folder, nodes, **options):
    """`nodes` has a letter for each rank, which names its node."""
    options = {"keep": hr.Keep(last=9, every=2)} | options
    return hr.Checkpointer(folder / "run", local=move_to_node(folder, nodes[rank]), **options)


def on_rank_zero(rank, work):
    dist.barrier()
    if rank == 0:
        work()
    dist.barrier()


def train_and_die(rank, size, folder, nodes, copied, uncopied):
    """The directory's mount goes away after the `copied` steps, and the job is then killed."""
    ckpt = on_node(rank, folder, nodes)
    assert checked_restore(ckpt, rank, size) == (None, "")
    for step in copied:
        ckpt.save(step, job_state(step, rank, size), files={"config.json": "{}"})
        ckpt.wait()
    if not copied:
        ckpt.save(0, {})
        ckpt.remove(0)
    on_rank_zero(rank, lambda: (folder / "mount").rename(folder / "away"))
    for step in uncopied:
        ckpt.save(step, job_state(step, rank, size), files={f"{rank}.txt": "text"}).wait()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(rank, size, folder, nodes, step, saved_by=None, says=""):
    with on_node(rank, folder, nodes) as ckpt:
        taken, warned = checked_restore(ckpt, rank, size, saved_by)
        assert taken == step
        assert says in warned if says else not warned
        assert ckpt.steps()[-1] == step
        if not says:
            assert torch.equal(ckpt.load()["sharded"], WHOLE + step)
        ckpt.save(step + 1, job_state(step + 1, rank, size))


def resume_from_the_nodes_alone(rank, size, folder, nodes, step):
    """Another writer holds the directory, so nothing can reach it by way of a copy."""
    with on_node(rank, folder, nodes) as ckpt:
        taken, warned = checked_restore(ckpt, rank, size)
        assert (taken, stored_steps(folder / "run")) == (step, [])
        assert "another writer holds" in warned or rank != 0


def resume_without_a_tier(rank, size, folder, nodes, step):
    assert nodes
    assert checked_restore(hr.Checkpointer(folder / "run"), rank, size) == (step, "")


@pytest.fixture
def cluster(tmp_path, run):
    """Runs a function of this module, with one rank for each letter of `nodes`."""
    (tmp_path / "mount").mkdir()
    run.symlink_to(tmp_path / "mount")

    def start(body, nodes, engine="shared memory", **arguments):
        killed = range(len(nodes)) if body is train_and_die else ()
        name, variables = f"{__name__}:{body.__name__}", ENGINES[engine]
        launch(name, len(nodes), tmp_path, "gloo", variables, killed, nodes=nodes, **arguments)
        if (tmp_path / "away").exists():
            (tmp_path / "away").rename(tmp_path / "mount")

    return start


def test_two_nodes_resume_from_their_own_disks_alone(cluster, run, tmp_path):
    cluster(train_and_die, "AB", "Gloo", copied=[], uncopied=[1, 2])
    for node, rank in ("A0", "B1"):
        names = [each.name for each in (tmp_path / "disks" / node).glob("*/*/step-2/*-rank*")]
        assert names
        assert all(f"-rank{rank}" in name for name in names)
    with (run / ".headrace" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cluster(resume_from_the_nodes_alone, "AB", "Gloo", step=2)


@pytest.mark.parametrize(("before", "after"), [("AABB", "BABA"), ("AB", "CBA"), ("ABB", "BA")])
def test_nodes_come_back_in_another_order_or_number(cluster, run, tmp_path, cli, before, after):
    cluster(train_and_die, before, copied=[1], uncopied=[2, 3, 5])
    cluster(resume, after, step=5, saved_by=len(before))
    assert stored_steps(run) == [1, 2, 5, 6]
    assert local_steps(tmp_path / "disks" / "A") == [5, 6]
    cli("verify", run)


@pytest.mark.parametrize("wiped", "AB")
def test_two_nodes_resume_after_one_is_wiped(cluster, run, tmp_path, wiped):
    cluster(train_and_die, "AB", copied=[1, 2], uncopied=[3])
    shutil.rmtree(tmp_path / "disks" / wiped)
    # The other node's files are read from its own disk.
    stored = next((run / "step-2").glob(f"*-rank{int(wiped == 'A')}.safetensors"))
    flip(stored, -1)
    cluster(resume, "AB", step=2, says="step-3 had not been copied")
    assert stored_steps(run) == [1, 2, 3]
    shutil.rmtree(tmp_path / "disks")
    cluster(resume_without_a_tier, "CD", step=3)


def test_damage_on_one_node_sends_all_to_an_older_step(cluster, run, tmp_path):
    cluster(train_and_die, "AB", copied=[1], uncopied=[3, 4])
    flip(next((tmp_path / "disks" / "B").glob("*/*/step-4/state-rank1.safetensors")), -1)
    cluster(resume, "BA", step=3, says="state-rank1.safetensors is damaged")
    assert stored_steps(run) == [1, 3, 4]


def refuse_to_start(rank, size, folder, nodes):
    with pytest.raises((hr.DamageError, hr.RankError), match="not a first run"):
        checked_restore(on_node(rank, folder, nodes), rank, size)


def test_a_node_that_is_lost_before_the_first_copy_is_no_first_run(cluster):
    cluster(train_and_die, "AB", copied=[], uncopied=[1])
    cluster(refuse_to_start, "AC")


def meet_failures(rank, size, folder, nodes):
    local = move_to_node(folder, nodes[rank])
    with pytest.raises(hr.RankError, match="with a local tier"):
        hr.Checkpointer(folder / "run", local=local if rank else None).save(0, {})
    with hr.Checkpointer(folder / "run", local=local, keep=1) as ckpt:
        with pytest.raises((hr.UsageError, hr.RankError), match="different contents"):
            ckpt.save(1, {}, files={"a.txt": str(rank)}).wait()
        with pytest.raises((hr.UsageError, hr.RankError)):
            ckpt.save(1, {"value": threading.Lock() if rank else 0})
        ckpt.save(1, job_state(1, rank, size))
        ckpt.wait()
        on_rank_zero(rank, lambda: (folder / "mount").rename(folder / "away"))
        ckpt.save(3, job_state(3, rank, size))
        if rank == 1:
            ckpt.pin(3)
        for step in (4, 5):
            ckpt.save(step, job_state(step, rank, size))
        with pytest.raises(hr.Error, match="cannot copy the local checkpoints"):
            ckpt.wait()
        on_rank_zero(rank, lambda: (folder / "away").rename(folder / "mount"))


def test_ranks_fail_together_and_close_finishes_the_copy_after_an_outage(cluster, run):
    cluster(meet_failures, "AB")
    assert stored_steps(run) == [3, 5]


def wait_through_an_outage(rank, size, folder, nodes, waiting):
    with on_node(rank, folder, nodes) as ckpt:
        ckpt.save(1, job_state(1, rank, size))
        ckpt.wait()
        on_rank_zero(rank, lambda: (folder / "mount").rename(folder / "away"))
        ckpt.save(2, job_state(2, rank, size))
        with pytest.raises(hr.Error, match="cannot copy the local checkpoints"):
            ckpt.wait()
        on_rank_zero(rank, lambda: (folder / "away").rename(folder / "mount"))
        if rank in waiting:
            ckpt.wait()
        dist.barrier()
        assert stored_steps(folder / "run") == [1, 2]
        ckpt.save(3, job_state(3, rank, size))


@pytest.mark.parametrize(("waiting", "engine"), [([1], "Gloo"), ([0, 1, 2], "shared memory")])
def test_a_wait_on_any_rank_tries_a_failed_copy_again(cluster, run, waiting, engine):
    cluster(wait_through_an_outage, "ABB", engine, waiting=waiting)
    assert stored_steps(run) == [1, 2, 3]


def close_after_an_outage_and_a_death(rank, size, folder, nodes):
    ckpt = on_node(rank, folder, nodes)
    ckpt.save(1, job_state(1, rank, size))
    ckpt.wait()
    on_rank_zero(rank, lambda: (folder / "mount").rename(folder / "away"))
    ckpt.save(2, job_state(2, rank, size)).wait()
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for call in (ckpt.wait, ckpt.wait, ckpt.close):
        with pytest.raises(hr.Error, match="cannot copy the local checkpoints"):
            call()


@pytest.mark.usefixtures("cluster")
def test_close_raises_if_a_failed_copy_cannot_be_tried_again(tmp_path):
    name = f"{__name__}:close_after_an_outage_and_a_death"
    launch(name, 2, tmp_path, "gloo", killed=[1], nodes="AB")


def train_until_killed(rank, size, folder, nodes, victim, delay, least):
    ckpt = on_node(rank, folder, nodes, keep=hr.Keep(last=2, every=4))
    taken = checked_restore(ckpt, rank, size)[0]
    assert (-1 if taken is None else taken) >= least
    first = 0 if taken is None else taken + 1
    try:
        for step in range(first, 10**6):
            ckpt.save(step, job_state(step, rank, size)).wait()
            (folder / "acknowledged" / str(step)).touch()
            if step == first and rank == victim:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
    except (hr.RankError, RuntimeError):
        os.kill(os.getpid(), signal.SIGKILL)


def finish(rank, size, folder, nodes):
    with on_node(rank, folder, nodes, keep=hr.Keep(last=2, every=4)) as ckpt:
        checked_restore(ckpt, rank, size)


def test_kills_lose_no_acknowledged_save(cluster, run, tmp_path, cli):
    generator, acknowledged = random.Random(0), [-1]
    (tmp_path / "acknowledged").mkdir()
    for _ in range(60 if os.environ.get("HEADRACE_SOAK") else 3):
        nodes = generator.choice(["ABB", "BAB", "AAB"])
        victim, delay = generator.randrange(3), generator.uniform(0, 0.15)
        arguments = {"nodes": nodes, "victim": victim, "delay": delay, "least": max(acknowledged)}
        launch(f"{__name__}:train_until_killed", 3, tmp_path, "gloo", killed=range(3), **arguments)
        acknowledged = [int(each.name) for each in (tmp_path / "acknowledged").iterdir()]
    cluster(finish, "ABB")
    stored = stored_steps(run)
    assert stored == sorted(stored)
    assert stored[-1] >= max(acknowledged)
    assert set(range(0, max(acknowledged) + 1, 4)) <= set(stored)
    cli("verify", run)


def save_to_a_stalled_store(rank, size, folder, nodes, url, resumes):
    """Uploads stall until the file "go on" exists. The first job is killed before that."""
    local = move_to_node(folder, nodes[rank])
    with hr.Checkpointer(url, local=local, keep=hr.Keep(every=1)) as ckpt:
        assert checked_restore(ckpt, rank, size)[0] == (1 if resumes else None)
        for step in (2, 3) if resumes else (0, 1):
            ckpt.save(step, job_state(step, rank, size)).wait()
        dist.barrier()
        if not resumes:
            os.kill(os.getpid(), signal.SIGKILL)
        assert (ckpt.ready(), ckpt.steps(), stored_steps(url)) == (False, [0, 1, 2, 3], [])
        dist.barrier()
        warnings.showwarning = lambda message, *_: (folder / "go on").write_text(str(message))
        ckpt.save(4, job_state(4, rank, size))


def test_nodes_resume_and_wait_for_their_backlog_in_front_of_a_store(tmp_path, s3, proxy, cli):
    def stall_uploads(request):
        return "stall" if request.method == "PUT" and ".safetensors" in request.path else None

    proxy.stall, proxy.choose = 100, stall_uploads
    name, variables = f"{__name__}:save_to_a_stalled_store", {"AWS_ENDPOINT_URL": proxy.endpoint}
    launch(name, 2, tmp_path, "gloo", variables, range(2), nodes="AB", url=s3, resumes=False)
    threading.Thread(
        target=lambda: (until((tmp_path / "go on").exists), proxy.released.set()), daemon=True
    ).start()
    launch(name, 2, tmp_path, "gloo", variables, nodes="BA", url=s3, resumes=True)
    assert "the save waits" in (tmp_path / "go on").read_text()
    assert stored_steps(s3) == [0, 1, 2, 3, 4]
    cli("verify", s3)


def copy_slowly(rank, size, folder, nodes, url):
    with hr.Checkpointer(url, local=move_to_node(folder, nodes[rank]), timeout=2) as ckpt:
        dist.barrier()
        for step in (1, 2):
            ckpt.save(step, job_state(step, rank, size))
            ckpt.wait()


def test_a_copy_may_take_longer_than_the_timeout(tmp_path, s3, proxy):
    """One rank's upload is slow, and then rank 0's commit."""
    slow = ("step-1/state-rank1.safetensors", "step-1/manifest.json")
    proxy.stall = 2.5
    proxy.choose = lambda each: (
        "stall" if each.method == "PUT" and each.path.endswith(slow) else None
    )
    launch(f"{__name__}:copy_slowly", 2, tmp_path, "gloo", nodes="AB", url=s3)
    assert (proxy.faults, stored_steps(s3)) == (2, [1, 2])


def skip_a_step(rank, size, folder, nodes, url):
    """Returns a checkpointer whose copy has taken steps 1 and 3, and has skipped step 2."""
    ckpt = hr.Checkpointer(url, local=move_to_node(folder, nodes[rank]))
    ckpt.save(1, job_state(1, rank, size))
    until((folder / "stalled").exists)
    for step in (2, 3):
        ckpt.save(step, job_state(step, rank, size)).wait()
    (folder / "go on").touch()
    ckpt.wait()
    assert stored_steps(url) == [1, 3]
    dist.barrier()
    return ckpt


@pytest.fixture
def skipping(tmp_path, s3, proxy):
    """Runs a function that calls `skip_a_step`, and returns the directory's steps afterwards."""

    def stall_first_step(request):
        if request.method != "PUT" or "step-1/" not in request.path:
            return None
        (tmp_path / "stalled").touch()
        return "stall"

    proxy.stall, proxy.choose = 100, stall_first_step
    threading.Thread(
        target=lambda: (until((tmp_path / "go on").exists), proxy.released.set()), daemon=True
    ).start()

    def start(body, engine="shared memory", **arguments):
        name = f"{__name__}:{body.__name__}"
        launch(name, 2, tmp_path, "gloo", ENGINES[engine], url=s3, **arguments)
        return sorted(stored_steps(s3))

    return start


LEFT_OPEN = []


def pin_late(rank, size, folder, url, ending):
    """Only rank 1 pins, and only rank 0 waits."""
    LEFT_OPEN.append(ckpt := skip_a_step(rank, size, folder, "AB", url))
    if rank == 1:
        time.sleep(0.3)  # The other rank begins to close or exit first.
        ckpt.pin(2)
    if ending == "wait":
        on_rank_zero(rank, ckpt.wait)
        assert 2 in stored_steps(url)
    if ending != "exit":
        ckpt.close()


@pytest.mark.parametrize(
    ("ending", "engine"), [("wait", "Gloo"), ("close", "shared memory"), ("exit", "Gloo")]
)
def test_one_rank_has_a_skipped_step_copied_by_pinning_it(skipping, s3, cli, ending, engine):
    assert skipping(pin_late, engine, ending=ending) == [1, 2, 3]
    listed = cli("ls", s3, "--json")["checkpoints"]
    assert [each["step"] for each in listed if each["pinned"]] == [2]
    cli("verify", s3)


def pin_after_the_other_rank_has_died(rank, size, folder, url, nodes):
    ckpt = skip_a_step(rank, size, folder, nodes, url)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.3)
    ckpt.pin(2)
    refusal = pytest.raises(hr.RankError, match="next job on these nodes")
    with refusal if nodes == "AB" else contextlib.nullcontext():
        ckpt.close()


@pytest.mark.parametrize(("nodes", "stored"), [("AA", [1, 2, 3]), ("AB", [1, 3])])
def test_a_pin_that_needs_a_lost_rank_is_an_error(skipping, cluster, s3, nodes, stored):
    assert skipping(pin_after_the_other_rank_has_died, nodes=nodes, killed=[1]) == stored
    cluster(restore_and_close, nodes, url=s3)
    assert sorted(stored_steps(s3)) == [1, 2, 3]


def restore_and_close(rank, size, folder, nodes, url):
    with hr.Checkpointer(url, local=move_to_node(folder, nodes[rank])) as ckpt:
        assert checked_restore(ckpt, rank, size) == (3, "")
