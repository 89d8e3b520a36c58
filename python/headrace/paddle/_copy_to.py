"""Copies distributed tensors to another device, mesh or layout."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace._base._errors import UsageError
from headrace._distributed import _resharding
from headrace._framework import _frameworks
from headrace._runtime._task import Task
from headrace.paddle import _devices, _distributed, _memory
from headrace.paddle._compat import core
from headrace.paddle._distributed import Spec


def copy_to(
    tensor: Any, mesh: Any = None, placements: Any = None, device: Any = None, *, stream: Any = None
) -> Task[Any]:
    """Copies a distributed tensor, or a dict or list of them, to another mesh, layout or device.

    An argument that is left out keeps the source's value. With a mesh or placements, every rank of
    either mesh must make the call. For a dict or list, `mesh` and `placements` may each be a dict
    or list with the same keys. The result is outside autograd. Wait for the task before writing to
    a source.
    """
    entries, form = _resharding.entries_of(tensor)
    if not entries or (mesh is None and placements is None):
        return _resharding.on_this_rank(list(entries.values()), form, device, stream, "place")

    meshes = _resharding.by_key("mesh", mesh, entries, isinstance(mesh, core.ProcessMesh))
    layouts = _resharding.by_key("placements", placements, entries, _are_placements(placements))
    chosen = None if device is None else _devices.device_name(device)
    rows: list[_resharding.Row] = []
    pieces, results, specs = [], [], []
    for key, each in entries.items():
        if not _distributed.is_distributed(each):
            what = "the tensor" if each is tensor else f"entry {key!r}"
            raise UsageError(f"{what} is not distributed; see paddle.distributed.shard_tensor")
        before = _distributed.spec_of(each)
        after = _result_spec(before, meshes.get(key), layouts.get(key))
        name = repr(key) if isinstance(tensor, Mapping) else ""
        rows.append((name, before.shape, before.sharding(), after.sharding()))
        pieces.append(_distributed.local(each))
        source = _memory.device_of(pieces[-1])
        results.append(_distributed.new_piece(after, each.dtype, chosen or source, source))
        specs.append(after)
    resharder = _frameworks.resharder()
    return _resharding.start(
        resharder, results, pieces, rows, stream, lambda: form(_distributed.wrapped(results, specs))
    )


def _are_placements(value: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(each, core.Placement) for each in value)


def _result_spec(spec: Spec, mesh: Any, placements: Any) -> Spec:
    if not (mesh is None or isinstance(mesh, core.ProcessMesh)):
        raise UsageError(f"mesh must be a ProcessMesh, not {mesh!r}")
    if not (placements is None or _are_placements(placements)):
        raise UsageError(f"placements must be a sequence of placements, not {placements!r}")
    return spec.replace(mesh, placements)
