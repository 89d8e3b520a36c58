import importlib.util
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest
import safetensors.numpy
from paddle import nn, optimizer
from training import Net, adamw, bits, job, seed, train

import headrace as hr
from headrace.paddle import _memory

FIXTURES = Path(__file__).parents[1] / "fixtures"


def stock(kind, **options):
    return lambda parameters: kind(learning_rate=0.01, parameters=parameters, **options)


def in_groups(parameters):
    groups = [{"params": parameters[:3], "weight_decay": 0.1}, {"params": parameters[3:]}]
    return optimizer.AdamW(0.01, parameters=groups)


PLAIN = set(optimizer.__all__) - {"Optimizer", "LBFGS"}
OPTIMIZERS = {
    "scheduled AdamW": adamw,
    "groups": in_groups,
    "multi-tensor": stock(optimizer.Adam, use_multi_tensor=True),
    "AMSGrad": stock(optimizer.Adam, amsgrad=True, name="named"),
    "LookAhead": lambda each: paddle.incubate.LookAhead(stock(optimizer.Adam)(each), k=2),
    **{name: stock(getattr(optimizer, name)) for name in sorted(PLAIN)},
}


def test_pytorch_is_absent():
    assert importlib.util.find_spec("torch") is None


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fresh_job_resumes_exactly_though_generated_names_have_moved_on(ckpt, name):
    def steps(first, end):  # the multi-tensor kernel needs every gradient at every step
        return [3 * step + 1 if name == "multi-tensor" else step for step in range(first, end)]

    make = partial(job, OPTIMIZERS[name])
    first, second = make(), make()
    assert first["model"].first.weight.name != second["model"].first.weight.name
    train(first, steps(0, 3))
    ckpt.save(2, first)
    train(first, steps(3, 7))

    assert ckpt.restore(second) == 2
    train(second, steps(3, 7))
    assert bits(second["model"]) == bits(first["model"])


@pytest.mark.parametrize("saved_after", [0, 1, 3])
@pytest.mark.parametrize("set_to_zero", [True, False])
def test_a_job_rolls_back_exactly(ckpt, saved_after, set_to_zero):
    state = job()
    train(state, range(saved_after), set_to_zero)
    ckpt.save(0, state)
    train(state, range(saved_after, 6), set_to_zero)
    expected = bits(state["model"])
    ckpt.restore(state)
    train(state, range(saved_after, 6), set_to_zero)
    assert bits(state["model"]) == expected


def test_saving_changes_nothing_that_training_computes(ckpt):
    ends = []
    for saves in (False, True):
        seed(1)
        state = job()
        for step in range(4):
            if saves:
                ckpt.save(step, state)
            train(state, [step])
        ends.append(bits(state["model"]))
    assert ends[0] == ends[1]


def test_no_later_write_reaches_a_checkpoint(ckpt, monkeypatch):
    monkeypatch.setenv("HEADRACE_REORDER", "7")
    model = nn.Linear(512, 512)
    optim = optimizer.Adam(parameters=model.parameters())
    model(paddle.ones([1, 512])).sum().backward()
    optim.step()
    before, alias = model.weight.numpy(), np.from_dlpack(model.weight.detach())
    ckpt.save(0, {"model": model, "optim": optim})
    model.weight.set_value(paddle.zeros([512, 512]))
    optim.step()
    assert (alias != before).any()
    saved = ckpt.load()
    assert (saved["model"]["weight"].numpy() == before).all()
    assert saved["optim"]["state"]["model.weight"]["beta1_pow_acc"].item() == pytest.approx(0.81)


def test_moments_follow_their_layer_when_the_order_changes(ckpt):
    first, second = job(), job(order=("second", "first"))
    train(first, range(2))
    ckpt.save(1, first)
    train(first, range(2, 4))
    ckpt.restore(second)
    train(second, range(2, 4))
    assert bits(second["model"]) == bits(first["model"])


