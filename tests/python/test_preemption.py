"""A scheduler's signal, in real processes: handlers, saves in flight and loader workers."""

import os
import signal
import subprocess
import textwrap

import pytest

import headrace as hr

KILLED = -signal.SIGTERM


@pytest.mark.parametrize("signals", [[], "TERM", [signal.SIGKILL], [signal.SIGSEGV], [0], 99, 1.5])
def test_a_signal_that_cannot_stop_a_job_is_refused(run, signals):
    with pytest.raises(hr.UsageError, match="signal"):
        hr.Checkpointer(run, signals=signals)


def test_chosen_signals_are_caught_from_the_start_and_others_are_not(script):
    code = """
        for number in (signal.SIGUSR1, signal.SIGHUP):
            with hr.Checkpointer(RUN, signals=["SIGUSR1", signal.SIGHUP]) as ckpt:
                signal.raise_signal(number)
                print(ckpt.stopping())
        with hr.Checkpointer(RUN, signals=signal.SIGUSR1) as ckpt:
            print(ckpt.stopping())
            signal.raise_signal(signal.SIGTERM)
            print("alive")
    """
    assert script(code, status=KILLED).split() == ["True", "True", "False"]


def test_close_delivers_an_unreported_signal_after_the_save_and_the_error(script, run):
    code = """
        with hr.Checkpointer(RUN) as ckpt:
            ckpt.stopping()
            try:
                signal.raise_signal(signal.SIGTERM)
                raise ValueError("a bad batch")
            finally:
                ckpt.save(1, {"w": np.ones(1 << 20)})
    """
    assert "ValueError: a bad batch" in script(code, status=KILLED)
    assert hr.Checkpointer(run).steps() == [1]


def test_a_library_may_replace_or_restore_the_handler_in_the_middle_of_a_step(script):
    script("""
        heard = []
        def theirs(*_): heard.append(1)

        for handlers in ([theirs], [theirs, signal.SIG_DFL], [signal.SIG_IGN]):
            with hr.Checkpointer(RUN) as ckpt:
                assert not ckpt.stopping()
                for handler in handlers:
                    signal.signal(signal.SIGTERM, handler)
                signal.raise_signal(signal.SIGTERM)
                assert ckpt.stopping()
            assert signal.getsignal(signal.SIGTERM) is handler
        assert heard == [1]
    """)


def test_native_code_may_replace_the_handler(script):
    script("""
        import ctypes
        with hr.Checkpointer(RUN) as ckpt:
            ckpt.stopping()
            ctypes.CDLL(None).signal(signal.SIGTERM, None)
            ckpt.stopping()
            signal.raise_signal(signal.SIGTERM)
            assert ckpt.stopping()
    """)


def test_a_handler_that_exits_does_so_after_the_step_is_saved(script, run):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        with hr.Checkpointer(RUN) as ckpt:
            done = []
            try:
                while not ckpt.stopping():
                    signal.raise_signal(signal.SIGTERM)
                    done.append("step")
            finally:
                ckpt.save(0, {"done": done})
    """
    script(code, status=7)
    assert hr.Checkpointer(run).load() == {"done": ["step"]}


def test_with_no_save_in_flight_sigterm_ends_the_process_at_once(script):
    code = """
        ckpt = hr.Checkpointer(RUN)
        ckpt.save(0, {})
        ckpt.wait()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(100)
        print("alive")
    """
    assert script(code, status=KILLED) == ""


@pytest.fixture
def terminated_in_a_save(script, stalling):
    """Runs a script in which no save can commit from `stall()` until after `terminate()`."""
    start = """
        def stall(): open(os.environ["STALL"], "w").close()
        def terminate():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.1)
            os.remove(os.environ["STALL"])
    """
    return lambda code, status=KILLED: script(
        textwrap.dedent(start) + textwrap.dedent(code), status=status, **stalling
    )


def test_sigterm_waits_for_the_save_in_flight_but_not_for_later_ones(terminated_in_a_save, run):
    terminated_in_a_save("""
        ckpt = hr.Checkpointer(RUN)
        ckpt.save(0, {}).wait()
        stall()
        ckpt.save(1, {"w": np.ones(1 << 20)})
        terminate()
        for step in range(2, 1000):
            ckpt.save(step, {"w": np.ones(1 << 20)})
    """)
    assert hr.Checkpointer(run).steps() in ([0, 1], [0, 1, 2])


def test_the_failure_of_that_save_is_printed(terminated_in_a_save):
    output = terminated_in_a_save("""
        ckpt = hr.Checkpointer(RUN)
        ckpt.save(0, {}).wait()
        stall()
        ckpt.save(1, {"w": np.ones(5)})
        open(f"{RUN}/step-1", "w").close()
        terminate()
        time.sleep(100)
    """)
    assert "a save failed" in output


def test_the_hugging_face_trainer_finishes_its_save(terminated_in_a_save, run):
    terminated_in_a_save("""
        from transformers_jobs import At, make
        callbacks = [At(3, lambda: trainer._checkpointer.wait()), At(4, stall), At(5, terminate)]
        trainer = make(RUN, save_steps=2, callbacks=callbacks)
        trainer.train()
    """)
    assert (run / "checkpoint-4/model.safetensors").exists()
    assert not (run / "checkpoint-8").exists()


def test_lightning_finishes_its_save_even_without_its_own_handler(terminated_in_a_save, run):
    terminated_in_a_save("""
        from lightning_jobs import after_batch, fit

        def act(trainer):
            if trainer.global_step == 1:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as when it runs on another thread
            if trainer.global_step == 3:
                hr.lightning.wait(trainer)
            {3: stall, 5: terminate}.get(trainer.global_step, lambda: None)()

        fit(hr.lightning.ModelCheckpoint(RUN, "{step}", every_n_train_steps=2), after_batch(act),
            epochs=50)
    """)
    assert hr.lightning.load(run / "step=4.ckpt")["global_step"] == 4


LOADERS = """
import multiprocessing
import torch
from torch.utils.data import DataLoader

