"""Recognizes the files and folders that other tools write, without importing their parsers."""

import re
from pathlib import Path

from headrace import _native
from headrace._base._errors import DamageError
from headrace._foreign import _safetensors
from headrace._foreign._files import parsing

ZIP_START = b"PK\x03\x04"
# This is the pickle of a magic number, after two bytes that name the protocol.
OLD_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
# The names of a model's weights in a folder of Hugging Face's libraries, first choice first.
_WEIGHTS = [
    *(
        f"{stem}{suffix}{index}"
        for stem, suffix in [
            ("model", ".safetensors"),
            ("diffusion_pytorch_model", ".safetensors"),
            ("adapter_model", ".safetensors"),
            ("pytorch_model", ".bin"),
            ("diffusion_pytorch_model", ".bin"),
            ("adapter_model", ".bin"),
        ]
        for index in ("", ".index.json")
    ),
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0",
]
_STEP_IN_NAME = re.compile(r"(?:step|iter|iteration|checkpoint|ckpt)[-_=]?(\d{1,18})(?!\d)")


def is_foreign(path: Path) -> bool:
    """Whether this path has a known form, and is no step of ours. It may be damaged."""
    if path.is_dir():
        return bool(metadata_files(path) or weights_in(path))
    # A data file of DCP starts as a file of torch.save does, but is many of those in a row.
    if path.suffix == ".distcp" or is_part_of_step(path):
        return False
    return path.is_file() and (path.name.endswith(".index.json") or format_of(path) is not None)


def is_unfinished(path: Path) -> bool:
    return any(path.glob("*.distcp")) and not metadata_files(path)


def refuse_unfinished(path: Path) -> None:
    if is_unfinished(path):
        raise DamageError(f"{path} lacks the .metadata that DCP writes last, so it is unfinished")


def is_part_of_step(file: Path) -> bool:
    """Whether it is a tensor file of one of our steps, whose checksums are in the manifest."""
    if not (file.is_file() and _native.has_our_manifest(file.parent)):
        return False
    with parsing(file), file.open("rb") as stream:
        return b'"writer":"headrace"' in stream.read(64)


def step_in_name(path: Path) -> int | None:
    found = _STEP_IN_NAME.findall(path.name.lower())
    return int(found[-1]) if found else None


def metadata_files(folder: Path) -> list[Path]:
    """Returns a DCP folder's metadata. A save without collectives leaves one file for each rank."""
    whole = folder / ".metadata"
    return [whole] if whole.exists() else sorted(folder.glob("__*.metadata"))


def weights_in(folder: Path) -> Path | None:
    return next((path for name in _WEIGHTS if (path := folder / name).exists()), None)


def format_of(path: Path) -> str | None:
    with parsing(path), path.open("rb") as file:
        start = file.read(512)
    if start.startswith(ZIP_START) and b"/data.pkl" in start:
        return "torch"
    if start.startswith(b"\x80") and OLD_MAGIC in start[:32]:
        return "torch"
    is_safetensors = start[_safetensors.LENGTH_BYTES - 4 :].startswith(b'\0\0\0\0{"')
    return "safetensors" if is_safetensors or path.suffix == ".safetensors" else None
