"""A checkpoint is the state at the call, and saving never changes what training computes."""

import gc
import io
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import torch
from support import HAS_GUARDS, Job, assert_same, network, watch_guards

import headrace as hr
from headrace.torch import _storage
from headrace.torch._state import _write_guard

pytestmark = pytest.mark.usefixtures("_slow_streams")


def restored(ckpt, **settings):
    job = Job(network(1024), **settings)
    ckpt.restore(job.state)
    return job.snapshot()


def clamp(job):
    with torch.no_grad():
        for parameter in job.model.parameters():
            parameter.clamp_(-0.001, 0.001)


def read_into(job):
    with io.FileIO("/dev/zero") as zeros:
        for parameter in job.model.parameters():
            assert zeros.readinto(parameter.detach().numpy()) == parameter.nbytes


def reuse_after(release, job):
    """Makes each parameter give up its memory, and lets new tensors take that."""
    for parameter in job.model.parameters():
        release(parameter)
    return [torch.zeros(1024, 1024) for _ in range(4)]


WRITES = {
    "step": lambda job: job.optim.step(),
    "forward": Job.backward,
    "clamp": clamp,
    "data": lambda job: [p.data.zero_() for p in job.model.parameters()],
    "rebind": lambda job: [setattr(p, "data", torch.zeros_like(p)) for p in job.model.parameters()],
    "numpy": lambda job: [p.detach().numpy().fill(0) for p in job.model.parameters()],
    "dlpack": lambda job: [torch.from_dlpack(p.detach()).zero_() for p in job.model.parameters()],
    "load": lambda job: job.model.load_state_dict(network(1024).state_dict()),
    "moments": lambda job: [each["exp_avg"].zero_() for each in job.optim.state.values()],
    "system call": read_into,
    "free": lambda job: reuse_after(lambda p: p.untyped_storage().resize_(0), job),
    "grow": lambda job: reuse_after(lambda p: p.detach().resize_(2 * p.numel()).zero_(), job),
    "share": lambda job: reuse_after(lambda p: p.share_memory_().detach().zero_(), job),
    "our copy": lambda job: [
        hr.copy(p, torch.zeros_like(p)).wait() for p in job.model.parameters()
    ],
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("fused", [False, True])
def test_a_write_straight_after_the_call_does_not_reach_the_checkpoint(ckpt, write, fused):
    job = Job(network(1024), fused=fused).train()
    expected = job.snapshot()
    ckpt.save(0, job.state)
    write(job)
    assert_same(restored(ckpt, fused=fused), expected)


ALIASES = {
    "numpy": lambda p: torch.from_numpy(p.detach().numpy()),
    "dlpack": lambda p: torch.from_dlpack(p.detach()),
    "capsule": lambda p: torch.from_dlpack(torch.to_dlpack(p)),
    "view": lambda p: p.detach()[1:],
}


@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_a_write_through_an_earlier_alias_does_not_reach_the_checkpoint(ckpt, alias):
    job = Job(network(1024)).train()
    weight = job.model[3].weight
    other = alias(weight)
    expected = job.snapshot()
    ckpt.save(0, job.state)
    other.zero_()
    assert not weight[1:].any()
    assert_same(restored(ckpt), expected)


@pytest.mark.parametrize("kind", ["shared", "numpy"])
def test_a_tensor_that_refuses_the_guard_is_copied_at_the_call(ckpt, kind):
    model = network(1024)
    if kind == "shared":
        model.share_memory()
    else:
        model[3].weight.data = torch.from_numpy(np.ones((1024, 1024), np.float32))
    job = Job(model).train()
    expected = job.snapshot()
    ckpt.save(0, job.state)
    clamp(job)
    assert_same(restored(ckpt), expected)


def test_everything_is_copied_at_the_call_if_the_probe_fails(ckpt, monkeypatch):
    monkeypatch.setattr(torch, "_lazy_clone", torch.clone)
    monkeypatch.setattr(_storage, "offsets", _storage.offsets.__wrapped__)
    monkeypatch.setattr(_write_guard, "works", _write_guard.works.__wrapped__)
    assert not _write_guard.works()
    job = Job(network(1024)).train()
    expected = job.snapshot()
    ckpt.save(0, job.state)
    clamp(job)
    assert_same(restored(ckpt), expected)


def large_tensors(job):
    weights = [job.model[0].weight, job.model[3].weight]
    return weights + [job.optim.state[weight]["exp_avg"] for weight in weights]


@pytest.mark.parametrize("closure", [False, True])
def test_an_ordinary_loop_guards_its_large_tensors(ckpt, closure, monkeypatch):
    guarded = watch_guards(monkeypatch)
    job = Job(network(1024), fused=True).train()
    for step in range(3):
        ckpt.save(step, job.state)
        job.optim.step(job.backward) if closure else job.train()
    assert guarded == [HAS_GUARDS] * 3 * 6  # two weights and their moments, in each save


def state_dicts(job):
    return {"model": job.model.state_dict(), "optim": job.optim.state_dict()}


# Each gives a state, and the number of its large tensors.
OTHER_STATES = {
    "state dicts": (state_dicts, 6),
    "frozen": (lambda job: {"model": job.model.requires_grad_(False)}, 2),
    "average": (lambda job: job.state | {"ema": torch.optim.swa_utils.AveragedModel(job.model)}, 8),
    "shadow": (lambda job: job.state | {"ema": [job.model[0].weight.detach().clone()]}, 7),
}


@pytest.mark.parametrize(("make", "count"), OTHER_STATES.values(), ids=OTHER_STATES)
def test_weights_are_guarded_however_the_state_holds_them(ckpt, monkeypatch, make, count):
    guarded = watch_guards(monkeypatch)
    job = Job(network(1024)).train()
    del job.loss  # Its graph holds the weights, which may be frozen next.
    expected = job.snapshot()[0]
    ckpt.save(0, make(job) | {"replay buffer": torch.zeros(1 << 20)})
    clamp(job)
    assert guarded == [HAS_GUARDS] * count
    assert_same(dict(ckpt.load()["model"]), dict(expected))


@pytest.mark.parametrize("exported", ["parameter", "detached", "another"])
def test_an_export_beside_a_state_dict_does_not_reach_the_checkpoint(ckpt, exported):
    job = Job(network(1024)).train()
    state, weight = state_dicts(job), job.model[3].weight
    source = {"parameter": weight, "detached": state["model"]["3.weight"]}.get(exported)
    other = torch.from_dlpack(torch.to_dlpack(weight.detach() if source is None else source))
    expected = weight.detach().clone()
    ckpt.save(0, state)
    other.zero_()
    assert_same(ckpt.load()["model"]["3.weight"], expected)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("savers", [1, 2])
def test_threads_may_touch_guarded_tensors_at_once_and_none_moves(tmp_path, savers, writes):
    job = Job(network(1024)).train()
    tensors = large_tensors(job)
    addresses = [tensor.data_ptr() for tensor in tensors]
    start = threading.Barrier(4)

    def touch(part):
        start.wait()
        for tensor in tensors if writes else ():
            tensor.detach().chunk(4)[part].add_(1)
        return [tensor.data_ptr() for tensor in tensors]

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(4))
        ckpts = [stack.enter_context(hr.Checkpointer(tmp_path / f"{i}")) for i in range(savers)]
        for step in range(3):
            expected = job.snapshot()
            for ckpt in ckpts:
                ckpt.save(step, job.state)
            assert list(pool.map(touch, range(4))) == [addresses] * 4
            for ckpt in ckpts:
                assert_same(restored(ckpt), expected)


