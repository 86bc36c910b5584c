"""Undoing what a CSV file or a spreadsheet did to a frame, or saying what went wrong.

``docs/reference/accessor.md`` lists what is promised. Where a file could be read in two ways,
nbsize does not choose: the error says what to pass to ``read_csv``.
"""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pandas as pd

from nbsize.records import schema
from nbsize.records.layer_columns import PLACE, Column
from nbsize.report.double_counting import SUBTREES, parent_positions, sums_of_children
from nbsize.report.names import restore_names

#: The characters that separate thousands, and those that mark decimals.
_NOTATIONS = [(",", "."), (".", ","), (" _'\N{RIGHT SINGLE QUOTATION MARK}", ".,")]
_NOTATION_ADVICE = "Pass read_csv the thousands= and decimal= that the file was written with."
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_TOTAL = re.compile(r"\W*((grand|sub)\W*)?(totals?|sum|all)\W*", re.IGNORECASE)
#: How far down to look for the real header.
_TITLE_ROWS = 20


def plain_header(header: object) -> str:
    """``weight_bytes`` for ``Weight Bytes``."""
    return re.sub(r"[\s_-]+", "_", str(header).strip().lower())


def why_misread(frame: pd.DataFrame, known_headers: set[str]) -> str | None:
    """For a frame that was not recognised: what to pass to ``read_csv``, if that is the cause."""

    def is_header(cells: Iterable[object]) -> bool:
        return len(known_headers & {plain_header(cell).strip('"') for cell in cells}) > 1

    # Where the first line has fewer cells than the others, read_csv takes the rest for an index.
    rows = frame.head(_TITLE_ROWS).reset_index(allow_duplicates=True).to_numpy().tolist()
    for number, row in enumerate([list(frame.columns), *rows]):
        marks = [mark for cell in row for mark in ";\t,|" if is_header(str(cell).split(mark))]
        if number and (marks or is_header(row)):
            sep = f", and sep={marks[0]!r}" if marks else ""
            return f"The file has a title above its header. Read it with skiprows=<lines>{sep}."
        if marks:
            return f"The frame's columns are run together. Read the file with sep={marks[0]!r}."
    return None


def restore_cells(frame: pd.DataFrame, declared: Mapping[str, Column]) -> pd.DataFrame:
    """The frame without blank rows, and with the declared dtypes. ``frame`` may be changed."""
    frame = _without_blank_rows(frame)
    for name, column in declared.items():
        if column.unit != "text" and frame[name].dtype != column.dtype:
            frame[name] = (_flags if column.unit == "flag" else _numbers)(frame[name], column)
    if "layer" in declared:
        _strip_padding(frame)
        restore_names(frame)
    for name, column in declared.items():
        # pandas 3 calls its NaN-based str dtype equal to "string", so text is always cast.
        if column.unit == "text":
            frame[name] = frame[name].astype("string")
    return frame


def refuse_sums(
    frame: pd.DataFrame, declared: Mapping[str, Column], *, may_be_a_tree: bool
) -> None:
    """Refuse the rows of ``tree()`` after CSV, and a row of totals that someone added."""
    amounts = [name for name, column in declared.items() if column.additive]
    texts = [name for name, column in declared.items() if column.unit == "text"]
    # tree() has a row per layer, and no column that describes one beyond its place.
    may_be_a_tree &= set(declared) <= {*(column.name for column in PLACE), *amounts}
    if may_be_a_tree and frame["layer"].is_unique and _holds_subtrees(frame, amounts):
        raise ValueError(SUBTREES)
    # Layers can add up to another by chance, so a total must also look unlike the other rows.
    for which, row in (("last", -1), ("first", 0)) if len(frame) > 1 else ():
        if _looks_like_a_total(frame, row, texts) and _sums_the_rest(frame, row, amounts):
            raise ValueError(
                f"The {which} row is the total of the others, and would be counted twice. Drop it."
            )


def _without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Column by column, since the first one nearly always shows that no row is blank."""
    blank = np.arange(len(frame))
    for _, cells in frame.items():
        cells = cells.iloc[blank].astype("string").fillna("")
        blank = blank[cells.isin(["", " "]).to_numpy(bool)]
        if not len(blank):
            return frame
    return frame.take(np.delete(np.arange(len(frame)), blank))


def _strip_padding(frame: pd.DataFrame) -> None:
    """Strip the text cells if the root's name has spaces round it, which nbsize never writes."""
    first = frame["layer"].iloc[0] if len(frame) else None
    if isinstance(first, str) and first != schema.ROOT and first.strip() == schema.ROOT:
        for name in frame.columns.difference(frame.select_dtypes(["number", "bool"]).columns):
            frame[name] = frame[name].astype("string").str.strip()


def _flags(cells: pd.Series, column: Column) -> pd.Series:
    flags = cells.astype("string").str.strip().str.lower().map(_FLAGS)
    if flags.isna().any():
        odd = cells[flags.isna()].iloc[0]
        raise ValueError(f"Column {column.name!r} must hold True or False, not {odd!r}.")
    return flags.astype(bool)