def half_job(dtype=paddle.bfloat16, multi_precision=True):
    """As `amp.decorate(level="O2")` leaves it, which does nothing on the CPU."""
    model = nn.Linear(3, 2).to(dtype=dtype)
    optim = optimizer.Momentum(0.1, parameters=model.parameters(), multi_precision=multi_precision)
    return {"model": model, "optim": optim}


def make_state(optim):
    """The first thing that a step does. The rest has no half-precision kernels on the CPU."""
    optim._create_accumulators(
        paddle.base.default_main_program().global_block(), optim._param_groups
    )


@pytest.mark.parametrize("dtype", [paddle.bfloat16, paddle.float16])
def test_master_weights_and_their_moments_are_where_the_next_step_looks(ckpt, dtype):
    def held(state):
        optim, weight = state["optim"], state["model"].weight
        return optim._master_weights[weight.name], optim._get_accumulator_master("velocity", weight)

    first, second = half_job(dtype), half_job(dtype)
    make_state(first["optim"])
    for each in held(first):
        each.set_value(paddle.randn([3, 2]))
    ckpt.save(0, first)
    ckpt.restore(second)
    make_state(second["optim"])
    assert bits(second["model"]) == bits(first["model"])
    assert [each.tolist() for each in held(second)] == [each.tolist() for each in held(first)]
    with pytest.raises(hr.MismatchError, match="was saved with multi_precision=True"):
        ckpt.restore(half_job(dtype, multi_precision=False))


def test_a_loss_scaler_a_scheduler_and_a_changed_rate_come_back(ckpt):
    def make():
        scaler = paddle.amp.GradScaler(enable=False)
        # On the CPU its constructor turns it off.
        vars(scaler).update(
            _enable=True,
            _scale=paddle.to_tensor([8.0]),
            _incr_ratio=2.0,
            _decr_ratio=0.5,
            _incr_every_n_steps=2,
            _decr_every_n_nan_or_inf=1,
            _incr_count=0,
            _decr_count=0,
            _cache_found_inf=False,
        )
        plateau = optimizer.lr.ReduceOnPlateau(1.0, patience=0)
        return job(stock(optimizer.SGD)) | {"scaler": scaler, "plateau": plateau}

    first, second = make(), make()
    for loss in (1.0, 2.0, 3.0):
        first["scaler"]._update()
        first["plateau"].step(loss)
    first["optim"].set_lr(0.125)
    ckpt.save(0, first)
    ckpt.restore(second)
    assert (second["scaler"]._scale.item(), second["scaler"]._incr_count) == (16, 1)
    assert second["plateau"].state_dict() == first["plateau"].state_dict()
    assert second["optim"].get_lr() == 0.125


def test_lbfgs_resumes(ckpt):
    def make():
        model = nn.Linear(3, 1)
        return {"model": model, "optim": optimizer.LBFGS(0.1, 2, parameters=model.parameters())}

    def step(state):
        def closure():
            state["optim"].clear_grad()
            loss = (state["model"](paddle.eye(3)) - 2).pow(4).sum()
            loss.backward()
            return loss

        state["optim"].step(closure)

    first, second = make(), make()
    step(first)
    ckpt.save(0, first)
    ckpt.restore(second)
    step(first)
    step(second)
    assert bits(second["model"]) == bits(first["model"])


def test_it_goes_with_paddles_own_state_dicts_both_ways(ckpt, tmp_path):
    def make():
        with paddle.utils.unique_name.guard():
            return job()

    first = make()
    with paddle.utils.unique_name.guard():
        train(first, range(3))
    paddle.save(first["optim"].state_dict(), str(tmp_path / "optim"))
    names = first["optim"].state_dict().keys()

    loaded = make()  # its moments are not taken up until its next step
    loaded["optim"].set_state_dict(paddle.load(str(tmp_path / "optim")))
    ckpt.save(0, first | {"model": loaded["model"], "optim": loaded["optim"]})
    last = make()
    with paddle.utils.unique_name.guard():
        ckpt.restore(last)
    assert last["optim"].state_dict().keys() == names
    for name in names - {"LR_Scheduler"}:
        assert last["optim"].state_dict()[name].equal_all(first["optim"].state_dict()[name])


