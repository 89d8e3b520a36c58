"""Checks that the includes under src/ point one way, and that no folder has too many modules.

import-linter checks the direction of the Python package's imports: see pyproject.toml.
"""

import functools
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_MODULES = 24

# A folder may include from the folders that it lists, and from whatever those may include.
LAYERS = {
    "base": [],
    "simd": [],
    "trace": ["base"],
    "storage": ["base"],
    "storage/object": ["storage"],
    "runtime": ["trace"],
    "memory": ["runtime"],
    "transfer": ["memory", "simd"],
    "graph": ["transfer"],
    "offload": ["transfer"],
    "comm/common": ["transfer"],
    "comm/shm": ["comm/common"],
    "comm/table": ["comm/common"],
    "comm/channel": ["comm/table"],
    "comm": ["comm/channel", "comm/shm"],
    "reducer": ["comm"],
    "shard": ["comm"],
    "checkpoint/format": ["memory", "simd", "storage"],
    "checkpoint/repository": ["checkpoint/format"],
    "checkpoint/coordinator": ["runtime", "simd"],
    "checkpoint/signals": ["runtime"],
    "checkpoint/restore": ["checkpoint/repository", "checkpoint/coordinator", "transfer"],
    "checkpoint/save": ["checkpoint/restore", "checkpoint/signals"],
    "checkpoint/tier": ["checkpoint/save"],
    "checkpoint": ["checkpoint/tier"],
}


@functools.cache
def reachable(folder: str) -> frozenset[str]:
    return frozenset([folder]).union(*map(reachable, LAYERS[folder]))


def wrong_includes() -> list[str]:
    problems = []
    for path in sorted((ROOT / "src").rglob("*.*")):
        folder = path.parent.relative_to(ROOT / "src").as_posix()
        if folder not in LAYERS:
            problems.append(f"src/{folder} is not listed in {__file__}")
            continue
        problems += [
            f"{path.relative_to(ROOT)} includes from {included}, which is not beneath {folder}"
            for included in re.findall(r'^#include "(.+)/[^/]+"', path.read_text(), re.MULTILINE)
            if included != "headrace" and included not in reachable(folder)
        ]
    return problems


def crowded_folders() -> list[str]:
    """A header and its source file count as one module."""
    modules: dict[Path, set[str]] = {}
    for top in ("src", "backends", "python"):
        for path in (ROOT / top).rglob("*"):
            if path.suffix in {".h", ".cpp", ".py"} and not path.stem.startswith("__"):
                modules.setdefault(path.parent, set()).add(path.stem)
    return [
        f"{folder.relative_to(ROOT)} has {len(names)} modules, over {MOST_MODULES}; split it"
        for folder, names in modules.items()
        if len(names) > MOST_MODULES
    ]


if __name__ == "__main__":
    sys.exit("\n".join(wrong_includes() + crowded_folders()) or 0)
