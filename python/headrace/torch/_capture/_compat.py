"""The private names of PyTorch that recording uses, each with a test in test_capture_compat.py."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.utils import _pytree

from headrace._base._private_names import find_private

_find = functools.partial(find_private, torch)

# The dispatcher

tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
without_dispatch_modes = _find("_C._DisableTorchDispatch")
dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
function_mode_count = _find("_C._len_torch_function_stack")
is_transforming = _find("_C._are_functorch_transforms_active")
unwrapped_operator = attrgetter("_op")
# It takes a tensor, a shape, strides and a number to add to the offset, and is faster than a view.
reinterpret = _find("_C._dynamo.guards._reinterpret_tensor")
negated_view = _find("_neg_view")
copy_each = _find("_foreach_copy_")
SYNCHRONIZE = "_cuda_synchronize"  # This is the function behind `torch.cuda.synchronize`.
TO_COPY = "_to_copy"  # This is the operator behind `Tensor.to`.
SCHEDULED_VALUES = {"_last_lr", "last_epoch"}  # A scheduler's step changes these attributes.
COMPILED_CALL = "compile_wrapper"  # This is the function that `torch.compile` returns.
MODULE_TABLES = {"_modules", "_parameters", "_buffers"}
GRADIENT_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"

_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")


@functools.cache
def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """Returns the kernel of an operator that only calls others, as autograd would have run it."""
    key, name = torch._C.DispatchKey, operator.name()
    own = (key.CPU, key.CUDA, key.CompositeExplicitAutograd)
    if not torch._C._dispatch_has_kernel(name) or any(_has_kernel(name, each) for each in own):
        return None
    if not _has_kernel(name, key.CompositeImplicitAutograd):
        return None
    return functools.partial(operator._op_dk, key.CompositeImplicitAutograd)


def changes_autograd() -> bool:
    """Whether there are hooks for saved tensors, or forward-mode differentiation is on."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or torch.autograd.forward_ad._current_level >= 0


_precision = _find("_C._get_fp32_precision_getter")
# The public forms of these are properties, which take several times as long.
KERNEL_SETTINGS: dict[str, Callable[[], Any]] = {
    "the default dtype": torch.get_default_dtype,
    "use_deterministic_algorithms": _find("_C._get_deterministic_algorithms"),
    "cudnn.enabled": _find("_C._get_cudnn_enabled"),
    "cudnn.benchmark": _find("_C._get_cudnn_benchmark"),
    "cudnn.deterministic": _find("_C._get_cudnn_deterministic"),
    "mkldnn.enabled": _find("_C._get_mkldnn_enabled"),
    "allow_fp16_reduced_precision_reduction": _find(
        "_C._get_cublas_allow_fp16_reduced_precision_reduction"
    ),
    "allow_bf16_reduced_precision_reduction": _find(
        "_C._get_cublas_allow_bf16_reduced_precision_reduction"
    ),
    **{
        f"the float32 precision of {library} {kind}": functools.partial(_precision, library, kind)
        for library in ("cuda", "mkldnn")
        for kind in ("matmul", "conv", "rnn")
    },
}
# These decide which operators a function calls, and not what an operator does.
OPERATOR_SETTINGS: dict[str, Callable[[], Any]] = {
    f"{kind} attention": _find(f"_C._get_{kind}_sdp_enabled")
    for kind in ("flash", "mem_efficient", "math", "cudnn")
}

# Inductor

INDUCTOR_OPTIONS = {"allow_buffer_reuse": False, "triton.cudagraphs": False}
# These are the operands of products, convolutions and attention.
_TEMPLATE_INPUTS = {"arg_A", "arg_B", "arg_X", "arg_W", "arg_Q", "arg_K", "arg_V"}
_patching = threading.RLock()


def inductor_options(mode: str | None) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode)) if mode else {}


def compile_with_inductor(
    module: Any, inputs: Any, options: dict[str, Any], wrap: Callable[..., Any]
) -> Any:
    """Compiles as Inductor's own back end does, and wraps the function of each compiled graph.

    `wrap` gets that function, the globals of the generated code, its source, and whether the graph
    is for inference. It is also called for a cached graph, and for a backward graph made later.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def compile_one(*args: Any, **kwargs: Any) -> Any:
        with _wrapping(wrap):
            return compile_fx_inner(*args, **kwargs)

    with _wrapping(wrap):
        return compile_fx(module, inputs, inner_compile=compile_one, config_patches=options)


@contextlib.contextmanager
def _wrapping(wrap: Callable[..., Any]) -> Iterator[None]:
    from torch._inductor.output_code import CompiledFxGraph

    def post_compile(graph: Any, *args: Any, **kwargs: Any) -> None:
        names = getattr(graph.current_callable, "__globals__", {})
        is_in_python = "call" in names and "inductor_entry" not in names
        original(graph, *args, **kwargs)
        # Inductor's C++ wrapper calls its kernels where they cannot be recorded.
        if threading.get_ident() == thread and is_outermost and is_in_python:
            is_inference = bool(graph.fx_kwargs.get("is_inference"))
            source = graph.source_code
            graph.current_callable = wrap(graph.current_callable, names, source, is_inference)

    thread = threading.get_ident()
    with _patching:
        original = CompiledFxGraph.post_compile
        is_outermost = original.__module__ != __name__
        CompiledFxGraph.post_compile = post_compile  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            CompiledFxGraph.post_compile = original  # type: ignore[method-assign]


def triton_reads(kernel: Any) -> list[bool]:
    """Says for each argument of one of Inductor's Triton kernels whether it is only read."""
    if getattr(kernel, "custom_kernel", True):  # It is the user's, or a choice among several.
        return []
    names = list(kernel.triton_meta["signature"])
    # A template may write any other argument without saying so, as that of FlexAttention does.
    if any(name.startswith("arg_") and name not in _TEMPLATE_INPUTS for name in names):
        return [name in _TEMPLATE_INPUTS for name in names]
    mutated = kernel.mutated_arg_names
    return [name.startswith(("in_ptr", "arg_")) and name not in mutated for name in names]
