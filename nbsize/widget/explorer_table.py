"""What the explorer shows of a frame: ``js/src/model/data.ts`` is its counterpart."""

import enum
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbsize.records.layer_columns import Column
from nbsize.report.blocks import fold
from nbsize.report.hierarchy import Hierarchy


class RowKind(enum.IntEnum):
    LAYER = 0
    #: An ancestor that the frame has no row for.
    ANCESTOR = 1
    #: A row of a tensor frame.
    TENSOR = 2
    #: A tensor listed under a layer whose own row already counts it.
    DETAIL = 3


@dataclass(frozen=True)
class Heading:
    """A column of the explorer."""

    name: str
    label: str
    unit: str
    meaning: str
    additive: bool = False
    priority: int | None = None
    #: In a comparison, the columns of a family are shown together.
    family: str | None = None
    #: In a comparison, the position of the model that the column describes.
    model: int | None = None
    signed: bool = False
    #: A ratio has no cells: the browser divides the subtree totals of these two columns.
    ratio: tuple[str, str] | None = None

    @classmethod
    def of(cls, column: Column, *, known: bool = True) -> "Heading":
        """A column without a ``known`` cell is offered, but not shown by default."""
        priority = column.priority if known else None
        meaning = plain(column.meaning)
        return cls(column.name, column.label, column.unit, meaning, column.additive, priority)


@dataclass(frozen=True)
class Table:
    #: A column per heading, and those of ``outline``. The first row is the root.
    cells: pd.DataFrame
    headings: list[Heading]
    #: The column that sizes the icicle until the user picks another.
    metric: str
    #: The frame's column that names its rows, which is what a selection lists.
    key: str
    #: The short names of a comparison's models. ``_presence`` has a digit for each, 1 or 0.
    models: tuple[str, ...] = ()

    def heading(self, name: str) -> Heading:
        return next(heading for heading in self.headings if heading.name == name)

    @property
    def metrics(self) -> list[str]:
        return [each.name for each in self.headings if each.additive and not each.signed]


def plain(markdown: str) -> str:
    """A column's meaning without its backticks."""
    return markdown.replace("`", "")


def outline(tree: Hierarchy, with_rows: np.ndarray) -> pd.DataFrame:
    """Where each layer of ``tree`` stands. Those not at ``with_rows`` are only ancestors."""
    folded, patterns = fold(tree)
    places = pd.DataFrame(
        {
            "_path": pd.array(tree.layers, dtype="string"),
            "_parent": tree.parents,
            "_pattern": pd.array(folded.layers, dtype="string")[patterns],
            "_kind": int(RowKind.ANCESTOR),
            "_mark": pd.Series(pd.NA, index=range(len(tree.layers)), dtype="string"),
            "type": pd.array(tree.types, dtype="string"),
        }
    )
    places.loc[with_rows, "_kind"] = int(RowKind.LAYER)
    return places
