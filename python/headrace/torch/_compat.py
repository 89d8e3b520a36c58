"""Every private name of PyTorch and torchdata that this adapter uses.

Each is here because PyTorch 2.11 has no public equivalent, or only a much slower one, and each has
a test in test_torch_compat.py. Two files also depend on private names: `_storage` probes the layout
of storages and checks its own result, and the `torch.distributed` back end overrides some methods.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

from headrace._base._private_names import find_private

_find = functools.partial(find_private, torch)

# Tensors and storages

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
storage_id = attrgetter("_cdata")
storage_use_count = _find("_C._storage_Use_Count")  # It takes a `storage_id`.
tensor_use_count = _find("Tensor._use_count")
storage_address = _find("_C._data_address")  # Unlike `data_ptr`, this counts as no write.
increment_version = _find("_C._increment_version")  # The public one adds a Python call.
sparse_indices = _find("Tensor._indices")  # Unlike `indices`, this needs no `coalesce`.
sparse_values = _find("Tensor._values")
tensor_id, version_of, view_base = attrgetter("_cdata"), attrgetter("_version"), attrgetter("_base")
_has_storage, _is_zero_tensor = _find("_C._has_storage"), _find("Tensor._is_zerotensor")


def has_plain_storage(tensor: Tensor) -> bool:
    """Returns False for sparse tensors and the like, and for autograd's zeros with no memory."""
    return bool(_has_storage(tensor)) and not _is_zero_tensor(tensor)


def blank_wrapper(kind: Any, dtype: Any, shape: Any, strides: Any, device: Any) -> Any:
    """Makes an instance of a subclass that wraps other tensors, without running its code."""
    return Tensor._make_wrapper_subclass(kind, shape, strides=strides, dtype=dtype, device=device)


# CUDA. A build of PyTorch for the CPU lacks these.

current_stream_handle = _find("_C._cuda_getCurrentRawStream")
has_context = _find("_C._cuda_hasPrimaryContext")
end_allocating_to_pool = _find("_C._cuda_endAllocateToPool")


def wrap_workspace_release(wrapper: Callable[[Callable[[], None]], None]) -> None:
    """Has `wrapper` make each call that frees all of cuBLAS's workspaces."""
    release = _find("_C._cuda_clearCublasWorkspaces")
    torch._C._cuda_clearCublasWorkspaces = functools.partial(wrapper, release)


# Autograd and the dispatcher

TorchDispatchMode = _python_dispatch.TorchDispatchMode
SCHEMA = "_schema"  # A higher-order operator lacks this attribute.
backward_pass_id = _find("_C._current_graph_task_id")  # It returns -1 outside a backward pass.
running_node = _find("_C._current_autograd_node")
# This returns False under `autograd.grad`, which fills no `.grad`.
backward_accumulates = _find("autograd._is_checkpoint_valid")
queue_backward_callback = _find("autograd.Variable._execution_engine.queue_callback")
gradient_hooks = attrgetter("_backward_hooks")
next_sequence_number = _find("_C._autograd._get_sequence_nr")
is_any_autocast_enabled = _find("_C._is_any_autocast_enabled")
generator_address = attrgetter("_cdata")
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
COMPILER = "torch._dynamo"

# Modules, optimizers and schedulers

# torch.compile, activation checkpointing and FSDP keep the wrapped module under these names.
WRAPPER_ATTRIBUTES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
SAVE_METHOD, LOAD_METHOD = "_save_to_state_dict", "_load_from_state_dict"
STATE_METADATA = "_metadata"  # This attribute of a state dict holds each module's version.
EXTRA_STATE_SUFFIX = "_extra_state"
LAST_LR = "_last_lr"  # Every scheduler's state dict has this key.
OPTIMIZER_LOAD_HOOKS = "_optimizer_load_state_dict_pre_hooks"
own_parameters, own_modules = attrgetter("_parameters"), attrgetter("_modules")
step_post_hooks = attrgetter("_optimizer_step_post_hooks")
load_method = attrgetter(LOAD_METHOD)
load_pre_hooks = attrgetter("_load_state_dict_pre_hooks")
load_post_hooks = attrgetter("_load_state_dict_post_hooks")
other_state_hooks = attrgetter(
    "_load_state_dict_post_hooks", "_state_dict_hooks", "_state_dict_pre_hooks"
)
STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
# A scheduler sets the first on the step that it has wrapped, and that sets the second.
WRAPPED_BY_SCHEDULER, STEP_WAS_CALLED = "_wrapped_by_lr_sched", "_opt_called"


