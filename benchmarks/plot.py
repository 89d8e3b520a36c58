"""Draws the picture of docs/benchmarks.md from that page's tables: python -m benchmarks.plot"""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#1f6fb2", "#a9afb6"

_NUMBER = r"(-?[\d,]*\.?\d+)"
_CELL = re.compile(rf"{_NUMBER}[^(]*\({_NUMBER} to {_NUMBER}\)")
_NAMES_US = re.compile(r"headrace|\bhr\.")


class Panel(NamedTuple):
    title: str
    section: str  # its first table is drawn
    column: str
    are_all_ours: bool = False


class Bar(NamedTuple):
    name: str
    value: float
    low: float
    high: float


PANELS = [
    Panel("Seconds lost, one core computing", "Training time lost per checkpoint", "One core"),
    Panel("Seconds lost, both cores computing", "Training time lost per checkpoint", "Both"),
    Panel("Seconds lost by the Trainer", "The Hugging Face Trainer", "Seconds"),
    Panel("Seconds added to a step by averaging", "Averaging gradients", "Seconds"),
    Panel("All-reduce, speed / Open MPI", "All-reduce from C++", "Speed", are_all_ours=True),
    Panel("Nanoseconds to replay a node, host", "Replay on the host", "Trivial"),
]


def bars(page: str, panel: Panel) -> list[Bar]:
    """The rows that have an interval, but for controls and for ratios, which are in bold."""
    section = page.split(f"# {panel.section}\n")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()
    )
    column = next(i for i, name in enumerate(header) if name.startswith(panel.column))
    return [
        Bar(row[0].replace("`", ""), *(float(each.replace(",", "")) for each in cell.groups()))
        for row in rows
        if (cell := _CELL.match(row[column])) and "control" not in row[0]
    ]


def draw(axes: Axes, panel: Panel, drawn: list[Bar]) -> None:
    names, values, lows, highs = zip(*drawn, strict=True)
    colours = [OURS if panel.are_all_ours or _NAMES_US.search(name) else THEIRS for name in names]
    axes.barh(names, values, color=colours, height=0.7)
    axes.hlines(names, lows, highs, color="#30353b", linewidth=0.8)
    for name, value, high in zip(names, values, highs, strict=True):
        axes.annotate(f"{value:g}", (high, name), (4, 0), textcoords="offset points", va="center")
    if panel.are_all_ours:
        axes.axvline(1, color="white", linewidth=1)
    axes.set_title(panel.title, loc="left", fontweight="bold")
    axes.set_xlim(0, 1.15 * max(highs))
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text()
    # The same tables give the same file.
    mpl.rcParams.update({"font.size": 8.5, "svg.fonttype": "none", "svg.hashsalt": "headrace"})
    figure = Figure((11, 1.35 * len(PANELS)), layout="constrained")
    for axes, panel in zip(figure.subplots(len(PANELS) // 2, 2).flat, PANELS, strict=True):
        draw(axes, panel, bars(page, panel))
    figure.savefig(DOCS / "images/benchmarks.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
