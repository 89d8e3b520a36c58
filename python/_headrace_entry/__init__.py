"""Makes "headrace" a `torch.distributed` back end, with no import in the user's program.

PyTorch calls this in every `import torch`, so it is a module of its own, and loads the package only
when the back end is asked for.
"""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "headrace" not in dist.Backend.backend_list:
        dist.Backend.register_backend(
            "headrace", _create, extended_api=True, devices=["cpu", "cuda"]
        )


def _create(options: Any, _backend_options: Any) -> Any:
    from headrace.torch._distributed._process_group import ProcessGroup

    return ProcessGroup(options)
