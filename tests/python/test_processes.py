"""Kills, signals, forks, exits and limits, in real processes."""

import random
import signal
import subprocess
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import headrace as hr


def test_import_brings_in_no_framework(script):
    code = "import sys, headrace; print({'torch', 'numpy', 'paddle'} & set(sys.modules))"
    assert script(f"os.execv(sys.executable, [sys.executable, '-c', {code!r}])").strip() == "set()"


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint_and_loses_no_acknowledged_one(spawn, run):
    code = """
        state = {"a": np.zeros(1 << 20, np.int64), "b": {"c": np.zeros(99, np.int64)}}
        with hr.Checkpointer(RUN, keep=1) as ckpt:
            step = ckpt.restore(state) or 0
            while True:
                step += 1
                state["a"][:] = state["b"]["c"][:] = step
                ckpt.save(step, state).wait()
                print(step)
    """
    delays = random.Random(0)
    for _ in range(15):
        process = spawn(code)
        first = process.stdout.readline()
        time.sleep(delays.uniform(0, 0.05))
        process.kill()
        acknowledged = int((first + process.communicate()[0]).split()[-1])
        state = {"a": None, "b": None}
        step = hr.Checkpointer(run).restore(state)
        assert step >= acknowledged
        assert (state["a"] == step).all()
        assert (state["b"]["c"] == step).all()
    with hr.Checkpointer(run, keep=1) as ckpt:
        ckpt.restore(state)
        ckpt.save(step + 1, state)
    assert {path.name for path in run.rglob("*") if path.is_dir()} == {
        ".headrace",
        f"step-{step + 1}",
    }


ENDINGS = {
    "falls off the end": ("ckpt = hr.Checkpointer(RUN); save(ckpt)", 0),
    "drops the checkpointer": ("save(hr.Checkpointer(RUN))", 0),
    "raises": ("with hr.Checkpointer(RUN) as ckpt: save(ckpt); raise SystemExit(3)", 3),
    "saves at exit": ("import atexit; atexit.register(save, hr.Checkpointer(RUN))", 0),
    "is a multiprocessing child": (
        textwrap.dedent("""
            import multiprocessing
            kept = []
            def child(): kept.append(hr.Checkpointer(RUN)); save(kept[0])
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            sys.exit(process.exitcode)
        """),
        0,
    ),
}
SAVE = "def save(ckpt): ckpt.save(1, {'w': np.ones(1 << 23)})\n"
SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))\n"


@pytest.mark.parametrize(("ending", "status"), ENDINGS.values(), ids=ENDINGS)
def test_exit_finishes_the_save_in_flight(script, run, ending, status):
    script(SAVE + ending, status=status)
    assert hr.Checkpointer(run).load()["w"].sum() == 1 << 23


@pytest.mark.parametrize("ending", [code for code, _ in ENDINGS.values()], ids=ENDINGS)
def test_a_failure_that_nobody_saw_fails_the_process(script, ending):
    assert "state.safetensors: File too large" in script(SMALL_DISK + SAVE + ending, status=1)


def test_a_failure_is_raised_once_and_later_saves_work(script, run):
    code = """
        import errno
        small, large = {"w": np.ones(9)}, {"w": np.ones(1 << 20)}
        with hr.Checkpointer(RUN, keep=1) as ckpt:
            ckpt.save(1, small)
            for notice in hr.Task.wait, lambda _: ckpt.save(3, small), lambda _: ckpt.wait():
                task = ckpt.save(2, large)
                try:
                    notice(task)
                except hr.StorageError as error:
                    print(error.errno == errno.EFBIG, ckpt.steps())
            ckpt.save(4, small)
    """
    assert script(SMALL_DISK + textwrap.dedent(code)).splitlines() == ["True [1]"] * 3
    assert hr.Checkpointer(run).steps() == [4]


def test_a_read_only_folder_is_named(script):
    code = """
        import tempfile
        hr.Checkpointer(RUN).save(0, {"w": np.ones(1)}).wait()  # all imports, while still allowed
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o555)
            was = os.geteuid()
            os.seteuid(was or 65534)
            try:
                hr.Checkpointer(folder).save(1, {"w": np.ones(1)})
            except hr.StorageError as error:
                print(folder in str(error), error)
            os.seteuid(was)
    """
    output = script(code)
    assert output.startswith("True")
    assert "Permission denied" in output


