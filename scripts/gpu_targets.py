"""Prints how a run of gpu-check stands against the project's targets for a GPU.

python scripts/gpu_targets.py LOG BENCHMARKS_JSON
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The benchmarks hold the bounds. These patterns choose their figures.
FIGURES = {
    "time lost to a save": r"default: lost to a later save",
    "time lost to the first save": r"default: lost to the first save",
    ".item() during an offload": r"\.item\(\) during offload",
    "offload beside a bare copy": r"\d+ MiB, offload: speed / bare copy",
    "offload of activations": r"activations: (step / plain|reserved memory saved / offloaded)",
    "offload of an optimizer": r"optimizer: (step / plain|reserved memory saved / offloaded)",
    "capture beside a one-stream graph": r".*, capture: .* / one-stream graph",
    "the back end beside reduce-overhead": r".*, back end: .* / reduce-overhead",
    "small calls beside PyTorch's": r"GPU: .*",
}
JOB_TESTS = 22  # those of test_gpu_jobs.py that need a GPU


def report(log: str, benchmarks: Path) -> Iterator[str]:
    rows = json.loads(benchmarks.read_text())["rows"] if benchmarks.exists() else {}
    figures = [figure for row in rows.values() for figure in row["figures"]]
    for name, pattern in FIGURES.items():
        found = [figure for figure in figures if re.fullmatch(pattern, figure["what"])]
        if not found:
            yield f"{name}: not measured"
        for figure in found:
            value = f"{figure['estimate']['value']:.4g} {figure['unit']}"
            comparison, bound = figure["target"]
            yield f"{figure['what']}: {value}, target {comparison} {bound}: {figure['verdict']}"

    passed = sum("test_gpu_jobs.py::" in line and "PASSED" in line for line in log.splitlines())
    verdict = "met" if passed >= JOB_TESTS else "missed"
    yield f"tests of whole jobs: {passed} of {JOB_TESTS} passed: {verdict}"


if __name__ == "__main__":
    print(*report(Path(sys.argv[1]).read_text(errors="replace"), Path(sys.argv[2])), sep="\n")
