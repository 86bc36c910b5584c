"""Giving a column its declared dtype again, after a CSV file or a spreadsheet."""

import re

import pandas as pd

from nbsize.records.layer_columns import Column

#: The ways to write a number: what parts its thousands, and what marks its decimals.
_NOTATIONS = [(",", "."), (".", ","), (r"\s'\N{RIGHT SINGLE QUOTATION MARK}_", ".,")]
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_ADVICE = "Read the file with the thousands= and decimal= that it was written with."


def as_declared(cells: pd.Series, column: Column) -> pd.Series:
    if column.unit == "text":
        return cells.astype("string")
    if column.dtype == "bool":
        return _flags(cells, column)
    numbers = cells if pd.api.types.is_numeric_dtype(cells) else _from_text(cells, column)
    if column.dtype != "Int64":
        return numbers.astype("Float64")
    known = numbers.dropna().astype(float)
    fractions = known[known % 1 != 0]
    if fractions.empty:
        return numbers.astype("Int64")
    # read_csv takes 160.400 for a fraction. A column that a user scaled has more digits.
    if known.abs().max() < 1000 and (fractions.round(3) == fractions).all():
        raise ValueError(
            f"Column {column.name!r} must hold whole numbers, not {fractions.iloc[0]:.3f}. If the "
            "dot parts thousands, read the file with thousands='.' and decimal=','."
        )
    return numbers.astype("Float64")


def _flags(cells: pd.Series, column: Column) -> pd.Series:
    flags = cells.astype("string").str.strip().str.lower().map(_FLAGS)
    if flags.isna().any():
        odd = cells[flags.isna()].iloc[0]
        raise ValueError(f"Column {column.name!r} must hold True or False, not {odd!r}.")
    return flags.astype(bool)


def _from_text(cells: pd.Series, column: Column) -> pd.Series:
    """Read in the one notation that suits every cell. A file does not mix them in a column."""
    texts = cells.astype("string").str.strip()
    texts = texts.mask(texts.isin(["", "<NA>"]))
    distinct = texts.dropna().unique().tolist()
    is_whole = column.dtype == "Int64"
    readings = [
        {text: _number(text, *notation, is_whole=is_whole) for text in distinct}
        for notation in _NOTATIONS
    ]
    complete = [reading for reading in readings if None not in reading.values()]
    if not complete:
        try:
            return pd.to_numeric(texts)
        except ValueError:
            raise ValueError(_why_unreadable(column, readings)) from None
    for text in distinct:
        if len({reading[text] for reading in complete}) > 1:
            raise ValueError(f"In column {column.name!r}, {text!r} is ambiguous. {_ADVICE}")
    numbers = [complete[0].get(text) for text in texts.tolist()]
    return pd.Series(numbers, cells.index, dtype="Int64" if is_whole else "Float64")


def _number(text: str, thousands: str, decimal: str, *, is_whole: bool) -> float | None:
    if not is_whole and re.fullmatch(r"-?\d*\.\d+", text):
        # A lone dot is a decimal point here, as it is to read_csv.
        return float(text)
    decimals = "0{1,2}" if is_whole else r"\d+(?:[eE][-+]?\d+)?"
    digits = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+|\d+"
    match = re.fullmatch(rf"(-?)({digits})(?:[{decimal}]({decimals}))?", text)
    if match is None:
        return None
    whole = match[1] + re.sub(r"\D", "", match[2])
    return int(whole) if is_whole else float(f"{whole}.{match[3] or 0}")


def _why_unreadable(column: Column, readings: list[dict[str, float | None]]) -> str:
    closest = min(readings, key=lambda reading: list(reading.values()).count(None))
    odd = next(text for text, number in closest.items() if number is None)
    if odd.lower().replace(" ", "_") == column.name:
        return "The header stands among the rows again, as it does in files that were joined."
    advice = f" {_ADVICE}" if re.fullmatch(r"[\d\W]*\d[\d\W]*", odd) else ""
    return f"Column {column.name!r} must hold numbers, not {odd!r}.{advice}"
