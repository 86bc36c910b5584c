"""Frames with a row per allocation."""

from typing import Any

import numpy as np
import pandas as pd

from nbsize.analysis.classify import Footprint, Lifetime
from nbsize.analysis.live_bytes import timeline_steps
from nbsize.analysis.source_names import source_texts
from nbsize.records import schema

_WHY_UNKNOWN = {
    "source": "Weights and inputs exist before the step starts, so they have no source line. Nor "
    "do ops that only torch's own code calls, as in nn.Sequential or the default optimizer.",
    "shape": "A kernel's scratch memory belongs to no tensor, so it has no shape or dtype.",
}


def allocation_frame(footprint: Footprint) -> pd.DataFrame:
    """What is alive at the peak, largest first."""
    largest_first = sorted(footprint.at_peak, key=lambda item: -item.nbytes)
    return schema.build_frame(_cells(largest_first, footprint), schema.ALLOCATION_COLUMNS)


def lifetimes_frame(footprint: Footprint) -> pd.DataFrame:
    """What is alive at any step of ``timeline_frame``: from ``first_step`` to ``last_step``."""
    steps = timeline_steps(footprint)
    shown = np.flatnonzero(steps.first <= steps.last)
    cells = _cells([footprint.lifetimes[index] for index in shown.tolist()], footprint)
    cells |= {"first_step": steps.first[shown], "last_step": steps.last[shown]}
    return schema.build_frame(cells, schema.LIFETIME_COLUMNS)


def why_unknown(allocations: pd.DataFrame) -> dict[str, str]:
    """By column, the reasons for this frame's ``<NA>``."""
    return {name: text for name, text in _WHY_UNKNOWN.items() if allocations[name].isna().any()}


def _cells(lifetimes: list[Lifetime], footprint: Footprint) -> dict[str, Any]:
    ops = [item.op for item in lifetimes]
    forms = [item.form or (None, None) for item in lifetimes]
    return {
        "bytes": [item.nbytes for item in lifetimes],
        "category": [item.category for item in lifetimes],
        "layer": [item.layer for item in lifetimes],
        "op": [op.short_name for op in ops],
        "phase": footprint.phase_names(ops),
        "shape": [None if shape is None else schema.shape_text(shape) for shape, _ in forms],
        "dtype": [dtype for _, dtype in forms],
        "source": source_texts([op.source for op in ops]),
    }
