import collections
import errno
import json
import signal
import threading
import time
from typing import NamedTuple

import numpy as np
import pytest
import torch.distributed as dist
from launch import on_ranks
from support import HAS_GUARDS, Job, network
from torch.optim.optimizer import _global_optimizer_pre_hooks

import headrace as hr


class Slice(NamedTuple):
    rank: str
    track: str
    begin: int
    end: int
    args: dict


def read(path):
    """The slices by their names, once those of each track are seen to nest or be apart."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    open_ends = collections.defaultdict(list)
    slices = collections.defaultdict(list)
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        begin, end = event["ts"], event["ts"] + event["dur"]
        ends = open_ends[event["tid"]]
        while ends and ends[-1] <= begin:
            ends.pop()
        assert not ends or end <= ends[-1], event
        ends.append(end)
        rank, track = names[event["pid"], None], names[event["pid"], event["tid"]]
        slices[event["name"]].append(Slice(rank, track, begin, end, event.get("args", {})))
    return dict(slices)


def encloses(outer, inner):
    return outer.track == inner.track and outer.begin <= inner.begin <= inner.end <= outer.end


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def test_a_training_run_shows_its_steps_beside_the_stages_of_checkpoints(path, run):
    job = Job().train()
    with hr.trace(path) as trace, hr.Checkpointer(run, keep=1) as ckpt:
        for step in range(2):
            with trace.span("step"):
                job.train()
            ckpt.save(step, job.state)
        ckpt.restore(job.state)

    slices = read(path)
    for track, names in {
        "main": ["step", "AdamW.step", "walk the state", "save", "restore", "plan"]
        + ["read", "check and place"]  # The caller reads a small state itself.
        + ([] if HAS_GUARDS else ["snapshot"]),
        # Without write guards, the caller copies a small state itself.
        "checkpoint copier": ["snapshot"] if HAS_GUARDS else [],
        "checkpoint writer": ["open files", "write"],
        "checkpoint committer": ["sync", "commit", "retention", "delete old files"],
    }.items():
        for name in names:
            assert any(track in each.track for each in slices[name]), name
    assert all(map(encloses, slices["step"], slices["AdamW.step"]))
    moved = {
        n: sum(each.args["bytes"] for each in slices[n]) for n in ("snapshot", "write", "read")
    }
    assert moved["snapshot"] == moved["write"] == 2 * moved["read"]
    assert moved["read"] > sum(each.nbytes for each in job.model.parameters())


@pytest.mark.usefixtures("_slow_streams")
def test_stalls_are_shown_only_where_there_was_a_wait(path, run):
    job = Job(network(1024)).train()
    with hr.Checkpointer(run) as ckpt:
        ckpt.save(0, job.state)
        ckpt.wait()
        with hr.trace(path):
            job.train()
            ckpt.wait()
        assert list(read(path)) == ["AdamW.step"]

        stalls = {"fence stall", "storage stall"} if HAS_GUARDS else {"storage stall"}
        for step in range(1, 20):  # until the snapshot loses its race with the optimizer
            with hr.trace(path):
                ckpt.save(step, job.state)
                job.optim.step()
                ckpt.wait()
            if stalls <= read(path).keys():
                return
        pytest.fail(f"no save showed {stalls}")


def test_spans_may_have_any_name_thread_and_order(path):
    odd = 'a "b" \\ \n \0 é 🌊 ]}'
    before = time.time()
    with hr.trace(path) as trace:

        def mark(name):
            with trace.span(name):
                time.sleep(0.001)
                yield
                time.sleep(0.001)

        list(zip(mark("first"), mark("second"), strict=True))
        thread = threading.Thread(target=list, args=[mark(odd + "\udc80")])
        thread.start()
        thread.join()
        with pytest.raises(hr.UsageError, match="name must be text"):
            trace.span(3)
    list(mark("too late"))

    slices = read(path)
    tracks = {name: each.track for name, [each] in slices.items()}
    assert tracks.pop(odd + "\\udc80").endswith(f" {thread.native_id}")
    assert tracks == {"first": "main", "second": "main (2)"}
    assert before - 1 < slices["first"][0].begin / 1e6 < time.time() + 1


def test_a_block_that_raises_leaves_a_trace_and_no_hooks(path):
    before = len(_global_optimizer_pre_hooks)
    with pytest.raises(KeyError), hr.trace(path) as trace, trace.span("doomed"):
        raise KeyError
    assert read(path)["doomed"][0].args == {"failed": True}
    assert len(_global_optimizer_pre_hooks) == before
    with hr.trace(path):
        pass
    assert read(path) == {}


def test_paths_are_expanded_and_bad_ones_fail_at_entry(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with hr.trace("~/new/folder/trace.json") as trace:
        assert trace.path == tmp_path / "new/folder/trace.json"
        with pytest.raises(hr.UsageError, match=r"already writing .*folder/trace"), hr.trace(path):
            pass
    assert not path.exists()

    for bad in (tmp_path, "", "new/", "a\0b", "s3://bucket/trace.json", None):
        with pytest.raises(hr.UsageError), hr.trace(bad):
            pass
    with pytest.raises(hr.StorageError, match="cannot write a trace") as raised:
        hr.trace(trace.path / "below a file.json").__enter__()
    assert raised.value.errno == errno.ENOTDIR


def test_a_full_disk_is_raised_at_the_end_and_spares_what_was_written(script, run):
    out = script("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            with hr.trace(RUN) as trace:
                with trace.span("x" * 1000):
                    pass
        except hr.StorageError as error:
            print(error)
    """)
    assert f"cannot write a trace to {run}: File too large" in out
    assert read(run) == {}