def test_what_subclasses_add_to_their_state_dicts_comes_back(ckpt):
    def counting(base):
        class Counting(base):
            count = 0

            def state_dict(self):
                return super().state_dict() | {"count": self.count}

            def set_state_dict(self, state):
                self.count = state.pop("count")
                super().set_state_dict(state)

        return Counting

    def make():
        model = counting(Net)()
        optim = stock(counting(optimizer.Adam))(model.parameters())
        return {"model": model, "optim": optim, "rng": hr.paddle.Rng()}

    first, second = make(), make()
    train(first, range(2))
    first["model"].count, first["optim"].count = 3, 4
    ckpt.save(0, first)
    train(first, [2])
    ckpt.restore(second)
    assert (second["model"].count, second["optim"].count) == (3, 4)
    train(second, [2])
    assert second["model"].first.weight.equal_all(first["model"].first.weight)


def test_mismatches_are_named_before_anything_is_written(ckpt):
    state = job()
    train(state, range(2))
    ckpt.save(0, state)
    other = job(stock(optimizer.AdamW))
    other["model"].second = nn.Linear(6, 7)
    before = bits(other["model"])
    with pytest.raises(hr.MismatchError, match=r"(?s)(?=.*model.second.weight)(?=.*a scheduler)"):
        ckpt.restore(other)
    assert bits(other["model"]) == before
    with pytest.raises(hr.MismatchError, match="is a SGD, but was saved as a AdamW"):
        ckpt.restore(job(stock(optimizer.SGD)))
    with pytest.raises(hr.MismatchError, match="needs its model in the same state"):
        ckpt.restore({"optim": job()["optim"]})


def test_a_save_is_refused_after_a_step_was_cut_short(ckpt, monkeypatch):
    state = job()
    ckpt.save(0, state)
    with monkeypatch.context() as patch:
        patch.setattr(state["optim"], "_finish_update", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(state, [1])
    with pytest.raises(hr.UsageError, match="in the middle of a step of AdamW"):
        ckpt.save(1, state)
    ckpt.restore(state)
    assert ckpt.save(1, state).result().exists()


def test_tensors_of_every_dtype_and_layout_load_as_they_were(ckpt):
    def raw(tensor):
        return tensor.dtype, list(tensor.shape), tensor.numpy().tobytes()

    grid = paddle.arange(24, dtype="float32").reshape([4, 6])
    tensors = {name: grid.astype(dtype) for name, dtype in _memory.DTYPES.items()}
    tensors |= {"view": grid.t()[1::2], "scalar": grid[1, 2], "empty": paddle.empty([0, 3])}
    parameter = paddle.create_parameter([2], "float32")
    ckpt.save(0, {"tensors": tensors, "parameter": parameter})
    saved = ckpt.load()
    assert {k: raw(v) for k, v in saved["tensors"].items()} == {
        k: raw(v) for k, v in tensors.items()
    }
    assert type(saved["parameter"]) is type(parameter)
    assert raw(saved["parameter"]) == raw(parameter)
    assert not saved["parameter"].stop_gradient


def test_what_has_no_plain_elements_is_refused_by_its_path(ckpt):
    with paddle.LazyGuard():
        lazy = nn.Linear(2, 2)
    with pytest.raises(hr.UsageError, match=r"model\.weight: it is not initialized"):
        ckpt.save(0, {"model": lazy})
    with pytest.raises(hr.UsageError, match=r"data\.0: it is sparse"):
        ckpt.save(0, {"data": [paddle.eye(2).to_sparse_coo(2)]})


def test_the_weights_are_plain_safetensors_under_structural_names(ckpt):
    model = Net()
    stored = safetensors.numpy.load_file(
        ckpt.save(0, {"model": model}).result() / "model.safetensors"
    )
    expected = bits(model)
    del expected["head.weight"]  # tied to an earlier one
    assert {name: array.tobytes() for name, array in stored.items()} == expected


def test_stored_checkpoints_of_either_framework_open(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))
    state = {"model": model, "optim": optimizer.Adam(parameters=model.parameters())}
    shutil.copytree(FIXTURES / "format-1-paddle", tmp_path / "run")
    assert hr.Checkpointer(tmp_path / "run").restore(state) == 5
    assert model[0].weight.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert state["optim"].get_lr() == 0.25
    assert (state["optim"]._get_accumulator("moment1", model[0].weight) == 0.5).all()

    of_torch = hr.Checkpointer(FIXTURES / "format-1").load(only="model")["model"]["0.weight"]
    assert of_torch.dtype == paddle.bfloat16
    assert of_torch.astype("float32").tolist() == [[1, 1], [1, 1]]


