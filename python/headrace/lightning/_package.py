"""Chooses between `lightning` and `pytorch_lightning`, whose classes are not interchangeable."""

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from headrace._base._checks import one_of
from headrace._base._version_check import check_release

VARIABLE = "HEADRACE_LIGHTNING"
_MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _in_use() -> str:
    if chosen := os.environ.get(VARIABLE):
        one_of(VARIABLE, chosen, _MODULES)
        return chosen
    imported = [name for name in _MODULES if sys.modules.get(name)]
    return (imported or [*filter(importlib.util.find_spec, _MODULES), "lightning"])[0]


if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = importlib.import_module(_MODULES[_in_use()])

check_release(pl, "lightning")

__all__ = ["VARIABLE", "pl"]