def test_a_forked_child_is_left_out_and_a_killed_job_leaves_its_trace(script, run):
    code = """
        with hr.trace(RUN) as trace:
            if os.fork() == 0:
                with trace.span("unseen"):
                    pass
                try:
                    hr.trace(RUN).__enter__()
                except hr.UsageError as error:
                    print(error)
                with hr.trace(RUN + "-child") as own, own.span("child"):
                    pass
                sys.exit()
            assert os.wait()[1] == 0
            with trace.span("parent"):
                pass
            while not open(RUN).read().endswith("\\n]}\\n") or "parent" not in open(RUN).read():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert "another process is writing a trace" in script(code, status=-signal.SIGKILL)
    assert list(read(run)) == ["parent"]
    assert list(read(run.with_name("run-child"))) == ["child"]


@on_ranks(2)
def test_ranks_write_apart_and_merge_on_one_clock(rank, size, folder):
    path = folder / "trace.json"
    job = Job(hr.torch.DataParallel(network()))
    with hr.trace(path) as trace, hr.Checkpointer(folder / "run") as ckpt:
        assert trace.path == folder / f"trace.rank{rank}.json"
        with trace.span("before"):
            job.train()
        dist.barrier()
        with trace.span("after"):
            ckpt.save(0, job.state)
    dist.barrier()
    if rank == 0:
        slices = read(hr.merge_traces(path))
        for name in ("before", "finish averaging", "compare replicas", "sync"):
            assert sorted({e.rank for e in slices[name]}) == [f"rank {r}" for r in range(size)]
        assert max(e.begin for e in slices["before"]) < min(e.end for e in slices["after"])


def test_the_rank_is_given_or_the_launchers_and_merging_checks_its_files(path, monkeypatch):
    with pytest.raises(hr.UsageError, match=r"there is no .*trace\.rank\*\.json"):
        hr.merge_traces(path)
    monkeypatch.setenv("RANK", "10")
    monkeypatch.setenv("WORLD_SIZE", "16")
    for rank in (None, np.int64(2)):
        with hr.trace(path, rank) as trace, trace.span('"name":"process_name","ph":"M"'):
            pass
    [spans] = read(hr.merge_traces(path)).values()
    assert [each.rank for each in spans] == ["rank 10", "rank 2"]

    merged = path.read_bytes()
    with pytest.raises(hr.UsageError, match="both traces of rank 2"):
        hr.merge_traces(path, [path, trace.path])
    with pytest.raises(hr.UsageError, match="is not a trace"):
        hr.merge_traces(path, [__file__])
    with pytest.raises(hr.StorageError, match="missing"):
        hr.merge_traces(path, [path.with_name("missing")])
    assert path.read_bytes() == merged
    assert len(list(path.parent.iterdir())) == 3
