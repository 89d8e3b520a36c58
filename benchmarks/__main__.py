"""Measures headrace beside its peers, prints a table and writes the same figures as JSON."""

import argparse
import json
import platform
import re
import signal
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import runner
from benchmarks.disk import CORES
from benchmarks.figure import Figure, table
from benchmarks.rows import GPU, HOST, PADDLE, ROWS, WIDE
from benchmarks.settings import Settings

BUILD = Path(__file__).parents[1] / "build"
GROUPS = {
    "host": [*HOST, *PADDLE],
    "paddle": list(PADDLE),
    "gpu": ["wide-gpu", *GPU],
    "wide": list(WIDE),
}
UNLIMITED = 7 * 24 * 3600.0


def parse_arguments() -> argparse.Namespace:
    rows = "\n".join(f"  {name:17} {row.about} ({row.seconds:g} s)" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"rows, with their time budgets:\n{rows}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        metavar="ROW",
        help='a row, or all of "host" (the default), "paddle", "gpu", "wide"',
    )
    add("--rounds", type=int, help="take this many rounds, and lift the rows' own time budgets")
    add("--seconds", type=float, help="the time budget of each row")
    add("--limit", type=float, default=UNLIMITED, help="seconds after which all work is stopped")
    add("--row-limit", type=float, default=UNLIMITED, help="the same for each row")
    add("--directory", type=Path, default=BUILD, help="a folder on the disk to measure")
    add("--json", type=Path, default=BUILD / "benchmarks.json", help="where the figures go")
    add("--gpu", default="cuda", help='the device of the GPU rows; "cpu" rehearses them')
    add("--paddle", type=Path, default=BUILD / "paddle/bin/python", help="a Python with Paddle")
    add("--tiny", action="store_true", help="rehearse at sizes whose figures mean nothing")
    add("--only", default="", metavar="REGEX", help="only the wide or capture cases that match")
    add("--seed", type=int, default=0, help="draws the shapes and values of the wide cases")
    arguments = parser.parse_args()

    names = arguments.rows or ["host"]
    arguments.rows = [row for name in names for row in GROUPS.get(name, [name])]
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no row is called {unknown[0]}; choose from {', '.join(ROWS)}")
    for option in ("rounds", "seconds", "limit", "row_limit"):
        if (value := getattr(arguments, option)) is not None and value <= 0:
            parser.error(f"--{option.replace('_', '-')} must be positive")
    if arguments.seed < 0:
        parser.error("--seed must not be negative")
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    return arguments


def describe_machine() -> dict[str, Any]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": CORES,
        "kernel": platform.release(),
        "python": platform.python_version(),
        "torch": metadata.version("torch"),
    }


def run_row(name: str, arguments: argparse.Namespace, end: float) -> tuple[list[Figure], str]:
    """Gives the figures that the row reached, and what stopped it, if anything did."""
    row, now = ROWS[name], time.monotonic()
    if now >= end:
        return [], "no time was left for it"
    end = min(end, now + arguments.row_limit)
    seconds = arguments.seconds or (UNLIMITED if arguments.rounds else row.seconds)
    # A row always takes one round, which on a slow disk can outlast its budget.
    kill_at = min(end, now + 30 + seconds * (1.5 if name in GPU else 5))
    figures = []
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.directory) as directory:
        settings = Settings(
            directory=Path(directory),
            rounds=arguments.rounds or (1 if arguments.tiny and name in WIDE else row.rounds),
            deadline=now + min(seconds, 0.8 * (end - now)),
            gpu=arguments.gpu,
            tiny=arguments.tiny,
            seed=arguments.seed,
            only=arguments.only,
        )
        try:
            for figure in runner.run(row, settings, kill_at, arguments.paddle):
                print(f"  {figure}", flush=True)
                figures.append(figure)
        except runner.RowError as error:
            return figures, str(error)
    return figures, ""


def clean_up_and_exit(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # timeout(1) sends it twice
    sys.exit(128 + number)


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, clean_up_and_exit)
    arguments.directory.mkdir(parents=True, exist_ok=True)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    end = time.monotonic() + arguments.limit

    machine = describe_machine()
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    results: dict[str, dict[str, Any]] = {}
    in_order: list[Figure] = []
    wide: list[Figure] = []
    for name in arguments.rows:
        print(f"{name}: {ROWS[name].about}", flush=True)
        start = time.monotonic()
        figures, error = run_row(name, arguments, end)
        seconds = time.monotonic() - start
        print(f"  {f'FAILED: {error}' if error else 'done'} ({seconds:.0f} s)", flush=True)
        (wide if name in WIDE else in_order).extend(figures)
        results[name] = {
            "seconds": seconds,
            "error": error,
            "figures": [figure.to_json() for figure in figures],
        }
        report = {
            "machine": machine,
            "tiny": arguments.tiny,
            "seed": arguments.seed,
            "rows": results,
        }
        arguments.json.write_text(json.dumps(report, indent=1))

    wide.sort(key=lambda figure: figure.share_of_target, reverse=True)
    print(f"\n{table(figure for figure in wide + in_order if figure.target)}")
    if wide:
        missed = sum(figure.share_of_target > 1 for figure in wide)
        print(
            f"A wide case is our cost over its peer's. Of {len(wide)}, {missed} missed the target."
        )
    print(f"\nEvery figure and sample is in {arguments.json}.")
    if failed := [name for name, result in results.items() if result["error"]]:
        print(f"These rows did not finish: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
