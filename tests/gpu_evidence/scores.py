"""Predictions beside measurements, and what they come to."""

import statistics
from dataclasses import dataclass

from tests.gpu_evidence.cases import MIB, Case

MISS = 0.05
#: The statistics that are summed up, with the median error that is aimed at.
TARGETS = {"allocated": 0.005, "reserved": 0.01}
HEADING = """\
| Source | Device | Case | Statistic | Measured, MiB | nbsize, MiB | Ratio |
|---|---|---|---|--:|--:|--:|"""


@dataclass(frozen=True)
class Score:
    case: Case
    statistic: str
    predicted: float

    @property
    def ratio(self):
        return self.predicted / self.case.measured[self.statistic]

    @property
    def error(self):
        return abs(self.ratio - 1)

    @property
    def counts(self):
        return self.case.source.exact and self.statistic in TARGETS

    @property
    def row(self):
        source = self.case.source
        ratio = f"**{self.ratio:.3f}**" if self.error > MISS else f"{self.ratio:.3f}"
        return (
            f"| {source.name}{'' if self.counts else ' (loose)'} | {source.device} "
            f"| {self.case.name} | {self.statistic} "
            f"| {self.case.measured[self.statistic] / MIB:,.0f} | {self.predicted / MIB:,.0f} "
            f"| {ratio} |"
        )


def scores_of(case, predicted):
    return [Score(case, statistic, predicted[statistic]) for statistic in case.measured]


def summary(scores):
    """A Markdown table of the scores that count, with a row for each statistic."""
    lines = [
        "| Statistic | Figures | Median error | Target | Within 5% | Ratios |",
        "|---|--:|--:|--:|--:|---|",
    ]
    for statistic, target in TARGETS.items():
        if counted := [item for item in scores if item.counts and item.statistic == statistic]:
            median = statistics.median(item.error for item in counted)
            close = sum(item.error <= MISS for item in counted)
            ratios = [item.ratio for item in counted]
            lines.append(
                f"| {statistic} | {len(counted)} | {median:.2%} | {target:.1%} "
                f"| {close} ({close / len(counted):.0%}) | {min(ratios):.3f} to {max(ratios):.3f} |"
            )
    return "\n".join(lines)
