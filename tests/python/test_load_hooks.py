"""The hooks of modules and optimizers act on a restore as they do on `load_state_dict`."""

import copy

import pytest
import torch
from launch import on_ranks
from support import Job, assert_same
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import headrace as hr


def named(name):
    return nn.Sequential(nn.ModuleDict({name: nn.Linear(4, 4), "kept": nn.Linear(4, 4)}))


def rename(_module, state, prefix, *_):
    for key in [key for key in state if key.startswith(f"{prefix}old.")]:
        state[key.replace("old.", "new.")] = state.pop(key)


def renaming():
    model = named("new")
    model[0].register_load_state_dict_pre_hook(rename)
    return model


def keeping_its_own():
    def drop(_module, state, prefix, *_):
        del state[f"{prefix}weight"]

    model = named("old")
    model[0].old.register_load_state_dict_pre_hook(drop)
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return model


def tolerant():
    def forgive(_module, keys):
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    model = named("new")
    model.register_load_state_dict_post_hook(forgive)
    return model


class Grown(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        for name, own in self.named_parameters(prefix[:-1]):
            state[name] = torch.cat([state[name], own[len(state[name]) :]])
        super()._load_from_state_dict(state, prefix, *rest)


def grown():
    model = named("old")
    model[0].old = Grown(4, 6)
    return model


class Lenient(nn.Sequential):
    def load_state_dict(self, state, strict=True):  # noqa: ARG002
        return super().load_state_dict(state, strict=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make", [renaming, keeping_its_own, tolerant, grown, lambda: Lenient(*named("new"))]
)
def test_a_module_ends_as_after_load_state_dict(ckpt, make):
    saved, ours = named("old"), make()
    stock = copy.deepcopy(ours)
    stock.load_state_dict(saved.state_dict())
    ckpt.save(0, {"model": saved})
    ckpt.restore({"model": ours})
    assert_same(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    "wrap", [checkpoint_wrapper, nn.DataParallel, torch.compile(backend="eager")]
)
def test_moments_follow_a_parameter_that_a_hook_renames_below_a_wrapper(ckpt, wrap):
    old, new = named("old"), renaming()
    saved, job = Job(old), Job(nn.Sequential(wrap(new[0])))
    sum(each.square().sum() for each in old.parameters()).backward()
    saved.optim.step()
    ckpt.save(0, saved.state)
    ckpt.restore(job.state)
    assert_same(list(new.parameters()), list(old.parameters()))
    assert_same(job.snapshot()[1], saved.snapshot()[1])


@on_ranks(2)
def test_hooks_get_sharded_tensors(rank, size, folder):  # noqa: ARG001
    saved, fresh = fully_shard(named("old")), fully_shard(renaming())
    with hr.Checkpointer(folder / "run") as ckpt:
        ckpt.save(0, {"model": saved})
        ckpt.restore({"model": fresh})
    assert_same(*([each.to_local() for each in model.parameters()] for model in (fresh, saved)))


def test_what_the_hooks_leave_unmatched_is_a_mismatch(ckpt):
    saved = named("other")
    saved[0].kept = nn.Linear(5, 4)
    ckpt.save(0, {"model": saved})
    with pytest.raises(hr.MismatchError, match=r"size mismatch for 0\.kept\.weight"):
        ckpt.restore({"model": renaming()})
    model = renaming()
    with pytest.warns(UserWarning, match=r"size mismatch for 0\.kept\.weight"):
        ckpt.restore({"model": model}, strict=False)
    assert_same(model[0].kept.bias, saved[0].kept.bias)

    ckpt.save(1, {"model": named("other")})
    words = (
        r"model\.0\.new\.bias is not in the checkpoint.*model\.0\.other\.bias is not in the state"
    )
    with pytest.raises(hr.MismatchError, match=words):
        ckpt.restore({"model": renaming()})


def test_keys_that_no_hook_sees_are_checked_before_any_write(ckpt):
    ckpt.save(0, {"model": named("old").append(nn.Linear(1, 1))})
    model = renaming()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(hr.MismatchError, match=r"model\.1\.weight is not in the state"):
        ckpt.restore({"model": model})
    assert_same(model.state_dict(), before)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("kind", [nn.Linear, Versioned])
def test_a_layer_is_told_the_version_that_was_saved(ckpt, kind):
    saved, fresh = kind(3, 3), Versioned(3, 3)
    ckpt.save(0, {"model": nn.DataParallel(nn.Sequential(saved))})
    ckpt.restore({"model": nn.Sequential(checkpoint_wrapper(fresh))})
    assert torch.equal(fresh.weight, saved.weight if kind is Versioned else saved.weight.T)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pytorchs_own_upgrades_of_old_files_work(ckpt):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3))
    weights = {k: v for k, v in old.state_dict().items() if "num_batches" not in k}
    ckpt.save(0, {"model": weights})
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3))
    ckpt.restore({"model": new})
    assert torch.equal(new[0].weight, old[0].weight)


def test_an_optimizers_hooks_may_adapt_its_groups(ckpt):
    def add_parameters(optimizer, state):
        (group,) = state["param_groups"]
        group["params"] = list(range(len(optimizer.param_groups[0]["params"])))

    saved, loads = Job(nn.Linear(4, 4)).train(), []
    ckpt.save(0, saved.state)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW([*model.parameters(), nn.Parameter(torch.ones(1))])
    optimizer.register_load_state_dict_pre_hook(add_parameters)
    optimizer.register_load_state_dict_post_hook(loads.append)
    ckpt.restore({"model": model, "optim": optimizer})
    assert_same(optimizer.state_dict()["state"], saved.optim.state_dict()["state"])
    assert loads == [optimizer]


def test_an_optimizers_hooks_see_only_the_saved_settings(ckpt):
    def upgrade(_optimizer, state):
        state["param_groups"][0].setdefault("added", "by the hook")

    ckpt.save(0, Job(nn.Linear(4, 4)).train().state)
    job = Job(nn.Linear(4, 4))
    job.optim.param_groups[0].update(added="new", other="new")
    job.optim.register_load_state_dict_pre_hook(upgrade)
    ckpt.restore(job.state)
    assert [job.optim.param_groups[0][key] for key in ("added", "other")] == ["by the hook", "new"]
