"""The `headrace` command and the import, in new processes, beside a script or a system tool."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

import headrace as hr
from benchmarks.disk import cache, evict, files_in
from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.wide.case import Calls, Case, Inputs
from benchmarks.wide.copy_cases import Draw
from benchmarks.wide.race import race
from benchmarks.wide.state_cases import TENSORS

LIST = """
import argparse, json, pathlib, sys
rows = []
for folder in pathlib.Path(sys.argv[1]).glob("step-*"):
    size = sum(file.stat().st_size for file in folder.iterdir())
    manifest = json.loads((folder / "manifest.json").read_text())
    rows.append({"step": int(folder.name[5:]), "bytes": size})
print(json.dumps({"checkpoints": sorted(rows, key=lambda row: row["step"])}))
"""
SHOW = """
import json, sys, safetensors
with safetensors.safe_open(sys.argv[1], "numpy") as file:
    tensors = {name: {"shape": file.get_slice(name).get_shape()} for name in file.keys()}
print(json.dumps({"entries": {"model": {"tensors": tensors}}}))
"""
EXPORT = """
import os, sys, safetensors.numpy
source, output, dtype = sys.argv[1:]
weights = safetensors.numpy.load_file(source)
os.mkdir(output)
cast = {name: each.astype(dtype, copy=False) for name, each in weights.items()}
safetensors.numpy.save_file(cast, f"{output}/model.safetensors")
for path in (f"{output}/model.safetensors", output):
    os.fsync(os.open(path, os.O_RDONLY))
"""


def _python(*arguments: object) -> bytes:
    return subprocess.check_output([sys.executable, *map(str, arguments)])


_command = partial(_python, "-m", "headrace")


def _step(draw: Draw, inputs: Inputs) -> Path:
    with hr.Checkpointer(inputs.folder / "run") as checkpointer:
        state = {"model": draw(inputs, lambda array: array)}
        folder = checkpointer.save(0, state, files={"config.json": "{}"}).result()
    cache(folder)
    return folder


def _import(ours: str, peer: str, _inputs: Inputs) -> Calls:
    return Calls(partial(_python, "-c", f"import {ours}"), partial(_python, "-c", f"import {peer}"))


def _ls(steps: int, inputs: Inputs) -> Calls:
    with hr.Checkpointer(inputs.folder) as checkpointer:
        for step in range(inputs.size(steps)):
            checkpointer.save(step, {"model": {"weight": inputs.matrix(1024)}})
    return Calls(
        partial(_command, "ls", "--json", inputs.folder),
        partial(_python, "-c", LIST, inputs.folder),
        outcome=lambda text: [(r["step"], r["bytes"]) for r in json.loads(text)["checkpoints"]],
    )


def _show(draw: Draw, inputs: Inputs) -> Calls:
    def shapes(text: bytes) -> dict[str, Any]:
        tensors = json.loads(text)["entries"]["model"]["tensors"]
        return {name: each["shape"] for name, each in tensors.items()}

    folder = _step(draw, inputs)
    return Calls(
        partial(_command, "show", "--json", folder),
        partial(_python, "-c", SHOW, folder / "model.safetensors"),
        outcome=shapes,
    )


def _verify(draw: Draw, inputs: Inputs) -> Calls:
    """Both read the disk, and fail if a file differs from its recorded checksum."""
    folder, sums = _step(draw, inputs), inputs.folder / "sums"
    sums.write_bytes(subprocess.check_output(["sha256sum", *files_in(folder)]))

    def peer() -> None:
        evict(folder)
        subprocess.run(["sha256sum", "--quiet", "--check", sums], check=True)

    return Calls(partial(_command, "verify", folder), peer, outcome=lambda _: None)


def _export(draw: Draw, dtype: str, inputs: Inputs) -> Calls:
    folder, output = _step(draw, inputs), inputs.folder / "output"

    def anew(*arguments: object) -> None:
        if output.exists():
            shutil.rmtree(output)
        _python(*arguments)

    return Calls(
        partial(anew, "-m", "headrace", "export", folder, output, "--dtype", dtype),
        partial(anew, "-c", EXPORT, folder / "model.safetensors", output, dtype),
        outcome=lambda _: load_file(output / "model.safetensors"),
    )


MANY, LARGE = "20,000 small tensors", "8 x 32 MiB"
CASES = [
    Case("import headrace", "import numpy", partial(_import, "headrace", "numpy")),
    Case("command: ls of 3 steps", "a script", partial(_ls, 3)),
    Case("command: ls of 300 steps", "a script", partial(_ls, 300)),
    *(
        Case(f"command: show of {name}", "safetensors", partial(_show, TENSORS[name]))
        for name in (MANY, LARGE)
    ),
    Case(f"command: verify of {LARGE}", "sha256sum", partial(_verify, TENSORS[LARGE])),
    *(
        Case(
            f"command: export of {name} as {dtype}",
            "safetensors",
            partial(_export, TENSORS[name], dtype),
        )
        for name, dtype in (
            (MANY, "float32"),
            (LARGE, "float32"),
            (MANY, "float16"),
            (LARGE, "float16"),
        )
    ),
]


def measure(settings: Settings) -> Iterator[Figure]:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    return race(CASES, settings)
