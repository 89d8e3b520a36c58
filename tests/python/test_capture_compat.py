"""Fails when a release of PyTorch changes a private name that recording uses."""

import ast
import inspect

import torch
from private_names import untested_names
from torch.utils.flop_counter import FlopCounterMode

from headrace.torch._capture import _compat

aten = torch.ops.aten


def test_every_name_has_a_test():
    assert untested_names(_compat, __file__) == set()


def test_trees():
    leaves, structure = _compat.tree_flatten(([1], {"a": 2}))
    assert _compat.tree_unflatten(leaves[::-1], structure) == ([2], {"a": 1})


def test_modes():
    def counts():
        return _compat.dispatch_mode_count(), _compat.function_mode_count()

    with FlopCounterMode(display=False) as counter, torch.device("cpu"):
        assert counts() == (1, 1)
        with _compat.without_dispatch_modes():
            torch.ones(2, 2) @ torch.ones(2, 2)
    assert (counter.get_total_flops(), counts()) == (0, (0, 0))
    assert not _compat.is_transforming()
    assert torch.vmap(lambda x: x + _compat.is_transforming())(torch.zeros(1)) == 1


def test_changes_to_autograd():
    assert not _compat.changes_autograd()
    for change in (torch.autograd.graph.save_on_cpu, torch.autograd.forward_ad.dual_level):
        with change():
            assert _compat.changes_autograd()


def test_the_function_that_compile_returns():
    assert torch.compile(torch.sin, backend="eager").__code__.co_name == _compat.COMPILED_CALL


def test_operators():
    x = torch.arange(6.0)
    assert _compat.unwrapped_operator(aten.add.Tensor)(x, 1, alpha=2)[0] == 2
    assert _compat.composite_kernel(aten.reshape.default)(x, [2, 3]).shape == (2, 3)
    assert _compat.composite_kernel(aten.silu_backward.default) is None
    assert getattr(aten, _compat.TO_COPY).default(x, dtype=torch.int8).dtype == torch.int8
    assert _compat.SYNCHRONIZE in torch.cuda.synchronize.__code__.co_names


def test_views_and_copies():
    x, y = torch.arange(6.0), torch.zeros(6)
    assert _compat.reinterpret(x[1:], (2,), (2,), 1).tolist() == [2, 4]
    assert _compat.negated_view(x).is_neg()
    _compat.copy_each([y], [x])
    assert y[5] == 5


def test_attributes():
    layer = torch.nn.Linear(1, 1)
    layer.bias.register_hook(print)
    layer.bias.register_post_accumulate_grad_hook(repr)
    assert list(getattr(layer.bias, _compat.GRADIENT_HOOKS).values()) == [print]
    assert list(getattr(layer.bias, _compat.ACCUMULATION_HOOKS).values()) == [repr]
    assert vars(layer).keys() >= _compat.MODULE_TABLES
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(layer.parameters()), 1)
    assert vars(scheduler).keys() >= _compat.SCHEDULED_VALUES


def test_settings():
    def read():
        return [f() for f in (_compat.KERNEL_SETTINGS | _compat.OPERATOR_SETTINGS).values()]

    before = read()
    hash(tuple(before))
    changes = [
        lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ]
    for change in changes:
        with change():
            assert read() != before


def test_inductor():
    """test_compile_backend.py covers `_compat.compile_with_inductor`, and test_compile_triton.py
    covers `_compat.triton_reads`.
    """
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    assert config.get_config_copy().keys() >= _compat.INDUCTOR_OPTIONS.keys()
    assert _compat.inductor_options("max-autotune")["max_autotune"]
    nodes = ast.walk(ast.parse(inspect.getsource(CachingAutotuner)))
    names = {getattr(node, "attr", None) or getattr(node, "value", None) for node in nodes}
    assert names >= {"triton_meta", "mutated_arg_names", "custom_kernel", "signature"}
