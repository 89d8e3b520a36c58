"""Write one entry as Hugging Face safetensors, with an index and the attached files."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import UsageError
from headrace._state._collector import collector_paused
from headrace._state._flatten import BASE_PREFIX, DATA_PREFIX
from headrace.cli import _arguments, _destination, _fidelity, _weights
from headrace.cli._command_result import CommandResult, NotFoundError
from headrace.cli._discovery import on_newest
from headrace.cli._entries import EntryMetadata, entries_of
from headrace.cli._foreign_formats import imported_at
from headrace.cli._pretrained import ties_again
from headrace.cli._sidecar_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapters_in,
    copy_sidecar_files,
    model_config,
    record_dtype,
)
from headrace.cli._terminal import listed, progress, size_text
from headrace.cli._weights import CASTS, Weight

_USUAL_ENTRIES = ("model", "adapter_model", "state_dict")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_checkpoint(parser, "the newest")
    parser.add_argument("output", type=_arguments.path, help="a new or empty folder")
    parser.add_argument("--entry", help="which top-level entry (default: the model)")
    parser.add_argument("--dtype", choices=CASTS, help="cast floating-point tensors to this")
    parser.add_argument(
        "--prefix", default="", help="take only the names that start with this, and remove it"
    )
    _arguments.add_rank(parser)
    parser.add_argument("--untie", action="store_true", help="write tied tensors under every name")
    _arguments.add_size(parser, "--max-shard-size", "5GB", "of one file, unless a tensor is larger")


@collector_paused()
def run(arguments: argparse.Namespace) -> CommandResult:
    _destination.check_unused(arguments.output)
    return on_newest(arguments.path, arguments.step, lambda source: _export(source, arguments))


def _export(source: Path, arguments: argparse.Namespace) -> CommandResult:
    imported = imported_at(source)
    checkpoint = imported.native if imported else _native.Checkpoint(source)
    opened, step = checkpoint.source, imported.step if imported else checkpoint.step
    has_model = any(name in _USUAL_ENTRIES for name in opened.entry_names())
    if arguments.entry is None and not has_model and adapters_in(opened, source):
        return _export_adapters(opened, source, arguments)
    name, entry = _chosen_entry(opened, arguments.entry, arguments.rank)
    stored = _weights_of(checkpoint, name, entry, arguments.prefix)
    _fidelity.check_storable(entry.tree, stored)

    warnings = _fidelity.omissions(entry.tree, arguments.prefix)
    if entry.per_rank and arguments.rank is None:
        warnings.append(f"{name!r} differed between ranks, and this is rank {entry.rank}'s")
    with _destination.building(arguments.output) as folder:
        warnings += copy_sidecar_files(opened, source, folder, with_adapters=False)
        config = model_config(folder)
        warnings += _fidelity.check_layout(entry.tree, stored, config)
        weights, dtype, dtype_warnings = _fidelity.choose_dtypes(
            [*stored.values()], config, arguments.dtype
        )
        warnings += dtype_warnings
        if dtype:
            record_dtype(folder, dtype)
        weights, tied = _without_tied(weights, {} if arguments.untie else config)
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        if name in _USUAL_ENTRIES and not is_adapter and not (folder / "config.json").exists():
            warnings.append("the checkpoint has no config.json, which from_pretrained needs")

        shards = _shards(weights, arguments.max_shard_size, is_adapter)
        if overflowed := _write(checkpoint, shards, folder, is_adapter):
            raise UsageError(
                f"{listed(overflowed)} would become infinite in {arguments.dtype}; "
                "choose a --dtype with a wider range, or none"
            )
        files = _files_in(folder)

    size = sum(each.bytes for each in weights)
    report = {"entry": name, "files": files, "tensors": len(weights), "bytes": size, "tied": tied}
    return _result(source, step, arguments.output, report, warnings)


def _export_adapters(
    opened: _native.CheckpointSource, source: Path, arguments: argparse.Namespace
) -> CommandResult:
    """Copies PEFT's own files unchanged, since only PEFT knows the tensor names that it reads."""
    if arguments.dtype or arguments.prefix:
        raise UsageError(f"{source} holds PEFT's adapters, which take no --dtype or --prefix")
    with _destination.building(arguments.output) as folder:
        warnings = copy_sidecar_files(opened, source, folder, with_adapters=True)
        files = _files_in(folder)
        size = sum(each.stat().st_size for each in folder.rglob(ADAPTER_WEIGHTS))
    tied: dict[str, str] = {}
    report = {"entry": None, "files": files, "tensors": None, "bytes": size, "tied": tied}
    return _result(source, opened.summary.step, arguments.output, report, warnings)


