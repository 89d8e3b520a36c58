"""A child of a rank inherits the launcher's variables, and must not take that rank."""

import os
import socket
import traceback

import pytest
import torch.distributed as dist
from launch import launch, wait_for

import headrace as hr
from headrace._base import _launcher


@pytest.fixture(params=["rank 0 serves", "the launcher serves"])
def job(request):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    if request.param == "rank 0 serves":
        yield variables
    else:
        _server = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        yield variables | {"TORCHELASTIC_USE_AGENT_STORE": "True"}


def fork(work, *arguments):
    """Returns a function that waits for the child, and checks that it succeeded."""
    if (child := os.fork()) == 0:
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def join():
        assert os.waitpid(child, 0)[1] == 0

    return join


def read_alone(folder):
    state = {"x": None}
    ckpt = hr.Checkpointer(folder / "earlier")
    assert ckpt.restore(state) == 7
    assert state == {"x": 1}
    with pytest.raises(hr.UsageError, match=r"inherited its rank.*distributed=False"):
        ckpt.save(8, state)
    with pytest.raises(hr.UsageError, match="not one of the job's ranks"):
        hr.Group()
    with hr.Checkpointer(folder / f"own-{os.getpid()}", distributed=False) as own:
        own.save(0, state)


def save_together(rank, folder):
    with hr.Checkpointer(folder / "run") as ckpt:
        ckpt.save(0, {"rank": rank}).wait()
        assert [ckpt.load(rank=each)["rank"] for each in range(2)] == [0, 1]


def read_and_say_when_connected(folder):
    have_all_come = _launcher.Connection._have_all_come

    def spy(*arguments):
        (folder / "connected").touch()
        return have_all_come(*arguments)

    _launcher.Connection._have_all_come = spy
    read_alone(folder)


def have_a_child_call_first_and_one_later(rank, _size, folder):
    os.environ["RANK"] = str(rank)
    if rank == 0:
        join = fork(read_and_say_when_connected, folder)
        wait_for(folder / "connected")
    save_together(rank, folder)
    if rank == 0:
        join()
    fork(read_alone, folder)()


def wait_for_a_child_before_calling(rank, _size, folder):
    os.environ["RANK"] = str(rank)
    _launcher._ANCESTOR_CALL_SECONDS = 0.1
    if rank == 0:
        fork(read_alone, folder)()
    save_together(rank, folder)


def be_a_wrapper(rank, _size, folder):
    os.environ["RANK"] = str(rank)
    fork(save_together, rank, folder)()


def start_the_other_rank(_rank, _size, folder):
    def be_rank(rank):
        os.environ["RANK"] = str(rank)
        save_together(rank, folder)

    join = fork(be_rank, 1)
    be_rank(0)
    join()


def fork_with_a_process_group(rank, _size, folder):
    fork(read_alone, folder)()
    save_together(rank, folder)


@pytest.fixture(autouse=True)
def _earlier_run(tmp_path):
    with hr.Checkpointer(tmp_path / "earlier") as ckpt:
        ckpt.save(7, {"x": 1})


@pytest.mark.parametrize(
    ("body", "processes"),
    [
        (have_a_child_call_first_and_one_later, 2),
        (wait_for_a_child_before_calling, 2),
        (be_a_wrapper, 2),
        (start_the_other_rank, 1),
    ],
)
def test_the_right_process_is_the_rank(tmp_path, job, body, processes):
    launch(f"{__name__}:{body.__name__}", processes, tmp_path, None, job)


def test_a_fork_leaves_its_parents_process_group_alone(tmp_path):
    launch(f"{__name__}:fork_with_a_process_group", 2, tmp_path, "gloo")


READER = "import sys, headrace as hr; print(hr.Checkpointer(sys.argv[1]).restore({'x': None}))"


@pytest.mark.parametrize("size", ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_subprocess_of_a_rank_reads_alone_under_other_launchers(tmp_path, script, size):
    code = f"""
        import subprocess
        hr._native.claim_rank()  # as forming any group does
        subprocess.run([sys.executable, "-c", {READER!r}, sys.argv[2]], check=True)
    """
    assert script(code, tmp_path / "earlier", **{size: "2"}) == "7\n"


def test_a_parent_that_is_connected_to_the_launchers_store_is_the_rank(script):
    code = """
        import socket, subprocess
        question = "import headrace as hr; print(hr._native.find_rank_ancestors()[0])"
        ask = [sys.executable, "-c", question]
        assert subprocess.check_output(ask) == b"None\\n"
        with socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
            assert int(subprocess.check_output(ask)) == os.getpid()
    """
    with socket.create_server(("127.0.0.1", 0)) as store:
        script(code, RANK="1", WORLD_SIZE="2", MASTER_PORT=str(store.getsockname()[1]))
