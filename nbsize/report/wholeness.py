"""Whether a layer frame still has all the rows that it was made with."""

import pandas as pd

from nbsize.records import schema
from nbsize.report import frames

PART_OF_A_MODEL = (
    "The frame has only some of the model's layers, and what they hold is not what the model needs."
)


def is_part_of_a_model(frame: pd.DataFrame) -> bool:
    """Of a normalized frame. Only a layer frame can be."""
    if frames.kind_of(frame) != "layer":
        return False
    root = frame[frame["layer"] == schema.ROOT]
    if root.empty:
        return True
    if can_tell_wholeness(frame):
        return bool(len(frame) <= root["rows_inside"].iloc[0])
    return _lacks_its_loss(frame) or _names_an_absent_layer(frame)


def can_tell_wholeness(frame: pd.DataFrame) -> bool:
    """Whether the root says how many rows there should be, as it does not in format 1."""
    is_root = frame["layer"] == schema.ROOT
    return "rows_inside" in frame and bool(frame["rows_inside"][is_root].notna().all())


def _lacks_its_loss(frame: pd.DataFrame) -> bool:
    """Training adds that row last, so ``head()`` is sure to drop it."""
    is_trained = frames.are_known(frame, ["train_peak_bytes"])
    return is_trained and not (frame["layer"] == schema.LOSS).any()


def _names_an_absent_layer(frame: pd.DataFrame) -> bool:
    """A frame without ``rows_inside`` shows a gap only where another row refers to it."""
    layers = set(frame["layer"])
    if "parent" in frame and not layers.issuperset(frame["parent"].dropna()):
        return True
    # A layer's own name may hold the separator, so both are split at it.
    words = {word for name in layers for word in name.split(schema.LIST_SEPARATOR)}
    cells = frame["inputs"].dropna() if "inputs" in frame else ()
    return any(not words.issuperset(cell.split(schema.LIST_SEPARATOR)) for cell in cells)