def step_without_hooks(kind: Any) -> Any:
    """Returns the `step` of a class of optimizers, without the wrapper that fires its hooks."""
    return kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step


def loaded_dtype(parameter: Tensor, state: Tensor) -> torch.dtype:
    """Returns the dtype that `Optimizer.load_state_dict` gives to a parameter's state."""
    like, sample = (torch.empty(0, dtype=each.dtype, device="cpu") for each in (parameter, state))
    convert: Any = torch.optim.Optimizer._process_value_according_to_param_policy
    dtype: torch.dtype = convert(like, sample, 0, []).dtype
    return dtype


def calling_place() -> tuple[Any, int]:
    """Returns the code and the instruction that called the caller."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


def obsolete_key_patterns(module: torch.nn.Module) -> list[str]:
    """Returns the patterns of the keys that a model of Transformers ignores in older files."""
    if not hasattr(module, "_keys_to_ignore_on_load_unexpected"):
        return []
    model: Any = module
    # Transformers 4 does not list the buffers that are no longer persistent.
    buffers = (
        f"{prefix}.{name}".removeprefix(".").removeprefix(f"{model.base_model_prefix}.")
        for prefix, layer in module.named_modules()
        for name in layer._non_persistent_buffers_set
    )
    listed = model._keys_to_ignore_on_load_unexpected or ()
    return [*listed, *(rf"(^|\.){re.escape(name)}$" for name in buffers)]


# torchdata's StatefulDataLoader

loader_iterator = attrgetter("_iterator")
MAKE_ITERATOR = "_get_iterator"

# torch.distributed

AllgatherOptions = _find("_C._distributed_c10d.AllgatherOptions")
store_of = _find("distributed.distributed_c10d._get_process_group_store")
default_store = _find("distributed.distributed_c10d._get_default_store")
source_rank_getter = attrgetter("_source_rank")  # The public `source_rank` is deprecated.
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"
ddp_parameters = attrgetter("_module_parameters")
ddp_has_rebuilt_buckets = attrgetter("_has_rebuilt_buckets")
LOCAL_TENSOR = "_local_tensor"  # `to_local` would add a node to the autograd graph.
local_tensor = attrgetter(LOCAL_TENSOR)
spec_of = attrgetter("_spec")
STRIDED_SHARD = "_StridedShard"  # This class is in `torch.distributed.tensor.placement_types`.


def is_registered(process_group: Any) -> bool:
    """Whether `torch.distributed` has finished setting up the process group."""
    return process_group in torch.distributed.distributed_c10d._world.pg_map


def unbatched_messages(process_group: Any) -> tuple[list[Any], bool] | None:
    """Finds a call of `batch_isend_irecv` on this thread that passes its messages one by one.

    Returns its `P2POp`s, and whether it has got a `Work` yet. Before torch 2.14, it makes a batch
    only for back ends in C++. The call is found on the stack, since replacing the function would
    miss the modules that have already imported it.
    """
    names = vars(torch.distributed.distributed_c10d)
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals is names and frame.f_code.co_name == "batch_isend_irecv":
            found = frame.f_locals
            if found["group"] is process_group and "reqs" in found:
                return found["p2p_op_list"], bool(found["reqs"])
    return None


def timeout_of(process_group: Any) -> float:
    """Returns a process group's timeout in seconds."""
    backend = process_group._get_backend(process_group._device_types[0])
    if backend is process_group:  # A group of ours is its own back end.
        return float(process_group._timeout)
    options = getattr(backend, "options", None)
    return getattr(options, "_timeout", torch.distributed.default_pg_timeout).total_seconds()


def fsdp_shards(module: Any) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yields each local shard of an FSDP2 module, and FSDP's tensors that may share its memory."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in groups or [getattr(state, "_fsdp_param_group", None)]:
        for each in getattr(group, "fsdp_params", ()):
            if (flat := getattr(each, "_sharded_param_data", None)) is not None:
                local = each.sharded_param._local_tensor
                yield local, [view for view in (local._base, flat, flat._base) if view is not None]
