import functools

import pytest
import torch
from support import Job, assert_same, network

import headrace as hr
from headrace.torch import _adapter
from headrace.torch._state import _snapshot_buffer

pytestmark = pytest.mark.gpu

SPARE_BYTES = {
    "auto, partly spare": 100 << 20,
    "auto, nothing spare": 0,
    "fenced": 0,
    "fenced, partly spare": 100 << 20,
}
MODES = ["auto", *SPARE_BYTES]


def take_at_most(spare, device, wanted):
    # `take` may return a larger block, which an earlier test left in the allocator's cache.
    buffer = _snapshot_buffer.take(device, min(wanted, spare)) if spare else None
    return buffer and buffer._replace(size=min(buffer.size, spare))


@pytest.fixture
def checkpointer(run, monkeypatch):
    def make(mode, **options):
        if mode in SPARE_BYTES:
            take = functools.partial(take_at_most, SPARE_BYTES[mode])
            monkeypatch.setattr(_adapter.TORCH, "snapshot_buffer", take)
        return hr.Checkpointer(run, snapshot=mode.partition(",")[0], **options)

    return make


def job_on_gpu(width=4096, **settings):
    with torch.device("cuda"):
        return Job(network(width), **settings)


def restored(ckpt, width=4096, **settings):
    job = job_on_gpu(width, **settings)
    ckpt.restore(job.state)
    return job.snapshot()


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", ["auto", "fenced"])
@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.AdamW, torch.optim.NAdam, functools.partial(torch.optim.AdamW, fused=True)],
)
def test_a_job_resumes_exactly(checkpointer, mode, optimizer):
    with checkpointer(mode) as ckpt:
        unbroken = job_on_gpu(600, optimizer=optimizer).train(2)
        ckpt.save(2, unbroken.state)
        unbroken.train(3)
        resumed = job_on_gpu(600, optimizer=optimizer)
        ckpt.restore(resumed.state)
        assert_same(resumed.train(3).snapshot(), unbroken.snapshot())


@pytest.mark.parametrize("mode", MODES)
def test_the_checkpoint_is_the_state_at_the_call_and_the_host_never_waits(checkpointer, mode):
    job = job_on_gpu(fused=True).train()
    addresses = [p.data_ptr() for p in job.model.parameters()]
    with checkpointer(mode) as ckpt:
        ckpt.save(0, job.state).wait()  # pins the pool
        job.train().snapshot()
        torch.cuda._sleep(3_000_000_000)
        busy = torch.cuda.current_stream().record_event()
        expected = job.train().snapshot()
        ckpt.save(1, job.state)
        job.train(2)
        assert not busy.query()
        assert_same(restored(ckpt, fused=True), expected)
    assert [p.data_ptr() for p in job.model.parameters()] == addresses


@pytest.mark.parametrize("mode", MODES)
def test_a_small_budget_is_still_right(checkpointer, mode):
    job = job_on_gpu().train()
    expected = job.snapshot()
    with checkpointer(mode, memory_budget=8 << 20) as ckpt:
        ckpt.save(0, job.state)
        job.train()
        assert_same(restored(ckpt), expected)


@pytest.mark.parametrize("mode", MODES[:3])
def test_a_replayed_graph_does_not_reach_the_checkpoint(checkpointer, mode):
    job = job_on_gpu().train()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        torch._foreach_zero_(list(job.model.parameters()))
    expected = job.snapshot()
    with checkpointer(mode) as ckpt:
        ckpt.save(0, job.state)
        graph.replay()
        assert_same(restored(ckpt), expected)
    assert not job.model[0].weight.any()


def test_a_write_before_the_fence_fails_a_fenced_save_and_keeps_the_last(checkpointer):
    job = job_on_gpu().train()
    expected = job.snapshot()
    with checkpointer("fenced", keep=1) as ckpt:
        ckpt.save(0, job.state).wait()
        job.model[0].weight.data.clone().zero_()
        torch.cuda._sleep(1_000_000_000)
        task = ckpt.save(1, job.state)
        for state in job.optim.state.values():
            state["exp_avg_sq"].zero_()
        with pytest.raises(hr.TornError, match="exp_avg_sq"):
            task.wait()
        assert_same(restored(ckpt), expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_background_save_does_not_break_a_capture(checkpointer, mode):
    job = job_on_gpu().train()
    counter = torch.zeros(1, device="cuda").add_(0)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with checkpointer(mode) as ckpt:
        task = ckpt.save(0, job.state)
        with torch.cuda.stream(side):
            graph.capture_begin()
            counter.add_(1)
            task.wait()
            graph.capture_end()
    graph.replay()
    assert counter.item() == 1


def test_values_come_back_on_their_device_and_load_on_the_host(ckpt):
    pinned = torch.nn.Parameter(torch.randn(1 << 20).pin_memory())
    state = {
        "strided": torch.randn(2, 3, 4, 5, device="cuda").to(memory_format=torch.channels_last),
        "pinned": pinned,
        "optim": torch.optim.SGD([pinned]),
    }
    expected = pinned.detach().clone()
    ckpt.save(0, state)
    pinned.data.zero_()
    template = {"strided": None}
    ckpt.restore(template)
    assert torch.equal(template["strided"], state["strided"])
    loaded = ckpt.load()
    assert torch.equal(loaded["strided"], state["strided"].cpu())
    assert torch.equal(loaded["pinned"], expected)