def test_a_forked_child_may_write_and_free_guarded_tensors(ckpt):
    job = Job(network(1024)).train()
    expected = job.snapshot()
    ckpt.save(0, job.state)
    if (child := os.fork()) == 0:
        try:
            clamp(job)
            job.model[3].weight.untyped_storage().resize_(0)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(restored(ckpt), expected)


def test_a_lazy_clone_that_displaces_a_guard_never_gives_a_wrong_checkpoint(ckpt):
    job = Job(network(1024)).train()
    expected = job.snapshot()
    task = ckpt.save(0, job.state)
    for tensor in large_tensors(job):
        with suppress(RuntimeError):  # some releases refuse
            torch._lazy_clone(tensor.detach())
    for tensor in large_tensors(job):
        tensor.detach().zero_()
    with suppress(hr.TornError):
        task.wait()
        assert_same(restored(ckpt), expected)


def test_no_guard_is_taken_whose_copy_would_break_the_budget(run, monkeypatch):
    guarded = watch_guards(monkeypatch)
    job = Job(network(1024)).train()
    expected = job.snapshot()
    with hr.Checkpointer(run, memory_budget=1 << 20) as ckpt:
        ckpt.save(0, job.state)
        assert not guarded
        clamp(job)
        assert_same(restored(ckpt), expected)


