"""The PyTorch adapter. Importing this registers it, and the handlers of PyTorch's types."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from headrace import _native
from headrace._framework._frameworks import (
    Distributed,
    StateTensors,
    TrainingFramework,
    register_training,
)
from headrace._state._type_registry import REMEDIES, TypeHandler, register_type, subclass_of
from headrace._state._unflatten import DICT_OBSERVERS
from headrace._state._user_types._named_values import CLASS_TESTS
from headrace.torch import _compat, _dtensor, _memory, _steps, _tracing
from headrace.torch._distributed import _rendezvous, _resharder
from headrace.torch._graph import _executor
from headrace.torch._state import (
    _bare_state_dicts,
    _guarded_tensors,
    _loader,
    _module,
    _optimizer,
    _optimizer_loading,
    _snapshot_buffer,
)


class TorchFramework(TrainingFramework):
    tensor_type = Tensor
    optimizer_type = Optimizer
    tensors = _memory
    streams = _memory
    ranks = _rendezvous
    graphs = _executor
    steps = _steps.STEPS

    loading = staticmethod(_optimizer_loading.loading)
    rank_among_several = staticmethod(_tracing.rank_among_several)
    resharder = staticmethod(_resharder.current)
    restored = staticmethod(_steps.forget_unfinished)
    snapshot_buffer = staticmethod(_snapshot_buffer.take)
    steps_as_spans = staticmethod(_tracing.steps_as_spans)
    watch = staticmethod(_steps.watch)

    def present_modes(self, device: str) -> _executor.Modes:
        return _executor.present_modes(device)

    def distributed(self, tensors: Sequence[Any]) -> Distributed | None:
        kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        found = kind is not None and any(issubclass(k, kind) for k in set(map(type, tensors)))
        return _dtensor if found else None

    def tensor_sizes(self, value: Any) -> dict[int, tuple[str, int]]:
        held = [value]
        if isinstance(value, Optimizer):
            held = list(_steps.written_by(value))
        elif isinstance(value, Module):
            held = [*value.parameters(), *value.buffers()]
        return {
            id(each): (_memory.device_name(each.device), each.numel() * each.itemsize)
            for each in held
            if isinstance(each, Tensor) and not _memory.unsupported_reason(_memory.local(each))
        }

    def fence(
        self, state: StateTensors, views: _native.Views, saver: _native.Checkpointer, room: float
    ) -> set[int]:
        tensors = [each for each in state.tensors() if isinstance(each, Tensor)]
        _steps.STEPS.refuse_unfinished(tensors)
        on_devices = [each for each in tensors if id(each) in state.optimized and not each.is_cpu]
        fenced = _guarded_tensors.guard_weights(state, tensors, views, room)
        _steps.STEPS.fence_before_next(saver, list({str(each.device) for each in on_devices}))
        return fenced | set(map(id, on_devices))


TORCH = TorchFramework()
register_training("torch", TORCH)
register_type(
    subclass_of(Module),
    TypeHandler(_module.flatten_module, _module.fill_module, unwrapped=_module.unwrapped_keys),
)
register_type(
    subclass_of(Optimizer), TypeHandler(_optimizer.flatten_optimizer, _optimizer.fill_optimizer)
)
register_type(_loader.is_loader, TypeHandler(_loader.flatten_loader, _loader.fill_loader))
REMEDIES[DataLoader] = (
    "to save the position in the data, use torchdata's StatefulDataLoader, or a loader that "
    "Accelerate or Fabric has prepared"
)
DICT_OBSERVERS.update(
    dict.fromkeys(("param_groups", _compat.LAST_LR), _bare_state_dicts.follow_state_dict)
)
CLASS_TESTS.extend(map(subclass_of, (Module, Optimizer, LRScheduler)))
