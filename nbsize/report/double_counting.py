"""Refusing a frame in which an amount stands on two rows, so that a sum would count it twice.

That happens when a total is added by hand, when frames are concatenated, and in ``tree()``. CSV
drops a frame's notes, so each is told from the rows themselves.
"""

import re

import numpy as np
import pandas as pd

from nbsize.records import schema
from nbsize.records.layer_columns import Column
from nbsize.report.frame_kinds import FrameKind
from nbsize.report.names import CSV_ADVICE

SUBTREES = (
    "The rows of tree() contain one another, so adding them would count layers twice. "
    "Use the frame that it was made from."
)
_DROP_IT = "If it is a total added by hand, drop it."
_CONCATENATED = "To set models side by side, use nbsize.compare."
_TOTAL = re.compile(r"\W*((grand|sub)\W*)?(totals?|sum|all)\W*", re.IGNORECASE)
_PLACE = ("layer", "type", "parent", "depth")


def refuse(frame: pd.DataFrame, kind: FrameKind, declared: dict[str, Column]) -> None:
    """``declared`` describes the frame's columns, which have their dtypes."""
    amounts = [name for name, column in declared.items() if column.additive]
    texts = [name for name, column in declared.items() if column.unit == "text"]
    if kind in ("layer", "tensor", "compare"):
        _refuse_rows_without_a_place(frame)
    _refuse_repeats(frame, kind)
    if kind == "layer":
        _refuse_extra_rows(frame)
    # tree() has a row per layer, and no column that describes one beyond its place.
    may_be_a_tree = kind in ("layer", "tensor") and set(declared) <= {*_PLACE, *amounts}
    if may_be_a_tree and frame["layer"].is_unique and _holds_subtrees(frame, amounts):
        raise ValueError(SUBTREES)
    _refuse_a_total(frame, amounts, texts)


def _refuse_rows_without_a_place(frame: pd.DataFrame) -> None:
    if frame["layer"].isna().any():
        raise ValueError(f"Some rows have no layer name. {_DROP_IT} {CSV_ADVICE}")
    is_below_root = frame["layer"] != schema.ROOT
    if len(frame) and is_below_root.all():
        # The root may have been renamed.
        is_below_root.iloc[0] = False
    for column in ("depth", "parent"):
        if column in frame and frame[column].notna().any():
            stray = frame["layer"][frame[column].isna() & is_below_root]
            if len(stray):
                raise ValueError(
                    f"Row {stray.iloc[0]!r} has no {column}. {_DROP_IT} {_CONCATENATED}"
                )


def _refuse_repeats(frame: pd.DataFrame, kind: FrameKind) -> None:
    if kind == "allocations":
        # Allocations may be alike in every column, so only the index can show a repeat.
        if frame.index.has_duplicates:
            raise ValueError(
                "The index repeats, as it does in frames that were concatenated, and their sum is "
                "no peak. If you mean to add these rows, call reset_index(drop=True)."
            )
        return
    keys = {
        "layer": ["layer"],
        "compare": ["layer", "model"],
        "tensor": ["tensor", "role"],
        "timeline": ["step"],
    }.get(kind)
    if keys is None or keys[0] not in frame:
        return
    names = frame[keys[0]]
    repeated = names[frame.duplicated([key for key in keys if key in frame]) & names.notna()]
    if len(repeated):
        advice = "" if kind == "timeline" else f" {_CONCATENATED} {CSV_ADVICE}"
        raise ValueError(
            f"{keys[0].capitalize()} {repeated.head(1).tolist()[0]!r} has several rows, as it does "
            f"in frames that were concatenated.{advice}"
        )