def test_saving_at_every_step_from_the_first_changes_nothing(ckpt):
    plain = Job().train(4).snapshot()
    torch.manual_seed(0)
    job = Job()
    for step in range(4):
        ckpt.save(step, job.state)
        job.train()
    assert_same(job.snapshot(), plain)


def test_two_checkpointers_can_save_one_state(tmp_path):
    job = Job(network(1024)).train()
    expected = job.snapshot()
    with hr.Checkpointer(tmp_path / "a") as first, hr.Checkpointer(tmp_path / "b") as second:
        first.save(0, job.state)
        second.save(0, job.state)
        job.train()
        assert_same(restored(first), expected)
        assert_same(restored(second), expected)


def test_a_save_follows_our_own_pending_copy(ckpt):
    target, source = np.zeros(1 << 24, np.int32), np.ones(1 << 24, np.int32)
    hr.copy(target, source, stream=hr.Stream("cpu"))
    ckpt.save(0, {"t": target})
    assert ckpt.load()["t"].all()


def test_the_state_may_be_dropped_at_once_and_is_not_kept(ckpt):
    job = Job(network(1024)).train()
    expected = job.snapshot()
    storage = weakref.ref(job.model[0].weight.untyped_storage())
    ckpt.save(0, job.state)
    del job
    gc.collect()
    ckpt.wait()
    assert storage() is None
    assert_same(restored(ckpt), expected)


def test_a_step_cut_short_cannot_be_saved_until_it_is_restored(ckpt):
    class Interrupted(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(1)
            raise KeyboardInterrupt

    job = Job(optimizer=Interrupted)
    ckpt.save(0, job.state)
    with pytest.raises(KeyboardInterrupt):
        job.train()
    with pytest.raises(hr.UsageError, match="middle of a step"):
        ckpt.save(1, {"model": job.model.state_dict()})
    ckpt.restore(job.state)
    ckpt.save(1, job.state).wait()


def test_a_hook_after_the_step_may_save(ckpt):
    job = Job()
    job.optim.register_step_post_hook(lambda *_: ckpt.save(0, job.state))
    job.train()
    assert_same(ckpt.load()["model"], job.model.state_dict())


def test_a_compiled_model_and_step_are_saved_as_they_were(ckpt):
    job = Job(torch.compile(network(1024), backend="aot_eager")).train()
    step = torch.compile(lambda: job.optim.step(), backend="aot_eager")
    step()
    expected = job.snapshot()
    ckpt.save(0, job.state)
    job.backward()
    step()
    got = restored(ckpt)
    assert_same((list(got[0].values()), got[1]), (list(expected[0].values()), expected[1]))


def test_no_step_begins_while_another_thread_is_inside_save(ckpt):
    job = Job().train()
    expected = job.snapshot()
    stepper = threading.Thread(target=job.optim.step)

    class StartsAStep:
        load_state_dict = None

        def state_dict(self):
            stepper.start()
            stepper.join(0.2)
            return {}

    ckpt.save(0, job.state | {"trigger": StartsAStep()})
    stepper.join()
    resumed = Job()
    ckpt.restore(resumed.state)
    assert_same(resumed.snapshot(), expected)


def test_a_function_that_is_also_a_handler_may_be_called_to_save(ckpt):
    def checkpoint(*_):
        ckpt.save(0, {})

    previous = signal.signal(signal.SIGUSR1, checkpoint)
    try:
        checkpoint()
        with pytest.raises(hr.UsageError, match="signal handler"):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
