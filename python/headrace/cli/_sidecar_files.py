"""The files that go beside exported weights: the configuration, the tokenizer and the like."""

import json
import shutil
from pathlib import Path
from typing import Any

from headrace import _native
from headrace._base._errors import DamageError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# An index would describe the checkpoint's own files, and a loader would prefer other weights.
_SUPERSEDED = (".safetensors", ".safetensors.index.json", ".bin.index.json")
# What Hugging Face writes for a configuration or a tokenizer.
_LOOSE = (".json", ".txt", ".model", ".jinja")


def adapters_in(opened: _native.CheckpointSource, source: Path) -> bool:
    """Whether the checkpoint has PEFT's files. Each adapter but the default has a subfolder."""
    is_attached = any(name == ADAPTER_WEIGHTS and attached for name, _, attached in opened.files())
    return is_attached or any(source.glob(f"*/{ADAPTER_WEIGHTS}"))


def copy_sidecar_files(
    opened: _native.CheckpointSource, source: Path, folder: Path, *, with_adapters: bool
) -> list[str]:
    """Copies the files, and returns a warning about any that have no checksum in the manifest."""
    if source.is_file():
        return []
    # The configuration of PEFT's own weights would misdescribe any others.
    adapters = {ADAPTER_CONFIG, ADAPTER_WEIGHTS} if adapters_in(opened, source) else set()

    def is_wanted(name: str, is_listed: bool) -> bool:
        if name in adapters:
            return with_adapters
        return not name.endswith(_SUPERSEDED) and (is_listed or name.endswith(_LOOSE))

    files = opened.files()
    for index, (name, _, is_attached) in enumerate(files):
        if is_attached and is_wanted(name, True):
            with (folder / name).open("xb") as file:
                opened.read_file(index, file.write)

    listed = {source / name for name in ("manifest.json", *(name for name, _, _ in files))}
    try:
        loose = [
            path.relative_to(source)
            for path in sorted([*source.iterdir(), *source.glob("[!.]*/*")])
            if path not in listed and is_wanted(path.name, False) and path.is_file()
        ]
        for path in loose:
            (folder / path).parent.mkdir(exist_ok=True)
            with (source / path).open("rb") as original, (folder / path).open("wb") as copy:
                shutil.copyfileobj(original, copy, 8 << 20)
    except FileNotFoundError as error:
        raise DamageError(f"{error.filename} was deleted while it was being copied") from None
    if not source.is_dir():  # a listing that was cut short raises nothing
        raise DamageError(f"{source} was deleted while it was being copied")
    return [f"copied with no checksum to compare: {', '.join(map(str, loose))}"] if loose else []


def model_config(folder: Path) -> dict[str, Any]:
    """Returns config.json if it describes a Hugging Face model, and otherwise an empty dict."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) and "model_type" in config else {}


def record_dtype(folder: Path, dtype: str) -> None:
    """Writes `dtype` to config.json, so that `from_pretrained` does not cast the weights back."""
    if config := model_config(folder):
        before = json.dumps(config)
        config.setdefault("dtype", dtype)
        _replace_dtype(config, dtype)
        if json.dumps(config) != before:
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _replace_dtype(config: dict[str, Any], dtype: str) -> None:
    config.update(dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, dtype))
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part:
            _replace_dtype(part, dtype)
