"""The figures that both the text summary and the explorer's header give for a whole frame."""

import sys
from typing import NamedTuple

import pandas as pd

from nbsize.hardware.cards import DEVICES
from nbsize.hardware.device import Hardware
from nbsize.records import notes, schema
from nbsize.report import aggregate, peak
from nbsize.report.wholeness import is_part_of_a_model


class KnownPeak(NamedTuple):
    label: str
    #: The pass's row of ``peak()``.
    figures: pd.Series


def known_peaks(frame: pd.DataFrame) -> dict[str, KnownPeak]:
    """The peaks that have a figure, by pass.

    A part of a model has none: what some layers have alive is not what the model needs.
    """
    if is_part_of_a_model(frame) or not peak.has_columns(frame):
        return {}
    return {
        str(name): KnownPeak(schema.LAYER_COLUMNS[f"{name}_peak_bytes"].label, figures)
        for name, figures in peak.peak(frame).dropna(subset="peak_bytes").iterrows()
    }


def traced_for(frame: pd.DataFrame) -> Hardware | None:
    return DEVICES.get(str(notes.facts(frame).get("device")))


def card_memory(frame: pd.DataFrame) -> int | None:
    """That of the card that a frame was traced for, if it names one."""
    card = traced_for(frame)
    return card.memory_bytes if card else None


def hangs_on_the_allocator(frame: pd.DataFrame, budget: int, name: str | None = None) -> bool:
    """Whether this pass, or either, could fit only if the allocator gave memory back.

    It takes a replay to tell whether it would.
    """
    if notes.facts(frame).get("replayed_in") == budget:
        return False
    rows = [
        known.figures.astype("Int64").fillna(sys.maxsize)
        for key, known in known_peaks(frame).items()
        if name in (None, key)
    ]
    return any(
        row["peak_bytes"]
        <= budget - row["context_bytes"] - row.get("nccl_bytes", 0)
        < row["reserved_bytes"]
        for row in rows
        if "reserved_bytes" in row
    )


def may_leak(frame: pd.DataFrame, name: str) -> bool:
    """Only the notes say which pass leaks, so without them both are taken to."""
    return name in str(notes.facts(frame).get("leaks", name))


def growth(frame: pd.DataFrame, name: str | None = None) -> int:
    """What each further step leaves behind, in the pass of this name or in either."""
    if name is not None and not may_leak(frame, name):
        return 0
    return int(frame["growth_bytes"].sum()) if "growth_bytes" in frame else 0


def bytes_by_dtype(frame: pd.DataFrame) -> dict[str, int]:
    """The known bytes of weights in each dtype that has any, largest first."""
    sizes = {dtype: frame[name].sum() for dtype, name in aggregate.dtype_columns(frame).items()}
    largest_first = sorted(sizes.items(), key=lambda item: item[1], reverse=True)
    return {dtype: size for dtype, size in largest_first if size}
