"""Report the devices and libraries here, and how often a directory can take a checkpoint."""

import argparse
import importlib.util
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import Error, UsageError
from headrace._base._paths import is_url
from headrace._runtime import _devices
from headrace.cli import _arguments
from headrace.cli._command_result import CommandResult, Status, message_of
from headrace.cli._storage_probe import seconds_per_save
from headrace.cli._terminal import size_text, table

_LIBRARIES = {"cuda": "NCCL", "hip": "RCCL", "xpu": "BKCL"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        type=_arguments.path,
        nargs="?",
        default=".",
        help="where checkpoints will go (default: here)",
    )
    _arguments.add_size(parser, "--size", "1GB", "of a checkpoint")
    _arguments.add_size(parser, "--sample", "256MB", "the most to write in one timed save")


def run(arguments: argparse.Namespace) -> CommandResult:
    directory = _nearest_folder(arguments.directory)
    torch = _torch()  # first, since it brings its own NCCL
    devices = _devices.devices()
    storage = _storage(directory, arguments.size, arguments.sample)
    report = {
        "python": platform.python_version(),
        "torch": torch,
        "devices": devices,
        "collectives": _collectives(devices, torch),
        "storage": storage,
    }
    warnings = []
    if storage.get("checkpoints_that_fit") in {0, 1}:
        warnings.append("there is no room for two checkpoints, and even keep=1 needs that")
    status = Status.FAILED if "problem" in storage else Status.OK
    return CommandResult(report, table(_rows(report)), status, warnings)


def _nearest_folder(path: Path) -> Path:
    """Returns `path`, or its nearest existing parent if the run has not created it yet."""
    if is_url(path):
        return path
    path = path.absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is not a folder")
    return nearest


def _torch() -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None:
        return {"problem": "PyTorch is not installed"}
    try:
        import torch

        from headrace.torch import _storage
        from headrace.torch._state import _write_guard
    except Exception as error:  # a broken installation can raise anything
        return {"problem": f"PyTorch cannot be imported: {error}"}
    has_gloo = torch.distributed.is_available() and torch.distributed.is_gloo_available()
    return {
        "version": str(torch.__version__),
        "guard": _write_guard.works(),
        "holds_memory": _storage.offsets() is not None,
        "gloo": has_gloo,
    }


def _collectives(devices: dict[str, int | str], torch: dict[str, Any]) -> dict[str, bool | str]:
    """Returns, for each collective library, True or the reason that it cannot be used."""
    found: dict[str, bool | str] = {
        "shared memory": os.environ.get("HEADRACE_SHM") != "0" or "HEADRACE_SHM is 0",
        "Gloo": torch.get("gloo") or torch.get("problem", "this PyTorch was built without it"),
    }
    for backend, count in devices.items():
        if backend != "cpu":
            is_there = isinstance(count, int)
            availability = _opens(backend) if is_there else f"there is no {backend} device"
            found[_LIBRARIES.get(backend, backend)] = availability
    return found


def _opens(backend: str) -> bool | str:
    try:
        _native.open_collectives(_devices.native(backend))
    except Error as error:
        return message_of(error)
    return True


def _storage(directory: Path, size: int, sample: int) -> dict[str, Any]:
    free = None if is_url(directory) else shutil.disk_usage(directory).free
    report = {"path": str(directory), "free_bytes": free, "checkpoint_bytes": size}
    # Two samples are there at once, and a job that is running here needs room too.
    sample = max(1, min(sample, size, size if free is None else free // 8))
    try:
        speed = sample / seconds_per_save(directory, sample)
    except OSError as error:
        return report | {"problem": f"cannot save here: {error.strerror or error}"}
    return report | {
        "sample_bytes": sample,
        "bytes_per_second": round(speed),
        "seconds_per_checkpoint": size / speed,
        "checkpoints_that_fit": None if free is None else free // size,
    }


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    torch, storage = report["torch"], report["storage"]
    yield "Python", report["python"]
    yield "PyTorch", torch.get("problem") or torch["version"]
    if "guard" in torch:
        fallback = "does not work on this PyTorch, so saves copy host tensors at the call"
        yield "  save guard", "works" if torch["guard"] else fallback
        danger = "unsafe on this PyTorch, so wait for a task before you resize its tensors"
        yield "  early resize", "safe" if torch["holds_memory"] else danger
    yield "Devices", ""
    for backend, count in report["devices"].items():
        yield f"  {backend}", str(count) if isinstance(count, int) else f"none: {count}"
    yield "Collectives", ""
    for library, availability in report["collectives"].items():
        yield f"  {library}", "found" if availability is True else f"no: {availability}"
    yield "Storage", storage["path"]
    if storage["free_bytes"] is not None:
        yield "  free", size_text(storage["free_bytes"])
    if "problem" in storage:
        yield "  speed", storage["problem"]
        return
    speed, sample = size_text(storage["bytes_per_second"]), size_text(storage["sample_bytes"])
    yield "  speed", f"{speed}/s, in saves of {sample}"
    seconds, fit = storage["seconds_per_checkpoint"], storage["checkpoints_that_fit"]
    every = f"{seconds:.2g}" if seconds < 10 else f"{seconds:,.0f}"
    room = "" if fit is None else f", and room for {fit}"
    yield f"  {size_text(storage['checkpoint_bytes'])}", f"one every {every} s{room}"