def start(method, kind=DataLoader, **options):
    multiprocessing.set_forkserver_preload(["torch"])
    data = torch.arange(20)
    return iter(kind(data, num_workers=1, multiprocessing_context=method, **options))

def share_by_name(_):
    torch.multiprocessing.set_sharing_strategy("file_system")

if __name__ == "__main__":
    os.setsid()
"""


@pytest.fixture
def signalled(spawn):
    """Runs a job, and signals its group once for each line that it prints.

    Its output ends only when all its workers have ended too.
    """

    def run_job(code, *signals, status=0):
        process = spawn(LOADERS + textwrap.indent(textwrap.dedent(code), "    "))
        try:
            for number in signals:
                assert process.stdout.readline(), process.stderr.read()
                os.killpg(process.pid, number)
            errors = process.communicate(timeout=100)[1]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        assert process.returncode == status, errors
        return errors

    return run_job


def test_workers_of_any_kind_outlive_the_signals_and_skip_no_batch(signalled):
    code = """
        from torchdata.stateful_dataloader import StatefulDataLoader
        loaders = [
            start("fork"),
            start("fork", StatefulDataLoader, persistent_workers=True),
            start("fork", worker_init_fn=share_by_name),
            start("forkserver", persistent_workers=True),
        ]
        assert [next(each).item() for each in loaders] == [0] * 4
        loaders.append(start("spawn"))  # it is still starting when the signals come
        for signals in (None, ["SIGUSR1"]):
            with hr.Checkpointer(RUN, signals=signals) as ckpt:
                ckpt.stopping()
                print("ready")
                while not ckpt.stopping():
                    time.sleep(0.01)
                time.sleep(0.3)
                taken = [next(each).item() for each in loaders[:-1]]
        assert taken == [2] * 4
        assert [len(list(each)) for each in loaders] == [17] * 4 + [20]

        other = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=(100,))
        other.start()
        other.terminate()
        other.join()
        assert other.exitcode == -signal.SIGTERM
    """
    assert "Traceback" not in signalled(code, signal.SIGTERM, signal.SIGUSR1)


def test_a_job_that_never_asks_dies_and_leaves_no_worker(signalled):
    code = """
        class Stuck(list):
            def __getitem__(self, index):
                print("ready")
                time.sleep(1000)

        ckpt = hr.Checkpointer(RUN)
        ckpt.save(0, {}).wait()
        next(iter(DataLoader(Stuck([0]), num_workers=1, multiprocessing_context="fork")))
    """
    signalled(code, signal.SIGTERM, status=KILLED)


def test_a_worker_can_still_be_terminated(signalled):
    signalled("""
        import subprocess

        def worker():
            batches = start("fork")
            next(batches)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return batches, batches._workers[0]

        kept, process = worker()
        subprocess.run([sys.executable, "-c", f"import os; os.kill({process.pid}, 15)"])
        process.join()
        assert process.exitcode == -signal.SIGTERM

        with hr.Checkpointer(RUN, signals="SIGTERM"):
            batches, process = worker()
            process.terminate()
            process.join()
    """)
