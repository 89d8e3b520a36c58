"""Checks that PyTorch's private names still behave as `headrace.torch._compat` assumes."""

import ctypes
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from private_names import private_names_outside, untested_names
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh, placement_types
from torchdata.stateful_dataloader import StatefulDataLoader

from headrace._base._private_names import find_private
from headrace.torch import _compat, _storage
from headrace.torch._distributed._process_group import ProcessGroup
from headrace.torch._distributed._work import Work


def test_no_other_file_uses_a_private_name():
    found = private_names_outside(_compat)
    del found["_storage.py"]  # This probe checks its own result.
    ours = {"_native", "_of", "_prepare_forward", "_finish_forward", "_mod"}
    assert {file: names - ours for file, names in found.items() if names - ours} == {}


def test_every_name_has_a_test():
    assert untested_names(_compat, __file__) == set()


def test_increment_version_counts_a_write_to_each_tensor():
    with torch.inference_mode():
        unversioned = torch.ones(1)
    tensor = torch.ones(1)
    _compat.increment_version((tensor, unversioned))
    assert tensor._version == 1


def test_a_blank_wrapper_has_the_form_and_runs_no_constructor():
    class Wrapper(torch.Tensor):
        __new__ = None
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    made = _compat.blank_wrapper(Wrapper, torch.half, [2, 3], [1, 2], torch.device("cpu"))
    assert type(made) is Wrapper
    assert (made.dtype, made.shape, made.stride()) == (torch.half, (2, 3), (1, 2))


def test_the_fields_of_a_tensor_are_found():
    assert _storage.tensor_offsets() is not None


def test_transformers_lists_the_keys_that_its_models_ignore():
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4, n_positions=4))
    assert any(re.search(each, "h.0.attn.bias") for each in _compat.obsolete_key_patterns(model))


def test_a_missing_function_raises_only_when_it_is_called():
    function = find_private(torch, "_C._absent")
    with pytest.raises(AttributeError, match=r"needs torch\._C\._absent"):
        function()


@pytest.mark.parametrize(
    ("ours", "base", "method"),
    [
        (ProcessGroup, dist.ProcessGroup, "_allgather_base"),
        (ProcessGroup, dist.ProcessGroup, "_reduce_scatter_base"),
        (ProcessGroup, dist.ProcessGroup, "_start_coalescing"),
        (ProcessGroup, dist.ProcessGroup, "_end_coalescing"),
        (ProcessGroup, dist.ProcessGroup, "_device_types"),
        (ProcessGroup, dist.ProcessGroup, "_get_backend"),
        (Work, dist.Work, "_source_rank"),
    ],
)
def test_overridden_methods_exist(ours, base, method):
    assert method in vars(ours)
    assert hasattr(base, method)


@pytest.mark.parametrize(
    ("function", "name", "parameters"),
    [
        (_compat.current_stream_handle, "_cuda_getCurrentRawStream", ["device"]),
        (_compat.has_context, "_cuda_hasPrimaryContext", ["device"]),
        (_compat.end_allocating_to_pool, "_cuda_endAllocateToPool", ["device", "mempool_id"]),
    ],
)
def test_cuda_signatures(function, name, parameters):
    stubs = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    signature = re.search(rf"def {name}\((.*?)\) ->", stubs, re.DOTALL)
    if signature or torch.__version__ >= "2.16":  # The stubs of 2.11 lack one of the functions.
        assert re.findall(r"(\w+):", signature[1]) == parameters
    assert not torch.backends.cuda.is_built() or function is getattr(torch._C, name)


def test_inductor_frees_workspaces_through_the_wrapper(monkeypatch):
    from torch._inductor import cudagraph_trees

    # Later releases have moved the function.
    inductor = sys.modules.get("torch._inductor.graph_tree_backend", cudagraph_trees)
    calls = []
    monkeypatch.setattr(
        torch._C, "_cuda_clearCublasWorkspaces", lambda: calls.append("freed"), raising=False
    )
    _compat.wrap_workspace_release(lambda release: calls.append("wrapper") or release())
    with inductor.clear_cublas_manager():
        assert calls == ["wrapper", "freed"]


def test_trees():
    assert _compat.tree_leaves({"a": [1, ("b",)]}) == [1, "b"]
    assert _compat.tree_map_only(int, str, {"a": [1, None]}) == {"a": ["1", None]}


def test_storages():
    tensor = torch.zeros(4)
    storage = tensor.untyped_storage()
    key = _compat.storage_id(storage)
    assert (_compat.storage_use_count(key), _compat.tensor_use_count(tensor)) == (2, 1)
    view = tensor[1:]
    assert (_compat.storage_use_count(key), _compat.tensor_use_count(tensor)) == (3, 2)
    assert _compat.storage_id(view.untyped_storage()) == key
    assert _compat.storage_address(view) == tensor.data_ptr()


