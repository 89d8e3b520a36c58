"""Lets a state hold the objects that Accelerate and Lightning's Fabric have prepared.

An exact resume needs facts that those objects do not keep, such as the generators that an epoch
began with. A loader may begin before there is a checkpointer, so the classes are watched from the
moment that their library is imported. Watching changes no batch and no random number.
"""

import importlib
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
    importlib.import_module(f"{__name__}.{_WATCHERS[module.__name__]}").watch(module)
