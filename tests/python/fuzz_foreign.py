"""Changes other tools' files at random, and reads them. Run it with a number of seconds.

Each input must be read or refused with an error of ours. A changed `torch.save` archive that is
read must give the values that were saved, unless its checksums have been cleared.
"""

import faulthandler
import itertools
import random
import re
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from commands import FIXTURES
from support import assert_same

import headrace as hr

NUMBERS = [b"\0", b"\xff\xff\xff\x7f", b"\xff" * 8, b"0", b"-1", b"4096", b"9" * 19, b"1e99"]


def write_samples(folder):
    """Gives each file to change, with the path that opens it."""
    shutil.copytree(FIXTURES / "torch-2.11", folder, dirs_exist_ok=True)
    base = torch.arange(24.0).view(2, 3, 4)
    values = [base.permute(2, 0, 1), base[0, 0].expand(2, 4), torch.eye(2).to_sparse(), {1}, b"a"]
    state = {"values": values, "array": np.ones((2, 2)), "net": torch.nn.Linear(1, 1)}
    torch.save(state, folder / "values.pt")
    # A checksum of 0 counts as none, which lets changes reach the pickle's reader.
    content = (folder / "values.pt").read_bytes()
    cleared = re.sub(rb"(PK\x01\x02.{12}).{4}", lambda m: m[1] + bytes(4), content, flags=re.DOTALL)
    (folder / "unchecked.pt").write_bytes(cleared)
    hub = folder / "hub"
    hub.mkdir()
    safetensors.torch.save_file({"a": base, "b": base.half()}, hub / "1.safetensors")
    index = '{"weight_map": {"a": "1.safetensors", "b": "1.safetensors"}}'
    (hub / "model.safetensors.index.json").write_text(index)
    files = sorted(each for each in folder.rglob("*") if each.is_file())
    return [(each, each if each.parent == folder else each.parent) for each in files]


def changed(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        # Most formats have their metadata at the start.
        at = rng.randrange(max(1, min(len(data), rng.choice([200, 1500, len(data)]))))
        other, count = rng.randrange(len(content)), rng.randrange(1, 40)
        number = rng.choice(NUMBERS)
        removed, added = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, bytes([content[at % len(content)] ^ (1 << rng.randrange(8))])),
                (len(number), number),
                (1, number),
                (count, content[other : other + count]),
                (rng.choice([count, len(data)]), b""),
            ]
        )
        data[at : at + removed] = added
    return bytes(data)


def outcomes(folder, seed):
    """Yields whether each input was read, without end. An input that fails stays in `folder`."""
    rng, samples = random.Random(seed), write_samples(folder)
    sound = hr.open(folder / "job.pt").load()
    for file, path in itertools.cycle(samples):
        content = file.read_bytes()
        file.write_bytes(changed(content, rng))
        try:
            with warnings.catch_warnings(action="ignore"):
                state = hr.open(path).load()
        except hr.Error:
            state = None
        if state is not None and file.name == "job.pt":
            assert_same(state, sound)
        file.write_bytes(content)
        yield state is not None


if __name__ == "__main__":
    seed, end = random.randrange(1 << 32), time.monotonic() + float(sys.argv[1])
    folder = Path(tempfile.mkdtemp(prefix="fuzz-foreign-"))
    print(f"seed {seed}, in {folder}", flush=True)  # noqa: T201
    counts = [0, 0]
    for was_read in outcomes(folder, seed):
        counts[was_read] += 1
        faulthandler.dump_traceback_later(20, exit=True)
        if time.monotonic() > end:
            break
    shutil.rmtree(folder)
    print(f"{counts[False]} inputs were refused, and {counts[True]} were read")  # noqa: T201
