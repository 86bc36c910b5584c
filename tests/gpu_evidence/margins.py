"""Each published figure against the margin of its kind of job.

``figures.csv`` keeps all 70 with their predictions, so that a test need not trace them to check
a margin. ``python -m tests.benchmarks.margins`` writes it, and ``test_figures.py`` keeps it true.
"""

import csv
from pathlib import Path
from typing import NamedTuple

from nbsize.analysis import margin

TABLE = Path(__file__).with_name("figures.csv")
ERRORS = {
    "32 bits": margin.GPU_IN_32_BITS,
    "16 bits": margin.GPU_IN_16_BITS,
    "several": margin.SEVERAL_GPUS,
}
SHARES = {kind: error.share for kind, error in ERRORS.items()}


class Figure(NamedTuple):
    title: str
    statistic: str
    kind: str
    measured: int
    predicted: int
    #: What the margin is a share of: ``required_bytes`` less the context.
    base: int

    @property
    def ratio(self):
        return self.predicted / self.measured

    @property
    def shortfall(self):
        """How far nbsize is under the measurement, in the margin's terms."""
        return (self.measured - self.predicted) / self.base


def kind_of(frame, name):
    """A pass whose margin has no bound does not tell, and is held to the smallest margin."""
    doubts = " ".join(frame[f"{name}_doubts"].dropna())
    return next((kind for kind, error in ERRORS.items() if error.describe() in doubts), "32 bits")


def figures_of(title, measured, predicted):
    return [
        Figure(title, name, predicted["kind"], int(value), predicted[name], predicted["least"])
        for name, value in measured.items()
    ]


def could_give_a_false_yes(figures, shares=SHARES):
    return [figure for figure in figures if figure.shortfall > shares[figure.kind]]


def saved():
    with TABLE.open(newline="") as file:
        _header, *rows = csv.reader(file)
    return [Figure(*row[:3], *map(int, row[3:])) for row in rows]


def save(figures):
    with TABLE.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Figure._fields, *figures])
