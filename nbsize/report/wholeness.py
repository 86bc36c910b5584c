"""Whether a layer frame still has all the rows that it was made with."""

import pandas as pd

from nbsize.records import schema
from nbsize.report import frames
from nbsize.report.migration import migrated

PART_OF_A_MODEL = "The frame has only some of the model's layers. Use the unfiltered frame."


def is_part_of_a_model(frame: pd.DataFrame) -> bool:
    """Of a normalized frame. Only a layer frame can be."""
    if frames.kind_of(frame) != "layer":
        return False
    is_root = frame["layer"] == schema.ROOT
    return not is_root.any() or bool(len(frame) <= migrated(frame)["rows_inside"][is_root].iloc[0])
