import contextlib
import functools
import gc
import weakref

import pytest
import torch
from offloading import MODELS, host, layers, moved, noted_copies, pinned_room, real_model  # noqa: F401
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr
from headrace import _native
from headrace.torch._offload import _clock, _copies, _history

everything = functools.partial(hr.torch.offload_activations, fraction=1, min_bytes=256)
ROWS, ACTIVATION = 128, 128 * 64 * 4


def gradients(model, loss_of, context, steps=2):
    torch.manual_seed(1)
    found = []
    for _ in range(steps):
        model.zero_grad()
        with context():
            loss = loss_of()
        loss.backward()
        found.append([loss.detach(), *(each.grad for each in model.parameters())])
    return found


def assert_as_plain(model, loss_of, context=everything, steps=2):
    wanted = gradients(model, loss_of, contextlib.nullcontext, steps)
    assert_same(gradients(model, loss_of, context, steps), wanted)


def loss_on(model, device, rows=ROWS):
    return model(torch.randn(rows, 64, device=device)).square().mean()


@pytest.mark.parametrize("name", MODELS)
def test_real_models_get_the_plain_gradients(device, copies, name):
    model, loss_of = real_model(name, device)
    assert_as_plain(model, loss_of, functools.partial(everything, min_bytes=4096))
    assert moved(copies, "in") > 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpointed_layers_offload_only_their_inputs(device, copies, reentrant, backward_inside):
    model = layers(device)

    def loss_of():
        x = torch.randn(ROWS, 64, device=device, requires_grad=True) * 2
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant) * 2
        if backward_inside:
            x.sum().backward()
            return model[0][0].bias.sum()
        return x.sum()

    assert_as_plain(model, loss_of, steps=1)
    assert moved(copies, "out") == moved(copies, "in") == 5 * ACTIVATION


def test_the_memory_is_freed_during_the_forward_pass(device):
    model, storages = layers(device, depth=12), []
    for block in model:
        block.register_forward_hook(lambda *a: storages.append(weakref.ref(a[2].untyped_storage())))
    with everything():
        loss = loss_on(model, device)
        assert [each() for each in storages[:9]] == [None] * 9
    loss.backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_parameters_and_their_views_stay(device, copies, frozen):
    model = layers(device).requires_grad_(not frozen)
    with everything(min_bytes=8192):
        model(torch.randn(2, 64, device=device, requires_grad=True)).sum().backward()
    assert not copies


def test_the_weights_that_autocast_caches_stay(device, copies):
    model = layers(device)

    def loss_of():
        with torch.autocast(device.type, torch.bfloat16):
            return loss_on(model, device, rows=16)

    assert_as_plain(model, loss_of)
    assert {size for _, size in copies} == {16 * 64 * 2}


def test_aliases_move_once_and_keep_their_strides(device, copies):
    weight, seen = nn.Parameter(torch.randn(64, 96, device=device)), []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            (x,), (again,) = ctx.saved_tensors, ctx.saved_tensors
            seen.append((x.stride(), x.storage_offset()))
            return x * again * gradient

    def loss_of():
        whole = weight * 2
        q, k, v = whole.chunk(3, dim=1)
        parts = [q, k.t(), v[1::2], whole[3].expand(4, -1)]
        return sum(map(Noting.apply, parts)) + (weight + 1).sin().sum()

    assert_as_plain(nn.ParameterList([weight]), loss_of, steps=1)
    assert seen[:4] == seen[4:]
    assert copies == [("out", weight.nbytes), ("in", weight.nbytes)]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_parts_of_one_storage_may_be_written_after_others_are_saved(device, kind):
    cell = kind(64, 64).to(device)

    def loss_of():
        state = None
        for x in torch.randn(6, 32, 64, device=device):
            state = cell(x, state)
        return state[0].sum()

    assert_as_plain(cell, loss_of)


def test_a_kernel_may_fill_a_buffer_part_by_part_unseen_by_autograd(device):
    model = layers(device)

    def loss_of():
        total, buffer = 0, torch.zeros(len(model), ROWS, 64, device=device)
        for index, block in enumerate(model):
            buffer.data[index].normal_()
            total += block(buffer[index]).sum()
        return total

    assert_as_plain(model, loss_of, steps=1)


