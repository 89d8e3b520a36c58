"""The memory of a snapshot on a device: the buffer there, and the staging on the host."""

import gc
import subprocess
import weakref
from pathlib import Path

import pytest
import torch
from cuda_stand_in import MIB, Cuda

from headrace._checkpoint import _staging
from headrace._runtime import _devices
from headrace.torch import _adapter, _memory
from headrace.torch._state import _snapshot_buffer

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cuda(monkeypatch):
    """A device of 100 MiB, of which 10 are to stay free."""
    yield Cuda(monkeypatch, 100 * MIB)
    _snapshot_buffer._cache_of.cache_clear()


def taken(wanted):
    """Takes a buffer and drops it, as a save does. Sizes are in MiB."""
    buffer = _snapshot_buffer.take("cpu", wanted * MIB)
    return buffer.size // MIB if buffer else 0


def test_later_saves_reuse_the_block_of_the_first_which_the_job_can_still_have(cuda):
    cuda.used_by_job = 60 * MIB
    assert [taken(24) for _ in range(3)] == [24] * 3
    assert (cuda.mallocs, cuda.frees) == (1, 0)
    (block,) = cuda.blocks
    assert block.recorded == [cuda.streams[_snapshot_buffer._cache_of("cpu").offload.handle]]
    assert block.stream is not cuda.default
    assert block.stream in cuda.default.waited_for

    evaluation = cuda.allocate(30 * MIB)
    assert taken(24) == 0
    del evaluation
    cuda.empty_cache()
    assert taken(24) == 24
    assert cuda.retries == 1


@pytest.mark.parametrize(
    "wanted", [[50, 50, 50], [4, 12, 50, 50], [10, 20, 22, 24, 26, 28, 50, 50]]
)
def test_a_tenth_of_the_device_stays_free_as_the_state_grows(cuda, wanted):
    cuda.used_by_job = 60 * MIB
    for size in wanted:
        assert 0 < taken(size) <= 30
        assert cuda.free >= 10 * MIB
    before = cuda.mallocs, cuda.frees
    assert taken(50) >= 26
    assert (cuda.mallocs, cuda.frees, cuda.retries) == (*before, 0)


def test_the_block_shrinks_once_the_job_has_grown_into_the_margin(cuda):
    assert taken(40) == 40
    cuda.used_by_job = 58 * MIB
    assert taken(40) == 32
    assert cuda.free == 10 * MIB


def test_a_block_that_another_save_is_offloading_is_not_counted_on(cuda):
    cuda.used_by_job = 50 * MIB
    assert taken(30) == 30
    cuda.blocks[0].recorded[0].is_busy = True
    assert taken(30) == 10
    assert cuda.retries == 0


def test_the_limit_of_the_process_is_kept_without_a_retry(cuda):
    cuda.used_by_job, cuda.fraction = 30 * MIB, 0.5
    assert (taken(40), cuda.retries) == (20, 0)


@pytest.mark.parametrize(
    "setting", [{"backend": "cudaMallocAsync"}, {"backend": "pluggable"}, {"is_capturing": True}]
)
def test_nothing_is_taken_that_could_not_be_given_back(cuda, setting):
    vars(cuda).update(setting)
    assert (taken(10), cuda.blocks) == (0, [])


def test_memory_that_another_process_takes_first_is_done_without(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "_has_room", lambda _: False)
    assert taken(10) == 0


class Saver:
    def __init__(self):
        self.reserved = []

    def reserve_staging(self, size, device):
        self.reserved.append((size, device))


def train(model, optimizer):
    model(torch.ones(100)).sum().backward()
    optimizer.step()


def test_staging_is_reserved_for_an_optimizer_and_grows_after_its_first_step(monkeypatch):
    model = torch.nn.Linear(100, 100, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    state = {"model": model, "optimizers": [optimizer], "ema": torch.ones(1000)}
    _adapter.TORCH.watch()
    saver = Saver()
    _staging.reserve_for(state, saver, 1)  # on the host
    monkeypatch.setattr(_memory, "device_name", lambda _: "cuda:1")
    monkeypatch.setattr(_devices, "native", str)
    _staging.reserve_for({"model": model}, saver, 1)
    assert saver.reserved == []

    _staging.reserve_for(state, saver, 2)
    for _ in range(3):
        train(model, optimizer)
    assert saver.reserved == [(22_000, "cuda:1"), (42_000, "cuda:1")]

    alive = weakref.ref(optimizer)
    del state, optimizer
    gc.collect()
    assert alive() is None


def test_the_first_save_after_a_restore_uses_the_buffer_and_has_freed_it_on_return(
    script, tmp_path
):
    """Host tensors pass for those of the example plug-in's device."""
    library = tmp_path / "libtoy.so"
    source = ROOT / "examples/plugin/toy.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{ROOT}/include", source, "-o", library], check=True
    )
    code = """
        import pytest, torch
        from cuda_stand_in import MIB, Cuda
        from headrace import _native
        from headrace.torch import _memory
        from support import tensors_on

        toy = _native.Device("toy")
        current = _native.Stream(toy, 0)

        def save(ckpt, step):
            \"""Gives whether the weights went through the buffer.\"""
            with torch.no_grad():
                model.weight.fill_(step)
            with tensors_on(toy), pytest.MonkeyPatch.context() as patch:
                patch.setattr(_memory, "current_stream", lambda _: current)
                task = ckpt.save(step, state)
            assert not any(block.is_live for block in cuda.blocks)
            task.wait()
            assert (ckpt.load()["model"]["weight"] == step).all()
            return any((block.bytes.view(torch.float32) == step).any() for block in cuda.blocks)

        cuda = Cuda(pytest.MonkeyPatch(), 100 * MIB)
        model = torch.nn.Linear(100, 100)
        state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
        with hr.Checkpointer(RUN + "/restored") as ckpt:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(_memory, "device_name", lambda _: "toy:0")
                assert ckpt.restore(state) is None
            ckpt._native.reserve_staging(0, toy).settle()
            assert save(ckpt, 1)
            with pytest.raises(hr.UsageError, match="plain file name") as kept:
                with tensors_on(toy), pytest.MonkeyPatch.context() as patch:
                    patch.setattr(_memory, "current_stream", lambda _: current)
                    ckpt.save(2, state, files={"a/b": ""})
            assert not cuda.blocks[0].is_live
        with hr.Checkpointer(RUN + "/not restored", snapshot="fenced") as ckpt:
            assert [save(ckpt, 3), save(ckpt, 4)] == [False, True]
        with hr.Checkpointer(RUN + "/incremental", incremental=True) as ckpt:
            with pytest.warns(UserWarning, match="no kernel that hashes"):
                assert [save(ckpt, 5), save(ckpt, 6)] == [False, True]
        assert cuda.mallocs == 1
    """
    script(code, HEADRACE_PLUGINS=str(library))
