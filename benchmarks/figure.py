"""One line of results, and whether it meets its target."""

import operator
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tabulate import tabulate

from benchmarks.estimate import Estimate

Target = tuple[Literal["<", "<=", ">="], float]

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}


@dataclass(frozen=True)
class Figure:
    what: str
    estimate: Estimate
    unit: str
    target: Target | None = None
    note: str = ""  # such as the two sides of a ratio

    @property
    def share_of_target(self) -> float:
        """Of an upper bound, so more than 1 is a miss."""
        assert self.target is not None
        return self.estimate.value / self.target[1]

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        compare, bound = _COMPARISONS[self.target[0]], self.target[1]
        met = compare(self.estimate.value, bound)
        certain = all(compare(end, bound) == met for end in self.estimate.interval or ())
        return ("met" if met else "missed") + ("" if certain else ", within noise")

    def cells(self) -> list[str]:
        interval = self.estimate.interval
        return [
            self.what,
            f"{_rounded(self.estimate.value)} {self.unit}".strip(),
            " to ".join(map(_rounded, interval or ())),
            str(len(self.estimate.samples) or ""),
            f"{self.target[0]} {self.target[1]:.3g}" if self.target else "",
            self.verdict,
            self.note,
        ]

    def __str__(self) -> str:
        what, value, interval, _, _, verdict, note = self.cells()
        parts = [f"{what}: {value}", interval and f"({interval})", verdict, note and f"[{note}]"]
        return " ".join(filter(None, parts))

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "verdict": self.verdict}


def table(figures: Iterable[Figure]) -> str:
    headers = ["what", "value", "interval", "n", "target", "verdict", ""]
    body = tabulate([f.cells() for f in figures], headers, "github", disable_numparse=True)
    return f"{body}\n\nAn interval has 95% confidence, or is the range of a few samples."


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