def test_a_tensor_that_its_operation_fills_after_saving_it(device):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.RReLU()) for _ in range(6)))
    assert_as_plain(model.to(device), lambda: loss_on(model, device))


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("dropped", [False, True])
def test_a_later_write_raises_autograds_error(device, rows, dropped):
    model = layers(device)
    with everything(min_bytes=1024):
        hidden = model[0](torch.randn(rows, 64, device=device))
        loss = model[1:](hidden).sum()
    hidden.detach().add_(1)
    if dropped:
        del hidden
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_between_forward_and_backward_raises_autograds_error(device):
    model = layers(device)
    with everything():
        loss = loss_on(model, device)
    with torch.no_grad():
        model[2][0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_retained_graph_and_a_double_backward(device, copies):
    model = layers(device)

    def loss_of():
        x = torch.randn(ROWS, 64, device=device, requires_grad=True)
        out = model(x).sum()
        out.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(out, x, create_graph=True)
        return model(slope).square().sum()

    assert_as_plain(model, loss_of, steps=3)
    assert moved(copies, "in") > 0


def test_graphs_may_be_used_in_any_order_or_never(device):
    model = layers(device)

    def run(context):
        torch.manual_seed(1)
        model.zero_grad()
        for order in ([0, 1, 2], [2, 0], [], [1]):
            losses = []
            for rows in (ROWS, 100, ROWS):
                with context():
                    losses.append(loss_on(model, device, rows))
            for index in order:
                losses[index].backward()
        return [each.grad for each in model.parameters()]

    assert_same(run(lambda: everything(fraction=None)), run(contextlib.nullcontext))


def test_a_forward_pass_with_no_backward_frees_everything(device):
    model = layers(device)
    gc.disable()
    try:
        with everything():
            out = model(torch.randn(ROWS, 64, device=device))
        storage = weakref.ref(out.untyped_storage())
        del out
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_unusual_tensors_stay(device):
    class Tagged(torch.Tensor):
        pass

    weight = nn.Parameter(torch.randn(64, 64, device=device))

    def loss_of():
        x = (weight * 2).as_subclass(Tagged).sin().as_subclass(torch.Tensor)
        z = torch.complex(x, weight)
        sparse = torch.eye(64, device=device).to_sparse()
        nested = torch.nested.as_nested_tensor([weight, weight[:9]]).relu().unbind()[1].sum()
        return torch.sparse.mm(sparse, (z.conj() * z.exp()).real).cos().sum() + nested

    assert_as_plain(nn.ParameterList([weight]), loss_of)


def test_a_compiled_model(device, copies):
    model = layers(device)
    for block in model:
        block.compile(backend="aot_eager")
    assert_as_plain(model, lambda: loss_on(model, device))
    assert moved(copies, "in") > 0


def test_what_exceeds_the_pinned_budget_stays(device):
    model, context = layers(device), everything()
    with pinned_room(2 * ACTIVATION):
        assert_as_plain(model, lambda: loss_on(model, device), lambda: context, steps=1)
    assert context.offloaded_bytes == 2 * ACTIVATION


def test_idle_buffers_make_room_for_other_pinned_memory(device):
    model = layers(device)
    with pinned_room(4 * ACTIVATION):
        gradients(model, lambda: loss_on(model, device), everything)
        _native.wait_for_current_streams()
        _native.Reservation(2 * ACTIVATION)


def test_the_link_is_measured_even_if_the_first_step_has_filled_the_budget(device):
    model = layers(device, depth=24)
    with pinned_room(20 << 20):
        gradients(model, lambda: loss_on(model, device, rows=4096), everything, steps=1)
        _native.wait_for_current_streams()
        assert _history.link_of(device).rate() > 0


def offloaded_in_steps(device, monkeypatch, rate, rows=(ROWS,) * 3, **options):
    """Gives the activations that each step offloads, if each event takes one second."""
    monkeypatch.setattr(_history.Link, "rate", lambda _: rate * ACTIVATION)
    measured = _clock.Clock.intervals
    monkeypatch.setattr(_clock.Clock, "intervals", lambda self: [1.0] * len(measured(self)))
    monkeypatch.setattr(_clock.Clock, "stalled", lambda _: 0.0)
    model, counts = layers(device, depth=40), []
    kept = torch.randn(max(rows), 64, device=device)
    for count in rows:
        with hr.torch.offload_activations(min_bytes=256, **options) as offload:
            loss = model(kept[:count] if len(set(rows)) == 1 else kept[:count] * 2).sum()
        loss.backward()
        loss.item()
        counts.append(offload.offloaded_bytes / (count * 256))
    return counts


@pytest.mark.parametrize(("rate", "least", "most"), [(100, 33, 37), (0.25, 7, 9), (0.001, 0, 0)])
def test_later_steps_offload_what_the_link_carries(device, monkeypatch, rate, least, most):
    first, *later = offloaded_in_steps(device, monkeypatch, rate)
    assert first == 40
    assert least <= later[0] == later[1] <= most


def test_a_fraction_ignores_the_link_and_what_is_kept_alive(device, monkeypatch):
    assert offloaded_in_steps(device, monkeypatch, 0.001, fraction=0.25) == [40, 10, 10]


def test_a_new_batch_size_starts_from_a_near_ones_plan(device, monkeypatch):
    first, *later = offloaded_in_steps(device, monkeypatch, 0.25, rows=(128, 96, 170, 128))
    assert max(later) < first / 2


def test_leaving_out_the_wait_for_a_fetch_changes_the_gradients(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("a device's copies cannot be made to lag")
    model, join = layers(device, depth=24), _copies.Copy.join
    wanted = gradients(model, lambda: loss_on(model, device), contextlib.nullcontext)
    lagging, launch = hr.Stream("cpu"), _copies.Copy.__init__
    large = torch.zeros(2, 1 << 21)

    def launch_late(self, on_device, on_host, to_host):
        if not to_host:
            on_device[0].zero_()
            hr.copy(large[0], large[1], stream=lagging)
            hr.copy(on_device[0], torch.zeros_like(on_device[0]), stream=lagging)
        launch(self, on_device, on_host, to_host)

    monkeypatch.setattr(_copies.Copy, "__init__", launch_late)
    assert_same(gradients(model, lambda: loss_on(model, device), everything), wanted)
    in_forward = lambda: torch._C._current_graph_task_id() == -1  # noqa: E731
    monkeypatch.setattr(_copies.Copy, "join", lambda self: in_forward() and join(self))
    with pytest.raises(AssertionError):
        assert_same(gradients(model, lambda: loss_on(model, device), everything), wanted)


def test_nothing_moves_on_the_host_by_default(copies, monkeypatch):
    monkeypatch.delenv("HEADRACE_REORDER", raising=False)
    model = layers("cpu")
    assert_as_plain(model, lambda: loss_on(model, "cpu"))
    assert not copies


@pytest.mark.parametrize("options", [{"fraction": 1.5}, {"fraction": "all"}, {"min_bytes": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(hr.UsageError, match=next(iter(options))):
        hr.torch.offload_activations(**options)