def test_uncoalesced_sparse_tensors():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2, 3], [4], check_invariants=True)
    assert _compat.sparse_indices(tensor).tolist() == [[1, 1]]
    assert _compat.sparse_values(tensor).tolist() == [2, 3]


def test_dispatch_modes_and_schemas():
    schemas = []

    class Mode(_compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
            schemas.append(getattr(func, _compat.SCHEMA))
            return func(*args, **kwargs or {})

    tensor = torch.zeros(1)
    with Mode():
        tensor.neg_()
    assert [(s.name, s.arguments[0].alias_info.is_write) for s in schemas] == [("aten::neg_", True)]


@pytest.mark.parametrize("accumulates", [True, False])
def test_the_running_backward_pass(accumulates):
    leaf, seen = torch.ones((), requires_grad=True), []
    loss = leaf * 2

    def hook(_):
        seen.append(_compat.backward_pass_id() != -1)
        seen.append(_compat.running_node() is loss.grad_fn)
        _compat.queue_backward_callback(lambda: seen.append("end"))
        seen.append(_compat.backward_accumulates())

    loss.register_hook(hook)
    assert list(_compat.gradient_hooks(loss).values()) == [hook]
    loss.backward() if accumulates else torch.autograd.grad(loss, leaf)
    assert seen == [True, True, accumulates, "end"]
    assert _compat.backward_pass_id() == -1


def test_sequence_numbers_order_the_backward_pass():
    leaf, order = torch.ones((), requires_grad=True), []
    number = _compat.next_sequence_number()
    first, second = leaf * 2, leaf * 3
    assert _compat.next_sequence_number() == number + 2
    first.register_hook(lambda _: order.append("first"))
    second.register_hook(lambda _: order.append("second"))
    (first + second).backward()
    assert order == ["second", "first"]


def test_any_autocast():
    assert _compat.is_any_autocast_enabled() is False
    with torch.autocast("cpu"):
        assert _compat.is_any_autocast_enabled() is True


def test_a_generator_has_its_seed_near_its_address():
    generator = torch.Generator().manual_seed(0x123456789A)
    head = ctypes.string_at(_compat.generator_address(generator), 256)
    assert bytes(ctypes.c_uint64(0x123456789A)) in head


def test_wrapper_attributes():
    wrappers = [
        torch.compile(nn.Linear(1, 1), backend="eager"),
        checkpoint_wrapper(nn.Linear(1, 1)),
    ]
    names = {name for each in wrappers for name, _ in each.named_children()}
    fsdp_names = set(FullyShardedDataParallel.module.fget.__code__.co_names)
    assert names | (fsdp_names & {"_fsdp_wrapped_module"}) == _compat.WRAPPER_ATTRIBUTES


def test_module_state_methods():
    class Layer(nn.Module):
        def get_extra_state(self):
            return 1

    layer, calls = Layer(), []
    state = layer.state_dict()
    assert list(state) == [_compat.EXTRA_STATE_SUFFIX]
    assert getattr(state, _compat.STATE_METADATA) == {"": {"version": 1}}
    setattr(layer, _compat.SAVE_METHOD, lambda *_: calls.append("save"))
    setattr(layer, _compat.LOAD_METHOD, lambda _state, prefix, *_: calls.append(f"load{prefix}"))
    layer.load_state_dict(layer.state_dict())
    assert calls == ["save", "load"]
    assert _compat.load_method(nn.Linear) is _compat.load_method(nn.Module)


@pytest.mark.parametrize(
    "kind", ["load_state_dict_pre", "load_state_dict_post", "state_dict_pre", "state_dict_post"]
)
def test_module_state_hooks(kind):
    layer = nn.Module()
    getattr(layer, f"register_{kind}_hook")(lambda *_: None)
    counts = len(_compat.load_pre_hooks(layer)), sum(map(len, _compat.other_state_hooks(layer)))
    assert counts == ((1, 0) if kind == "load_state_dict_pre" else (0, 1))
    assert len(_compat.load_post_hooks(layer)) == (kind == "load_state_dict_post")


def test_a_modules_own_members():
    layer = nn.Linear(1, 1, bias=False)
    assert list(_compat.own_modules(nn.Sequential(layer)).values()) == [layer]
    assert list(map(id, _compat.own_parameters(layer).values())) == [id(layer.weight), id(None)]


def test_optimizers_and_schedulers():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.5)
    optimizer.register_step_post_hook(print)
    optimizer.register_load_state_dict_pre_hook(repr)
    assert _compat.step_post_hooks(optimizer).popitem(last=False)[1] is print
    assert list(vars(optimizer)[_compat.OPTIMIZER_LOAD_HOOKS].values()) == [repr]
    assert torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict()[_compat.LAST_LR] == [0.5]


