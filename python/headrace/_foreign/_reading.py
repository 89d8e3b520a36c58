"""Opens another tool's checkpoint, and divides it into entries."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from headrace import _native
from headrace._foreign import _dcp, _safetensors, _torch_save
from headrace._foreign._files import File, StoredTensor, parsing
from headrace._foreign._layouts import (
    format_of,
    is_foreign,
    metadata_files,
    refuse_unfinished,
    step_in_name,
    weights_in,
)
from headrace._foreign._manifest import Manifest
from headrace._foreign._pickles import StandIn, items_of, name_of
from headrace._foreign._trees import Flattened
from headrace._state._collector import collector_paused

# What the Trainer and Accelerate save beside the weights. Each is the entry of the same name.
_COMPANION = re.compile(
    r"(model|optimizer|scheduler|scaler|rng_state|random_states|sampler|dl_state_dict"
    r"|custom_checkpoint)(_\d+)?(\.pt|\.pth|\.bin|\.pkl|\.safetensors|)"
)
_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")
_LONGEST_NAME, _MOST_MODULES = 4096, 1 << 18


class Imported(NamedTuple):
    native: _native.Checkpoint
    step: int | None
    unchecked_files: list[str]  # These have no checksums.


@collector_paused()
def read(path: Path) -> Imported:
    refuse_unfinished(path)
    manifest = Manifest(path if path.is_dir() else path.parent)
    steps: list[Any] = []
    for source, state in _parts_of(path):
        with parsing(source):
            manifest.add(state)
            steps += [state.get(key) for key in _STEP_KEYS]
            if type(trainer := state.get("trainer_state")) is dict:
                steps.append(trainer.get("global_step"))
    steps.append(step_in_name(path))
    step = next((each for each in steps if type(each) is int and 0 <= each < 2**63), None)
    return Imported(manifest.open(step), step, manifest.unchecked_files())


def _parts_of(path: Path) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Yields the entries of a checkpoint in groups, each with the file that describes them."""
    if not path.is_dir():
        with parsing(path):
            yield path, _entries_of(_load(path))
    elif metadata := metadata_files(path):
        with parsing(metadata[0]):
            yield metadata[0], _entries_of(_dcp.load(metadata))
            if (extras := path / "meta.pt").is_file():  # Lightning keeps its plain values there.
                yield extras, _entries_of(_load(extras))
    else:
        weights = weights_in(path)
        assert weights is not None
        yield weights, {"model": _load(weights)}
        for each in sorted(path.iterdir()):
            name = each.stem.removesuffix("_0") if each.is_dir() else each.stem
            if _COMPANION.fullmatch(each.name) and name != "model" and is_foreign(each):
                yield each, {name: _load(each)}
        if (state := path / "trainer_state.json").exists():
            yield state, {"trainer_state": File.at(state).json()}


def _load(path: Path) -> Any:
    """Returns the one value that a file, an index of shards or a DCP folder holds."""
    with parsing(path):
        if path.is_dir():
            # Accelerate puts the value under one key.
            (value,) = _dcp.load(metadata_files(path) or [path / ".metadata"]).values()
            return value
        if path.name.endswith(".index.json"):
            return _load_shards(path)
        return _load_file(File.at(path))


def _load_file(file: File) -> Any:
    kind = format_of(file.path)
    if kind is None:
        raise ValueError("it starts neither as a file of torch.save, nor as safetensors")
    return _torch_save.load(file) if kind == "torch" else _safetensors.load(file)


def _load_shards(index: Path) -> dict[str, Any]:
    placed = File.at(index).json()["weight_map"]
    shards = {
        name: dict(items_of(_load_file(File.named_by(index, name))) or ())
        for name in set(placed.values())
    }
    for key, name in placed.items():
        if key not in shards[name]:
            raise ValueError(f"it lists {key!r} in {name}, which does not have it")
    return {key: shards[name][key] for key, name in placed.items()}


def _entries_of(value: Any) -> dict[Any, Any]:
    """Divides a saved value. Bare weights are "model", and a bare optimizer is "optimizer"."""
    if _is_module(value):
        return {"model": _state_dict_of(value)}
    items = list(value.items()) if type(value) is Flattened else items_of(value)
    if items is None or not all(type(key) in {str, int} for key, _ in items):
        return {"model" if _is_tensor(value) else "state": value}
    state = dict(items)
    if "param_groups" in state:
        return {"optimizer": value}
    is_state_dict = isinstance(value, StandIn) and "_metadata" in (value.state or ())
    weights = {k: v for k, v in items if _is_tensor(v) or str(k).endswith("_extra_state")}
    if is_state_dict or (state and len(weights) == len(state)):
        return {"model": value}
    # Some trainers put a model's weights beside the other entries.
    if "model" not in state and any("." in str(key) for key in weights):
        return {"model": weights} | {key: each for key, each in items if key not in weights}
    return {k: _state_dict_of(v) if _is_module(v) else v for k, v in items}


def _is_tensor(value: Any) -> bool:
    return type(value) is StoredTensor or "._rebuild_" in (name_of(value) or "")


def _is_module(value: Any) -> bool:
    return isinstance(value, StandIn) and type(value.state) is dict and "_modules" in value.state


def _state_dict_of(root: StandIn) -> dict[str, Any]:
    """Returns the parameters and buffers of a module that was pickled whole."""
    members: dict[str, Any] = {}
    pending = [("", root)]
    for _ in range(_MOST_MODULES):
        if not pending:
            return members
        prefix, module = pending.pop()
        if len(prefix) > _LONGEST_NAME:
            break
        state = module.state
        unsaved = state.get("_non_persistent_buffers_set", ())
        unsaved = unsaved.arguments[0] if isinstance(unsaved, StandIn) else unsaved
        for kind in ("_parameters", "_buffers"):
            for name, tensor in items_of(state[kind]) or ():
                if tensor is not None and name not in unsaved:
                    members[prefix + name] = tensor
        children = reversed(items_of(state["_modules"]) or [])
        pending += [(f"{prefix}{name}.", child) for name, child in children if child is not None]
    raise ValueError("its pickled module contains itself")