@pytest.fixture
def stalled(script, tmp_path):
    """Runs a script once `ckpt` has step 0, and `task`, a save, is stuck until `release()`."""
    library = tmp_path / "stall.so"
    source = Path(__file__).with_name("stall_fsync.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    start = """
        ckpt = hr.Checkpointer(RUN)
        ckpt.save(0, {}).wait()
        open(os.environ["STALL"], "w").close()
        def release(): os.remove(os.environ["STALL"])
        task = ckpt.save(1, {"w": np.ones(1 << 20)})
    """
    variables = {"LD_PRELOAD": str(library), "STALL": str(tmp_path / "gate")}
    return lambda code: script(textwrap.dedent(start) + textwrap.dedent(code), **variables)


def test_a_step_counts_only_once_it_is_durable(stalled):
    stalled("""
        time.sleep(0.1)
        assert (task.done(), ckpt.ready(), ckpt.steps()) == (False, False, [0])
        release()
        task.wait()
        assert (task.done(), ckpt.ready(), ckpt.steps()) == (True, True, [0, 1])
    """)


@pytest.mark.parametrize(
    "wait", ["task.wait()", "ckpt.wait()", "ckpt.save(2, {})", "ckpt.load()", "ckpt.close()"]
)
def test_ctrl_c_interrupts_a_wait_and_the_save_goes_on(stalled, run, wait):
    output = stalled(f"""
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
        release()
    """)
    assert output.strip() == "interrupted"
    assert hr.Checkpointer(run).steps() == [0, 1]


def test_a_forked_child_disturbs_no_save_holds_no_lock_and_starts_afresh(stalled, run):
    output = stalled("""
        wake, waker = os.pipe()
        if (child := os.fork()) == 0:
            os.read(wake, 1)
            try:
                ckpt.save(9, {})
            except hr.UsageError as error:
                print(error)
            with hr.Checkpointer(RUN) as own:
                own.save(3, {"w": hr.offload(own.load()["w"]).result() + 1})
            sys.exit(0)
        release()
        ckpt.close()
        with hr.Checkpointer(RUN) as second:
            second.save(2, {"w": np.ones(5)})
        os.write(waker, b"x")
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert "belongs to the parent" in output
    ckpt = hr.Checkpointer(run)
    assert ckpt.steps() == [0, 1, 2, 3]
    assert ckpt.load(1)["w"].all()
    assert ckpt.load()["w"].tolist() == [2] * 5


def test_sigterm_is_heard_in_the_loop_and_the_old_handler_comes_back(script, run):
    code = """
        with hr.Checkpointer(RUN) as ckpt:
            for step in range(100):
                if step == 3:
                    os.kill(os.getpid(), signal.SIGTERM)
                if ckpt.stopping():
                    ckpt.save(step, {"step": step})
                    break
        assert ckpt.stopping()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    script(code, status=-signal.SIGTERM)
    assert hr.Checkpointer(run).load() == {"step": 3}


def test_a_signal_handler_never_commits_a_torn_state_or_deadlocks(script, run):
    code = """
        from support import Job
        job, refused = Job().train(), 0
        with hr.Checkpointer(RUN) as ckpt:
            def handler(*_):
                global refused
                try:
                    ckpt.save(1000, job.state)
                except hr.UsageError:
                    refused += 1
                ckpt.wait()
                signal.setitimer(signal.ITIMER_REAL, np.random.uniform(1e-4, 3e-3))

            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 1e-3)
            for step in range(30):
                ckpt.save(step, job.train().state)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        assert refused > 0
    """
    script(code)
    assert hr.Checkpointer(run).steps() == list(range(30))


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_save_from_finally_works_whenever_the_loader_workers_die(script, run, moment):
    code = """
        import torch
        from support import Job

        def kill_worker(moment):
            if moment == sys.argv[2]:
                pid = batches._workers[0].pid
                os.kill(pid, signal.SIGKILL)
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
                time.sleep(0.2)  # SIGCHLD may go to another thread

        class Unlucky:
            def state_dict(self):
                kill_worker("during")
                return {}

            def load_state_dict(self, state): ...

        job = Job()
        with hr.Checkpointer(RUN) as ckpt:
            ckpt.stopping()
            batches = iter(torch.utils.data.DataLoader(range(10_000), num_workers=1))
            try:
                next(batches)
                ckpt.save(1, job.train().state)
                os.kill(os.getpid(), signal.SIGTERM)
                kill_worker("before")
            finally:
                ckpt.save(2, job.state | {"unlucky": Unlucky()})
    """
    assert "DataLoader worker" in script(code, moment, status=-signal.SIGTERM)
    assert hr.Checkpointer(run).steps() == [1, 2]


USAGE = """
def usage():
    status = dict(line.split(":") for line in open("/proc/self/status"))
    fields = (int(status[name].split()[0]) for name in ("VmRSS", "VmHWM", "Threads"))
    return np.array([*fields, len(os.listdir("/proc/self/fd"))])
"""


def test_memory_threads_and_descriptors_level_off(script):
    code = """
state = {"w": [np.ones(1 << 12) for _ in range(40)]}
with hr.Checkpointer(RUN, keep=2) as ckpt:
    for step in range(400):
        ckpt.save(step, state)
        if step % 10 == 9:
            ckpt.restore(state)
            ckpt.wait()
        if step == 99:
            before = usage()
    print(*usage() - before)
"""
    kilobytes, _, threads, descriptors = map(int, script(USAGE + code).split())
    assert kilobytes < 4000
    assert threads <= 1  # one of a restore's may be on its way out
    assert descriptors == 0


@pytest.mark.parametrize(("budget", "most"), [(None, 1.1 * 256), (16e6, 32)])
def test_extra_memory_stays_within_the_state_or_the_budget(script, run, budget, most):
    code = f"""
state = {{"w": np.arange(1 << 25)}}
before = usage()
with hr.Checkpointer(RUN, keep=1, memory_budget={budget}) as ckpt:
    for step in range(3):
        ckpt.save(step, state)
print((usage() - before)[1] / 1024)
"""
    assert float(script(USAGE + code)) <= most
    assert np.array_equal(hr.Checkpointer(run).load()["w"], np.arange(1 << 25))


def test_nothing_is_written_outside_the_directory(script, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    before = elsewhere.stat().st_mtime_ns
    code = f"os.chdir({str(elsewhere)!r})\n{SAVE}save(hr.Checkpointer(RUN))"
    script(code, TMPDIR=str(elsewhere), HOME=str(elsewhere))
    assert elsewhere.stat().st_mtime_ns == before