def test_views_versions_and_storages_of_saved_tensors():
    base = torch.ones(4)
    view = base[1:]
    assert _compat.view_base(base) is None
    assert _compat.tensor_id(_compat.view_base(view)) == _compat.tensor_id(base)
    assert _compat.tensor_id(view) != _compat.tensor_id(base)
    view.data = torch.empty(0)
    base.add_(1)
    assert _compat.version_of(view) == 1
    assert _compat.has_plain_storage(base)
    assert not _compat.has_plain_storage(base.to_sparse())
    assert not _compat.has_plain_storage(torch._efficientzerotensor(4))


def test_the_wrappers_of_an_optimizers_step():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    assert [len(vars(optimizer)[name]) for name in _compat.STEP_HOOKS] == [1, 1]
    _compat.step_without_hooks(type(optimizer))(optimizer)
    assert not calls
    assert _compat.COMPILER in sys.modules
    _scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert hasattr(optimizer.step, _compat.WRAPPED_BY_SCHEDULER)
    optimizer.step()
    assert getattr(optimizer, _compat.STEP_WAS_CALLED)


def test_loaded_state_takes_its_parameters_dtype():
    assert _compat.loaded_dtype(torch.ones(1).half(), torch.ones(1)) == torch.half


def test_the_active_dispatch_modes_are_listed():
    with _compat.TorchDispatchMode() as mode:
        assert _compat.dispatch_modes() == [mode]


def test_each_call_has_its_own_place():
    def place():
        return _compat.calling_place()

    assert len({each for _ in range(2) for each in (place(), place())}) == 2


def test_stateful_loaders():
    loader = StatefulDataLoader(range(4))
    assert _compat.loader_iterator(loader) is None
    iterator = getattr(loader, _compat.MAKE_ITERATOR)()
    setattr(loader, _compat.MAKE_ITERATOR, lambda: iterator)
    assert iter(loader) is iterator is _compat.loader_iterator(loader)


@pytest.fixture
def world():
    timeout = timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_process_groups(world):
    assert _compat.is_registered(world)
    assert not _compat.is_registered(dist.ProcessGroup(0, 1))
    assert _compat.timeout_of(world) == 77
    _compat.store_of(world).set("key", "value")
    assert _compat.default_store().get("key") == b"value"
    out = torch.zeros(1)
    work = world.allgather([[out]], [torch.ones(1)], _compat.AllgatherOptions())
    work.wait()
    assert out.item() == 1
    assert callable(_compat.source_rank_getter(work))


def test_a_batch_whose_messages_come_one_by_one(world, monkeypatch):
    found = []

    def send(*_):
        found.append(_compat.unbatched_messages(world))
        assert _compat.unbatched_messages(None) is None
        return dist.Work()

    monkeypatch.setattr(dist.ProcessGroup, "send", send)
    messages = [dist.P2POp(dist.isend, torch.ones(1), 0)] * 2
    dist.batch_isend_irecv(messages)
    dist.isend(torch.ones(1), 0)
    assert found == [(messages, False), (messages, True), None]


@pytest.mark.usefixtures("world")
def test_ddp():
    layer = nn.Linear(1, 1)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert list(getattr(layer, _compat.DDP_IGNORED)) == ["bias"]
    ddp = nn.parallel.DistributedDataParallel(layer)
    assert list(map(id, _compat.ddp_parameters(ddp))) == [id(layer.weight)]
    assert not _compat.ddp_has_rebuilt_buckets(ddp)
    for _ in range(2):
        ddp(torch.ones(1)).backward()
    assert _compat.ddp_has_rebuilt_buckets(ddp)


@pytest.mark.usefixtures("world")
def test_dtensors_and_fsdp():
    mesh = init_device_mesh("cpu", (1,))
    layer = fully_shard(nn.Linear(2, 3, bias=False), mesh=mesh)
    [(local, views)] = _compat.fsdp_shards(layer)
    assert (
        local is _compat.local_tensor(layer.weight) is getattr(layer.weight, _compat.LOCAL_TENSOR)
    )
    assert {view.data_ptr() for view in views} == {local.data_ptr()}

    spec = _compat.spec_of(layer.weight)
    assert (spec.mesh, spec.placements, spec.shape) == (mesh, (Shard(0),), (3, 2))
    assert spec.tensor_meta == type(spec.tensor_meta)(spec.shape, (2, 1), torch.float32)
    rebuilt = type(spec)(mesh, spec.placements, tensor_meta=spec.tensor_meta)
    assert torch.equal(DTensor(local, rebuilt, requires_grad=False).full_tensor(), local)
    strided = getattr(placement_types, _compat.STRIDED_SHARD)(1, split_factor=2)
    assert (strided.dim, strided.split_factor) == (1, 2)
