"""What the tests of the command share."""

import json
import os
from pathlib import Path

import safetensors.torch
import torch

import headrace as hr

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHARDED = FIXTURES / "format-1-ranks"
CHUNK = 1 << 20
HEADER = 4096


def save(run, *steps, state=None, **options):
    with hr.Checkpointer(run, overwrite=True) as ckpt:
        for step in steps:
            ckpt.save(step, state or {"model": {"w": torch.full((2, 3), step)}}, **options)
    return ckpt.path(steps[-1])


def listed(cli, path, status=0):
    found = cli("ls", path, "--json", status=status)["checkpoints"]
    return [os.path.relpath(each["path"], path) for each in found]


def exported(folder):
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    files = {file: safetensors.torch.load_file(folder / file) for file in set(places.values())}
    return {key: files[file][key] for key, file in places.items()}


def contents(folder):
    return {each: each.stat().st_mtime_ns for each in [folder, *folder.rglob("*")]}
