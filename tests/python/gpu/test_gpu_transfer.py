import pytest
import torch
from support import assert_same

import headrace as hr

pytestmark = pytest.mark.gpu


def stall():
    """Keeps the current stream busy for about half a second, and gives an event after that."""
    torch.cuda._sleep(1_000_000_000)
    return torch.cuda.current_stream().record_event()


def noise(*shape, dtype=torch.int32):
    return torch.randint(120, shape, device="cuda").to(dtype)


def host_like(tensor, pinned):
    return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=pinned)


def joined(tensors):
    """To compare them with one wait, which on a shared GPU can take milliseconds."""
    return torch.cat([each.flatten() for each in tensors])


VIEWS = {
    "whole": lambda t: t,
    "transposed": torch.t,
    "window": lambda t: t[3:-5, 1:-2],
    "column": lambda t: t[:, 7],
    "empty": lambda t: t[:0],
}


@pytest.mark.sanitize
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_any_layout_goes_to_the_host_and_back(view, pinned, dtype):
    source = noise(301, 257, dtype=dtype)
    host, back = host_like(source, pinned), torch.zeros_like(source)
    hr.offload(view(source), view(host))
    hr.reload(view(host), "cuda", view(back)).result()  # with no wait in between
    expected = torch.zeros_like(source)
    view(expected).copy_(view(source))
    assert torch.equal(back, expected)


@pytest.mark.parametrize("pinned", [True, False])
def test_a_long_copy_follows_the_current_stream_and_does_not_block(pinned):
    source = noise(50_000_001)
    host, back = host_like(source, pinned), torch.zeros_like(source)
    hr.reload(hr.offload(source, host).result(), "cuda", back).wait()  # pools, pins and kernels
    source.add_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        busy = stall()
        source.add_(1)
        down = hr.offload(source, host)
        up = hr.reload(host, "cuda", back)
        assert not down.done()
        assert not busy.query()
        assert torch.equal(up.result(), source)
    assert torch.equal(down.result(), source.cpu())


@pytest.mark.sanitize
@pytest.mark.parametrize("shapes", [[(16, 4)] * 1000, [(i % 7, i % 5 + 1) for i in range(3000)]])
def test_many_small_tensors_go_as_one_batch(shapes):
    tensors = [noise(*shape) for shape in shapes]
    hosts = hr.offload(tensors).result()
    assert hosts[1].is_pinned()
    for copies in (hosts, hr.reload(hosts, "cuda").result()):
        assert [each.shape for each in copies] == shapes
        assert_same(joined(copies), joined(tensors))


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.numpy])
def test_a_copy_on_the_host_follows_the_stream_that_fills_its_pinned_source(view):
    source = noise(1 << 20)
    pinned = host_like(source, True)
    hr.copy(host_like(source, False), pinned).wait()
    busy = stall()
    pinned.copy_(source, non_blocking=True)
    task = hr.copy(host_like(source, False), view(pinned))
    assert not busy.query()
    assert torch.equal(task.result(), source.cpu())


def test_a_dropped_source_is_not_reused_under_the_copy():
    side = hr.Stream("cuda")
    hr.offload(torch.empty(1 << 28, device="cuda"), stream=side)
    source = torch.full((1 << 20,), 7, device="cuda")
    task = hr.offload(source, stream=side)
    del source
    torch.zeros(1 << 20, dtype=torch.int64, device="cuda")
    assert (task.result() == 7).all()


def test_wait_on_orders_a_stream_without_blocking_the_host():
    source = noise(1 << 26)
    expected, host = source.cpu(), host_like(source, True)
    hr.offload(source.clone().zero_(), host).wait()  # loading a kernel would wait for the stall
    busy = stall()
    task = hr.offload(source, host)
    task.wait_on()
    source.zero_()
    assert not busy.query()
    assert torch.equal(task.result(), expected)


# The narrowest and the widest elements are enough for the sanitizer, under which these are slow.
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.uint8, marks=pytest.mark.sanitize),
        torch.bfloat16,
        torch.float32,
        pytest.param(torch.complex128, marks=pytest.mark.sanitize),
    ],
)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("count", [1, 5, 700])
def test_concat_and_split_agree_with_torch(dtype, axis, count):
    pieces = []
    for i in range(count):
        shape = [6, 33, 16]
        shape[axis] = (3 * i + 5) % 11
        pieces.append(
            noise(*shape[::-1], dtype=dtype).permute(2, 1, 0)
            if i % 3 == 1
            else noise(*shape, dtype=dtype)
        )
    whole = hr.concat(pieces, axis).result()
    assert torch.equal(whole, torch.cat(pieces, axis))
    outs = list(map(torch.zeros_like, pieces))
    hr.split(whole, outs, axis, stream=torch.cuda.current_stream())
    assert torch.equal(torch.cat(outs, axis), whole)


@pytest.mark.parametrize("rows", [2**30 - 1, 2**30 + 1, 2**31 + 1])
def test_tall_narrow_tensors_are_right_around_two_to_the_31(rows):
    columns = [torch.randint(256, (rows, 1), dtype=torch.uint8, device="cuda") for _ in range(2)]
    whole = hr.concat(columns, 1).result()
    outs = hr.split(whole, list(map(torch.zeros_like, columns)), 1).result()
    for i, column in enumerate(columns):
        assert torch.equal(whole[:, i : i + 1], column)
        assert torch.equal(outs[i], column)


def test_mixed_devices_and_an_exhausted_pinned_budget_are_refused():
    on_device = noise(1 << 20)
    with pytest.raises(hr.UsageError, match="must be on one device"):
        hr.concat([on_device, on_device.cpu()])
    with pytest.raises(hr.UsageError, match="out is on cuda"):
        hr.offload(on_device, torch.empty_like(on_device))
    hr.set_pinned_budget(6 << 20)
    try:
        first = hr.offload(on_device).result()
        with pytest.raises(hr.OutOfMemoryError, match="budget"):
            hr.offload(on_device)
        del first
        assert torch.equal(hr.offload(on_device).result(), on_device.cpu())
    finally:
        hr.set_pinned_budget(1 << 40)


def test_a_device_fault_fails_pending_tasks_with_its_cause(script):
    code = """
        import torch
        source = torch.ones(1 << 26, device="cuda")
        bad = torch.tensor([1 << 30], device="cuda")
        host = hr.offload(source).result()
        source[bad - bad].item()
        torch.cuda._sleep(1_000_000_000)
        source[bad]
        for task in [hr.offload(source, host), hr.offload(source, torch.empty(1 << 26))]:
            try:
                task.wait()
            except hr.DeviceError as error:
                print("raised", error)
        os._exit(0)
    """
    raised = [line for line in script(code).splitlines() if line.startswith("raised")]
    assert len(raised) == 2
    assert all("assert" in line.lower() for line in raised)
