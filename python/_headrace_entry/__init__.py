"""Makes "headrace" a back end of `torch.distributed` and `torch.compile`, with no import.

PyTorch calls `register` in every `import torch`, so this is a module of its own, and loads the
package only when a back end is asked for.
"""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "headrace" not in dist.Backend.backend_list:
        dist.Backend.register_backend(
            "headrace", _create, extended_api=True, devices=["cpu", "cuda"]
        )


def compile_graph(module: Any, inputs: Any, **settings: Any) -> Any:
    from headrace.torch._capture import _inductor

    return _inductor.compile_graph(module, inputs, **settings)


def _create(options: Any, _backend_options: Any) -> Any:
    from headrace.torch._distributed._process_group import ProcessGroup

    return ProcessGroup(options)
