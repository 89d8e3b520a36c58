"""The data-parallel wrapper for PyTorch. Pickles record this module's path, so it must not move."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter

from headrace._base._checks import whole_number
from headrace._base._errors import UsageError
from headrace._distributed._averaging import (
    DataParallelBase,
    exclusive_group,
    replicate,
    unclaimed,
)
from headrace._distributed._group import Group
from headrace.torch import _compat, _memory
from headrace.torch._distributed import _backward, _process_group
from headrace.torch._distributed._averaging import GradientReducer, reducer_of

_values = operator.methodcaller("values")
_is_set = functools.partial(operator.is_not, None)
_kind = operator.attrgetter("__class__", "requires_grad")
_form = operator.attrgetter("dtype", "device", "shape")


class DataParallel(DataParallelBase, Module):
    """Averages a model's gradients over the ranks, during the backward pass.

    Every rank wraps its own copy of the model, which receives rank 0's parameters and buffers. All
    ranks must run the same number of backward passes, but may use different parameters in each.
    Parameters and buffers on DDP's list to ignore are neither broadcast nor averaged.

    Args:
        module: The model, available as `.module`.
        group: A `Group`, or a PyTorch process group of any back end. The default is all ranks.
        bucket_bytes: The size of the buckets in which gradients are averaged.
    """

    def __init__(self, module: Module, group: Any = None, bucket_bytes: int = 25 << 20) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise UsageError(f"expected a torch.nn.Module, not {type(module).__qualname__}")
        self.module = module
        self._bucket_bytes = whole_number("bucket_bytes", bucket_bytes, least=1)
        self.group = exclusive_group(_chosen(group))
        self._ignored = _ignored_names(module)
        shared = self._shared([*module.named_parameters(), *module.named_buffers()])
        replicate(self.group, _replicable(shared))
        self._start_averaging()
        self._outline: _Outline | None = None
        # These two methods must run eagerly, even when the wrapper is compiled.
        self._before_forward = torch.compiler.disable(DataParallel._prepare_forward)
        self._after_forward = torch.compiler.disable(DataParallel._finish_forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward(self)
        outputs = self.module(*args, **kwargs)
        self._after_forward(self, outputs)
        return outputs

    def __getstate__(self) -> NoReturn:
        raise UsageError("a DataParallel cannot be copied or pickled, but its .module can")

    def _shared(self, named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Leaves out the tensors that are each rank's own."""
        return [(name, each) for name, each in named if name not in self._ignored]

    def _shared_parameters(self) -> list[tuple[str, Parameter]]:
        return self._shared(self.module.named_parameters())

    def _is_trained(self, parameter: Parameter) -> bool:
        return parameter.requires_grad

    def _form_of(self, parameter: Parameter) -> object:
        return _form(parameter), parameter.stride()

    def _new_reducer(self, parameters: dict[str, Any]) -> GradientReducer:
        embeddings = (
            each for each in self.module.modules() if getattr(each, "sparse", None) is True
        )
        sparse = {id(weight) for each in embeddings for weight in each.parameters(recurse=False)}
        return GradientReducer(
            self.group, unclaimed(parameters, reducer_of), sparse, self._bucket_bytes
        )

    def _prepare_forward(self) -> None:
        self._reducer.drop_broken_step()
        if not torch.is_grad_enabled() or _backward.is_running():
            return
        if self._outline is not None and self._outline.describes(self.module):
            return
        # Under `functional_call`, some of the parameters are plain tensors.
        shared = self._shared_parameters()
        trained = [p for _, p in shared if isinstance(p, Parameter) and p.requires_grad]
        self._trains = bool(trained)
        self._follow_the_model(trained)
        self._outline = _Outline(self.module, trained)

    def _finish_forward(self, outputs: Any) -> None:
        """Hooks the outputs, so that a backward pass through any of them starts the averaging."""
        if not torch.is_grad_enabled() or _backward.is_running() or not self._trains:
            return
        leaves = _compat.tree_leaves(outputs)
        members = [
            vars(each)
            for each in leaves
            if not isinstance(each, Tensor) and hasattr(each, "__dict__")
        ]
        nodes = (
            each.grad_fn
            for each in leaves + _compat.tree_leaves(members)
            if isinstance(each, Tensor)
        )
        adders = (node.register_prehook for node in nodes if node is not None)
        self._watch_outputs(adders, _compat.backward_accumulates)


class _Outline:
    """Records a model's modules and parameters, to find out quickly that none has changed.

    That is asked in every step, so it runs no Python code for each module or parameter.
    """

    def __init__(self, model: Module, trained: list[Parameter]) -> None:
        self._modules = list(model.modules())
        self._trained = trained
        self._recorded = list(self._facts())

    def describes(self, model: Module) -> bool:
        # Each fact is dropped once compared, since a list of them would set off Python's collector.
        pairs = itertools.zip_longest(self._facts(), self._recorded)
        return model is self._modules[0] and all(itertools.starmap(operator.eq, pairs))

    def _facts(self) -> Iterator[object]:
        def members(dict_of: Any) -> list[Any]:
            dicts = map(dict_of, self._modules)
            return list(filter(_is_set, itertools.chain.from_iterable(map(_values, dicts))))

        parameters = members(_compat.own_parameters)
        return itertools.chain(
            map(id, members(_compat.own_modules) + parameters),
            map(_kind, parameters),
            map(_form, self._trained),
            map(Tensor.stride, self._trained),
        )


def _ignored_names(module: Module) -> set[str]:
    """Returns the names on DDP's list of tensors to ignore, and those tensors' other names."""
    # DDP spells a parameter of the root with a leading dot when it builds its buckets.
    listed = {name.removeprefix(".") for name in getattr(module, _compat.DDP_IGNORED, ())}
    named = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    ids = {id(each) for name, each in named if name in listed}
    return listed | {name for name, each in named if id(each) in ids}


def _chosen(group: Any) -> Group:
    if isinstance(group, Group):
        return group
    if group is None and not dist.is_initialized():
        return Group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"group must be a Group or a process group that this rank is in, not {group!r}"
        )
    return _process_group.group_of(group)


def _replicable(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors to broadcast, with expanded dimensions reduced to one element."""
    for name, tensor in named:
        if reason := _memory.unsupported_reason(tensor):
            if isinstance(tensor, Parameter):
                raise UsageError(
                    f"cannot replicate {name!r}, which is {reason}; "
                    "DataParallel needs dense, initialized parameters"
                )
            continue
        shape = [
            min(extent, 1) if stride == 0 else extent
            for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        yield name, tensor.detach().as_strided(shape, tensor.stride())