def restarts():
    return optimizer.lr.CosineAnnealingWarmRestarts(0.1, 2, 2)


@pytest.mark.parametrize("make", [restarts, lambda: optimizer.lr.LinearWarmup(restarts(), 2, 0, 1)])
def test_a_scheduler_resumes_in_the_middle_of_its_cycle(ckpt, make):
    def rates(scheduler):
        return [scheduler.step() or scheduler() for _ in range(7)]

    live, fresh = make(), make()
    rates(live)
    ckpt.save(1, {"sched": live})
    ckpt.restore({"sched": fresh})
    assert rates(fresh) == rates(live)


def test_an_optimizer_of_thousands_of_parameters_gets_its_gradients_back(ckpt):
    weights = nn.ParameterList([paddle.create_parameter([1], "float32") for _ in range(2000)])
    state = {"model": weights, "optim": optimizer.SGD(parameters=weights.parameters())}
    weights[7].sum().backward()
    ckpt.save(1, state).wait()
    weights[8].sum().backward()
    ckpt.restore(state)
    assert [index for index, each in enumerate(weights) if each.grad is not None] == [7]


def test_an_optimizer_may_list_a_parameter_twice(ckpt):
    def make():
        layer = nn.Linear(2, 2)
        return {"model": layer, "optim": optimizer.Adam(parameters=2 * layer.parameters())}

    def step(state):
        state["model"](paddle.ones([1, 2])).square().sum().backward()
        state["optim"].step()
        state["optim"].clear_grad()
        return state["model"].weight.tolist()

    live, fresh = make(), make()
    step(live)
    ckpt.save(1, live)
    ckpt.restore(fresh)
    assert step(fresh) == step(live)


def test_parameters_that_only_the_optimizer_holds_are_saved_with_it(ckpt):
    def make():
        model, outside = Net(), nn.Linear(2, 3)
        return {"model": model, "optim": adamw(model.parameters() + outside.parameters())}, outside

    (saved, theirs), (fresh, ours) = make(), make()
    ckpt.save(0, saved)
    ckpt.restore(fresh)
    assert bits(ours) == bits(theirs)


def test_a_layers_own_loader_may_reset_it_and_gets_its_objects(ckpt):
    class Resets(nn.Linear):
        def state_dict(self, *args, **kwargs):
            return super().state_dict(*args, **kwargs) | {"schedule": self.schedule}

        def set_state_dict(self, state):
            self.weight.set_value(paddle.zeros([2, 2]))
            self.weight.set_value(state["weight"])
            self.schedule = state["schedule"]

    saved, fresh = Resets(2, 2), Resets(2, 2)
    saved.schedule, fresh.schedule = (optimizer.lr.StepDecay(0.1, 2) for _ in range(2))
    saved.schedule.step()
    ckpt.save(0, {"model": saved})
    ckpt.restore({"model": fresh})
    assert fresh.weight.equal_all(saved.weight)
    assert fresh.schedule.last_epoch == 1


def test_a_flat_history_is_refused_for_reordered_parameters(ckpt):
    ckpt.save(0, job(lambda each: optimizer.LBFGS(parameters=each)))
    with pytest.raises(hr.MismatchError, match="in the saved order"):
        ckpt.restore(job(lambda each: optimizer.LBFGS(parameters=each[::-1])))