def _numbers(cells: pd.Series, column: Column) -> pd.Series:
    is_text = not pd.api.types.is_numeric_dtype(cells)
    numbers = _parsed(cells, column) if is_text and cells.notna().any() else cells
    known = numbers.dropna().astype(float)
    fractions = known[known % 1 != 0]
    if column.dtype != "Int64" or fractions.empty:
        return numbers.astype("Int64" if column.dtype == "Int64" else "Float64")
    # read_csv takes 160.400 for a fraction. A column that a user scaled has more digits.
    if known.abs().max() < 1000 and (fractions.round(3) == fractions).all():
        raise ValueError(
            f"Column {column.name!r} must hold whole numbers, not {fractions.iloc[0]:.3f}. If the "
            "dot separates thousands, read the file with thousands='.' and decimal=','."
        )
    return numbers.astype("Float64")


def _parsed(cells: pd.Series, column: Column) -> pd.Series:
    """Text as numbers, in the one notation that suits every cell of the column."""
    # NFKC makes a plain space of the no-break ones that separate thousands.
    texts = cells.astype("string").str.normalize("NFKC").str.strip()
    texts = texts.mask(texts.isin(["", "<NA>"]))
    is_whole = column.dtype == "Int64"
    plain = pd.to_numeric(texts, errors="coerce")
    readings = [_in_notation(texts, *marks, is_whole=is_whole) for marks in _NOTATIONS]
    complete = [reading for reading in readings if reading.count() == texts.count()]
    # A lone dot is a decimal point, as it is to read_csv, except in a count such as 160.400.
    if plain.count() == texts.count() and not (is_whole and complete):
        return plain
    if not complete:
        odd = texts[max([*readings, plain], key=pd.Series.count).isna()].dropna().iloc[0]
        if plain_header(odd) == column.name:
            raise ValueError("The header appears again among the rows, as if files were joined.")
        advice = f" {_NOTATION_ADVICE}" if re.fullmatch(r"[\d\W]*\d[\d\W]*", odd) else ""
        raise ValueError(f"Column {column.name!r} must hold numbers, not {odd!r}.{advice}")
    for other in complete[1:]:
        if len(unclear := texts[(other != complete[0]).fillna(False)]):
            odd = unclear.iloc[0]
            raise ValueError(f"In column {column.name!r}, {odd!r} is ambiguous. {_NOTATION_ADVICE}")
    return complete[0]


def _in_notation(texts: pd.Series, thousands: str, decimal: str, *, is_whole: bool) -> pd.Series:
    """``<NA>`` where a text is not so written. ``read_csv`` itself would take 1,5 for 15."""
    decimals = "0{1,2}" if is_whole else r"\d+([eE][-+]?\d+)?"
    number = rf"-?([1-9]\d{{0,2}}([{thousands}]\d{{3}})+|\d+)([{decimal}]{decimals})?"
    written_so = texts.where(texts.str.fullmatch(number).fillna(False))
    digits = written_so.str.replace(f"[{thousands}]", "", regex=True).str.replace(",", ".")
    return pd.to_numeric(digits, errors="coerce")


def _holds_subtrees(frame: pd.DataFrame, amounts: Collection[str]) -> bool:
    """Whether every container has at least what its children have, and one has just that."""
    parents = parent_positions(frame)
    containers = np.unique(parents[parents >= 0])
    has_counts = "layers" in frame and pd.api.types.is_numeric_dtype(frame["layers"])
    # One container can equal its children by chance, but then the root all but always has less.
    is_telling = has_counts or bool((frame["layer"] == schema.ROOT).any())
    is_proven = False
    for name in [*amounts, *(["layers"] if has_counts else [])]:
        cells = frame[name].to_numpy(float, na_value=np.nan)
        own, below = cells[containers], sums_of_children(cells, parents)[containers]
        is_equal = np.isclose(own, below, rtol=1e-9, atol=0)
        if ((own < below) & ~is_equal).any():
            return False
        # In tree(), `layers` counts the container itself too.
        proof = own > below if name == "layers" else is_equal & (below > 0) & is_telling
        is_proven |= bool(proof.any())
    return is_proven


def _looks_like_a_total(frame: pd.DataFrame, row: int, texts: list[str]) -> bool:
    cells = {name: frame[name].iloc[row] for name in texts}
    # A real layer may be called `sum`, but then it has a parent.
    has_parent = isinstance(cells.get("parent"), str)
    labels = [frame.index[row], *cells.values()]
    if not has_parent and any(isinstance(text, str) and _TOTAL.fullmatch(text) for text in labels):
        return True
    if row == 0 or len(frame) < 3:
        return False
    # A sum of the numbers leaves the text blank, and a sum of everything strings it together.
    for name, cell in cells.items():
        others = frame[name].iloc[:-1]
        if cell is pd.NA:
            if not has_parent and others.notna().all():
                return True
        elif len(cell) >= others.count() > 1 and cell == others.str.cat():
            return True
    return False


def _sums_the_rest(frame: pd.DataFrame, row: int, amounts: list[str]) -> bool:
    own = frame[amounts].iloc[[row]].fillna(0).to_numpy(float)[0]
    totals = frame[amounts].sum().to_numpy(float)
    return bool(own.any() and np.allclose(2 * own[own != 0], totals[own != 0], rtol=1e-6, atol=0))
