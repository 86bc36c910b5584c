"""Making a frame fit to compute from, whatever file it went through, and checking what it has."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pandas as pd

from nbsize.records import notes, schema
from nbsize.records.errors import unknown_choice
from nbsize.records.layer_columns import Column
from nbsize.report import double_counting
from nbsize.report.cells import as_declared
from nbsize.report.frame_kinds import DECLARED, listed, respellings
from nbsize.report.frame_kinds import FrameKind as FrameKind
from nbsize.report.frame_kinds import kind_of as kind_of
from nbsize.report.names import restore_names

#: The note that marks a frame whose rows overlap, so that adding them would count twice.
SUBTREE_TOTALS = "subtree_totals"


def declared_columns(frame: pd.DataFrame) -> dict[str, Column]:
    """The declarations of the frame's columns, in its order, less those that a user added."""
    return _declared(frame, DECLARED[kind_of(frame)])


def additive_columns(frame: pd.DataFrame) -> list[str]:
    return _additive(frame, DECLARED[kind_of(frame)])


def normalized(frame: pd.DataFrame, *kinds: FrameKind) -> pd.DataFrame:
    """A copy with the declared headers and dtypes, without blank rows, and safe to add up.

    With ``kinds``, a frame of any other kind is an error.
    """
    kind = kind_of(frame)
    if kinds and kind not in kinds:
        raise ValueError(f"This needs {_a_frame(*kinds)}, not {_a_frame(kind)}.")
    if notes.facts(frame).get(SUBTREE_TOTALS):
        raise ValueError(double_counting.SUBTREES)
    result = _with_declared_headers(frame, kind)
    declared = _declared(result, DECLARED[kind])
    result = _without_blank_rows(result)
    for name, column in declared.items():
        if column.unit != "text" and result[name].dtype != column.dtype:
            result[name] = as_declared(result[name], column)
    if "layer" in declared:
        restore_names(result)
    for name, column in declared.items():
        # pandas 3 calls its NaN-based str dtype equal to "string", so text is always cast.
        if column.unit == "text":
            result[name] = as_declared(result[name], column)
    double_counting.refuse(result, kind, declared)
    result.attrs = frame.attrs
    return result


def are_known(frame: pd.DataFrame, columns: Iterable[str]) -> bool:
    """Whether the frame has each of the columns, with a figure somewhere in it."""
    return all(name in frame and frame[name].notna().any() for name in columns)


def require(frame: pd.DataFrame, columns: Iterable[str], purpose: str) -> None:
    missing = [name for name in dict.fromkeys(columns) if name not in frame]
    if missing:
        raise ValueError(f"{purpose} needs {listed(missing)}, which this frame lacks.")


def require_known(frame: pd.DataFrame, columns: Collection[str], purpose: str) -> None:
    """As ``require``, and each column must have a figure somewhere."""
    require(frame, columns, purpose)
    for name in columns:
        if len(frame) and frame[name].isna().all():
            raise ValueError(
                f"{purpose} needs {name!r}, which is <NA> in every row.{why_unknown(frame)}"
            )


def why_unknown(frame: pd.DataFrame) -> str:
    """The frame's reasons for ``<NA>``, to end an error message with."""
    return "".join(f" {reason}" for reason in dict.fromkeys(notes.reasons(frame).values()))


def metric(frame: pd.DataFrame, by: str | None = None, *, summed: bool = True) -> str:
    """The column to rank by: ``by`` once checked, or else the memory of the weights."""
    declared = declared_columns(frame)
    additive = [name for name, column in declared.items() if column.additive]
    if by is None:
        return _default_metric(frame, additive)
    choices = [
        name
        for name in frame.select_dtypes("number")
        if isinstance(name, str) and (name in additive or name not in declared or not summed)
    ]
    if by in choices:
        return by
    if by in list(frame.columns):
        raise ValueError(f"Cannot rank by {by!r}: it is not an amount that can be added up.")
    raise unknown_choice("column", by, choices)


def note_lines(frame: pd.DataFrame) -> list[str]:
    """The frame's assumptions, then its reasons for ``<NA>``, a sentence or two each."""
    reasons = [f"<NA> for {topic}: {reason}" for topic, reason in notes.reasons(frame).items()]
    return [*notes.assumptions(frame), *reasons]


def _default_metric(frame: pd.DataFrame, additive: list[str]) -> str:
    usual = "bytes" if kind_of(frame) in ("tensor", "allocations") else "weight_bytes"
    if additive and usual not in additive:
        return additive[0]
    require(frame, [usual], "This")
    return usual


def _declared(frame: pd.DataFrame, columns: Mapping[str, Column]) -> dict[str, Column]:
    found = (schema.describe(name, columns) for name in frame.columns if isinstance(name, str))
    return {column.name: column for column in found if column}


def _additive(frame: pd.DataFrame, columns: Mapping[str, Column]) -> list[str]:
    return [name for name, column in _declared(frame, columns).items() if column.additive]


def _with_declared_headers(frame: pd.DataFrame, kind: FrameKind) -> pd.DataFrame:
    """A copy without notes, in which a named index has become columns."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    result = frame.reset_index(levels) if levels else frame.copy()
    # pandas deep-copies attrs for every column that is read.
    result.attrs = {}
    if respelt := respellings(result, kind):
        result = result.rename(columns=respelt)
    if result.columns.has_duplicates:
        repeated = result.columns[result.columns.duplicated()].unique()
        raise ValueError(f"The frame repeats {listed(repeated)}.")
    return result


def _without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    blank = np.arange(len(frame))
    for name in frame.columns:
        cells = frame[name].iloc[blank]
        is_blank = cells.isna()
        if not pd.api.types.is_numeric_dtype(cells):
            is_blank |= cells.isin(["", " "])
        blank = blank[is_blank.to_numpy(bool)]
        if not len(blank):
            return frame
    return frame.take(np.delete(np.arange(len(frame)), blank))


def _a_frame(*kinds: FrameKind) -> str:
    *others, last = kinds
    names = f"{', '.join(others)} or {last}" if others else last
    return f"{'an' if names.startswith('a') else 'a'} {names} frame"
