"""Calls from C++, beside `memcpy` and plain files. `benchmarks/wide_timer.cpp` has both sides."""

import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.figure import Figure
from benchmarks.settings import Settings
from benchmarks.wide.case import KIB, MIB, Case, Costs, Inputs
from benchmarks.wide.race import SAMPLE_SECONDS, race

TIMER = Path(__file__).parents[2] / "build/dev/benchmarks/wide_timer"

# The number of tensors, and the least and greatest bytes of each.
SIZES = {
    "4 small tensors": (4, 256, 2 * KIB),
    "1,000 x 1 KiB": (1000, KIB, KIB),
    "300 mixed tensors": (300, 16, MIB),
    "8 x 16 MiB": (8, 12 * MIB, 20 * MIB),
}
PEERS = {
    "copy": "memcpy",
    "concat": "memcpy",
    "split": "memcpy",
    "transpose": "a loop over tiles",
    "save": "a stream and a sum, synced",
    "restore": "a stream and a sum",
}


def _timed(call: str, count: int, low: int, high: int, inputs: Inputs) -> Costs:
    if not TIMER.exists():
        raise FileNotFoundError(f"{TIMER} is missing; `make bench` builds it")
    shapes = [
        inputs.matrix(max(4, inputs.size(inputs.between(low, high)))).shape for _ in range(count)
    ]
    command = [
        str(TIMER),
        call,
        str(inputs.folder),
        *(str(side) for shape in shapes for side in shape),
    ]
    timer = inputs.enter(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    def sample(side: bytes) -> float:
        assert timer.stdin is not None
        assert timer.stdout is not None
        timer.stdin.write(b"%b %f\n" % (side, 0 if inputs.tiny else SAMPLE_SECONDS))
        timer.stdin.flush()
        return float(timer.stdout.readline())

    return Costs(partial(sample, b"ours"), partial(sample, b"peer"))


CASES = [
    Case(f"C++: {call} of {name}", peer, partial(_timed, call, *sizes))
    for call, peer in PEERS.items()
    for name, sizes in SIZES.items()
]


def measure(settings: Settings) -> Iterator[Figure]:
    return race(CASES, settings)
