"""Checks and converts the metrics and files that a save stores beside the state."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace import _native
from headrace._base._checks import is_text
from headrace._base._errors import UsageError
from headrace._framework import _frameworks


class SaveFiles(NamedTuple):
    """The files that a save stores beside the state.

    Only the trainers use the members after `attached`, which directory_format.h describes.
    """

    attached: Mapping[str, str | bytes] = {}
    late: _native.LateFiles | None = None
    protected_step: int | None = None
    aliases: Sequence[Path] = ()
    removed_aliases: Sequence[Path] = ()


def _check_mapping(name: str, value: Any, example: str) -> None:
    if not hasattr(value, "items"):
        raise UsageError(f"{name} must be a dict, such as {example}, not a {type(value).__name__}")


def metrics_as_floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    _check_mapping("metrics", metrics, '{"loss": loss}')
    numbers = {}
    for adapter in _frameworks.training():
        for value in metrics.values():
            if isinstance(value, adapter.tensor_type):
                with contextlib.suppress(UsageError):  # such as a DTensor, which is never pinned
                    _native.wait_until_filled(_frameworks.describe([value])[0])
    for name, value in metrics.items():
        try:
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise UsageError(f"the metric {name!r} is not a number: {value!r}") from error
        if not is_text(name):
            raise UsageError(f"a metric's name must be text, not {name!r}")
    return numbers


def attachments_as_bytes(files: Mapping[str, Any]) -> dict[str, bytes]:
    _check_mapping("files", files, '{"config.json": text}')
    for name, content in files.items():
        if not is_text(name) or not (is_text(content) or isinstance(content, bytes | bytearray)):
            raise UsageError(
                f"files must map names to text or bytes, but {name!r} maps to a value of type "
                f"{type(content).__qualname__}"
            )
    return {
        name: content.encode() if isinstance(content, str) else bytes(content)
        for name, content in files.items()
    }