def _files_in(folder: Path) -> list[str]:
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())


def _result(
    source: Path, step: int | None, output: Path, report: dict[str, Any], warnings: list[str]
) -> CommandResult:
    what = "the adapters" if report["entry"] is None else repr(report["entry"])
    origin = source.name if step is None else f"step {step}"
    lines = [f"{output}: {what} of {origin}, {size_text(report['bytes'])}"]
    lines += [f"  {each}" for each in report["files"]]
    lines += [f"left out {key}, which is tied to {first}" for key, first in report["tied"].items()]
    paths = {"path": str(source), "step": step, "output": str(output)}
    return CommandResult(paths | report, lines, warnings=warnings)


def _chosen_entry(
    opened: _native.CheckpointSource, name: str | None, rank: int | None
) -> tuple[str, EntryMetadata]:
    entries = {k: v for k, v in entries_of(opened, name, rank).items() if v.tensors}
    if not entries:
        raise NotFoundError(f"{'the checkpoint' if name is None else repr(name)} has no tensors")
    names = [each for each in _USUAL_ENTRIES if each in entries][:1] or list(entries)
    if len(names) > 1:
        raise UsageError(f"say which entry with --entry: {', '.join(names)}")
    return names[0], entries[names[0]]


def _weights_of(
    checkpoint: _native.Checkpoint, name: str, entry: EntryMetadata, prefix: str
) -> dict[str, Weight]:
    """Returns the entry's tensors by their stored names, in their stored dtypes."""
    stored = checkpoint.entry(name, entry.rank, False)
    assert stored is not None
    prefix = prefix and prefix.removesuffix(".") + "."
    weights = {
        key: Weight(
            key.removeprefix(prefix) or name,  # an entry that is a bare tensor has no key
            number,
            tuple(shape),
            dtype,
            entry.tensors[key].bytes // (math.prod(shape) or 1),
            dtype,
        )
        for key, (number, dtype, shape, _) in stored[1].items()
        if key.removeprefix(BASE_PREFIX).startswith(prefix) and not key.startswith(DATA_PREFIX)
    }
    if not weights:
        raise NotFoundError(f"no tensor of {name!r} has a name that starts with {prefix!r}")
    keys = {each.key for each in weights.values()}
    if "__metadata__" in keys or len(keys) < len(weights):
        raise UsageError(f"{name!r} has a tensor whose name a safetensors file cannot take")
    return weights


def _without_tied(
    weights: list[Weight], config: dict[str, Any]
) -> tuple[list[Weight], dict[str, str]]:
    """Drops the weights that the loader ties again, and returns the name that each is tied to."""
    firsts: dict[int, str] = {}
    tied = {}
    for each in weights:
        if ties_again(config, each.key, first := firsts.setdefault(each.id, each.key)):
            tied[each.key] = first
    return [each for each in weights if each.key not in tied], tied


def _shards(weights: list[Weight], most_bytes: int, is_adapter: bool) -> dict[str, list[Weight]]:
    if is_adapter:  # PEFT reads one file, of this name
        return {ADAPTER_WEIGHTS: weights}
    groups = list(_weights.in_groups(weights, lambda each: each.bytes, most_bytes))
    if len(groups) == 1:
        return {"model.safetensors": weights}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": g for i, g in enumerate(groups, 1)}


def _write(
    checkpoint: _native.Checkpoint, shards: dict[str, list[Weight]], folder: Path, is_adapter: bool
) -> list[str]:
    """Writes the shards and their index. Returns the keys of the weights whose cast overflowed."""
    total = sum(each.bytes for weights in shards.values() for each in weights)
    overflowed = []
    with progress("export", total) as advance:
        for name, weights in shards.items():
            overflowed += _weights.write(checkpoint, weights, folder / name, advance)
    if not is_adapter:
        weight_map = {each.key: name for name, weights in shards.items() for each in weights}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    return overflowed