def _refuse_extra_rows(frame: pd.DataFrame) -> None:
    """With this, a frame that has as many rows as its root counts has just those rows."""
    if "rows_inside" not in frame or frame["rows_inside"].isna().all():
        return
    stated = frame["rows_inside"].to_numpy(float, na_value=np.nan)
    found = _of_children(np.nan_to_num(stated) + 1, _parents(frame))
    is_root = (frame["layer"] == schema.ROOT).to_numpy(bool)
    found[is_root] = np.maximum(found[is_root], len(frame) - 1)
    crowded = frame["layer"][found > stated]
    if len(crowded):
        raise ValueError(
            f"There are more rows under {crowded.iloc[0]!r} than the model has, as there are with "
            f"a total or with rows of another frame. {_CONCATENATED} If you mean to add these "
            "rows, drop the column 'rows_inside'."
        )


def _holds_subtrees(frame: pd.DataFrame, amounts: list[str]) -> bool:
    """Whether every container has at least what its children have, and one has just that."""
    parents = _parents(frame)
    containers = np.unique(parents[parents >= 0])
    has_counts = "layers" in frame and pd.api.types.is_numeric_dtype(frame["layers"])
    # One container can equal its children by chance, but then the root all but always has less.
    is_telling = has_counts or bool((frame["layer"] == schema.ROOT).any())
    is_proven = False
    for name in [*amounts, *(["layers"] if has_counts else [])]:
        cells = frame[name].to_numpy(float, na_value=np.nan)
        own, below = cells[containers], _of_children(cells, parents)[containers]
        is_equal = np.isclose(own, below, rtol=1e-9, atol=0)
        if ((own < below) & ~is_equal).any():
            return False
        # In tree(), `layers` takes in the container itself.
        proof = own > below if name == "layers" else is_equal & (below > 0) & is_telling
        is_proven |= bool(proof.any())
    return is_proven


def _refuse_a_total(frame: pd.DataFrame, amounts: list[str], texts: list[str]) -> None:
    """Layers can add up to another by chance, so a total must also look unlike the other rows."""
    if len(frame) < 2:
        return
    for position in (len(frame) - 1, 0):
        if _looks_like_a_total(frame, position, texts) and _sums_the_rest(frame, position, amounts):
            which = "last" if position else "first"
            raise ValueError(
                f"The {which} row is the total of the others, and would be counted twice. Drop it."
            )


def _looks_like_a_total(frame: pd.DataFrame, position: int, texts: list[str]) -> bool:
    cells = {name: frame[name].iloc[position] for name in texts}
    # A real layer may be called `sum`, but then it has a parent.
    has_parent = isinstance(cells.get("parent"), str)
    labels = [frame.index[position], *cells.values()]
    if not has_parent and any(isinstance(text, str) and _TOTAL.fullmatch(text) for text in labels):
        return True
    if position == 0 or len(frame) < 3:
        return False
    # A sum of the numbers leaves the text blank, and a sum of everything strings it together.
    for name, cell in cells.items():
        others = frame[name].iloc[:-1]
        if cell is pd.NA:
            if not has_parent and others.notna().all():
                return True
        elif len(cell) >= others.count() > 1 and cell == "".join(others.dropna().tolist()):
            return True
    return False


def _sums_the_rest(frame: pd.DataFrame, position: int, amounts: list[str]) -> bool:
    own = np.array([frame[name].fillna(0).iloc[position] for name in amounts], float)
    totals = np.array([frame[name].sum() for name in amounts], float)
    return bool(own.any() and np.allclose(2 * own[own != 0], totals[own != 0], rtol=1e-6, atol=0))


def _parents(frame: pd.DataFrame) -> np.ndarray:
    """For each row, the position of its parent's, or -1."""
    if "parent" in frame:
        names = frame["parent"].tolist()
    else:
        layers = frame["layer"].tolist()
        names = [None if n == schema.ROOT else n.rpartition(".")[0] or schema.ROOT for n in layers]
    positions = {layer: position for position, layer in enumerate(frame["layer"].tolist())}
    return np.array([positions.get(name, -1) for name in names], dtype=np.intp)


def _of_children(cells: np.ndarray, parents: np.ndarray) -> np.ndarray:
    return np.bincount(parents[parents >= 0], cells[parents >= 0], minlength=len(cells))
