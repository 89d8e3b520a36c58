"""Lets a state hold the objects that Accelerate and Lightning's Fabric have prepared.

An exact resume needs facts that those objects do not keep, such as the generators that an epoch
began with. The classes are wrapped as their library is imported, but a pass is recorded only if
the process has made a checkpointer by then. Recording changes no batch and no random number.
"""

import importlib
import warnings
from typing import Any

from headrace._base._after_import import after_import

_WATCHERS = {
    "accelerate.accelerator": "_accelerate",
    "lightning.fabric.wrappers": "_fabric",
    "lightning_fabric.wrappers": "_fabric",
}


def watch_libraries() -> None:
    for name in _WATCHERS:
        after_import(name, _watch)


def _watch(module: Any) -> None:
    try:
        importlib.import_module(f"{__name__}.{_WATCHERS[module.__name__]}").watch(module)
    except (AttributeError, ImportError) as error:  # The program's own import must not fail.
        warnings.warn(
            f"headrace does not know this release of {module.__name__} ({error}); keep what it "
            "prepares out of a Checkpointer's state, or upgrade headrace",
            stacklevel=1,
        )
