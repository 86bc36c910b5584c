"""``nbsize.measure``."""

from collections.abc import Mapping
from typing import Any, cast

import pandas as pd
import torch

from nbsize.options.declared import parse_options
from nbsize.records import schema
from nbsize.records.errors import TraceError
from nbsize.records.trace import PassName
from nbsize.report.peak import peak
from nbsize.run.session import Session


def measure(
    model: object, /, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> pd.DataFrame:
    """Run the traced passes for real, on a copy, and give measured beside predicted peaks.

    It takes the arguments of ``frame`` and returns a row each for ``train`` and ``inference``.
    Unlike every other function it allocates: the device needs room for the copy and the pass.
    On CUDA it empties the allocator's cache and resets its peak statistics.
    """
    parsed = parse_options(options)
    if parsed.mode == "weights":
        raise ValueError('measure runs the model, so mode cannot be "weights".')
    session = Session(model, inputs, kwargs)
    sizing = session.size(parsed)
    on_gpu = sizing.hardware.is_gpu
    if on_gpu and not torch.cuda.is_available():
        raise RuntimeError('There is no GPU to measure on. Pass device="cpu" to use the CPU.')
    if not sizing.passes.traced:
        raise TraceError(" ".join(sizing.passes.reasons.values()))
    rows = {}
    predicted: Any
    for name, predicted in peak(sizing.frame()).iterrows():
        traced = sizing.passes.traced.get(cast(PassName, name))
        if traced is None:
            continue
        measured = session.measure(sizing, traced)
        allocated = predicted["peak_bytes"] + predicted.get("workspace_bytes", 0)
        rows[name] = {
            "predicted_bytes": allocated,
            "measured_bytes": measured.allocated,
            "ratio": allocated / measured.allocated if measured.allocated else None,
        }
        if on_gpu:
            rows[name]["predicted_reserved_bytes"] = predicted["reserved_bytes"]
            rows[name]["measured_reserved_bytes"] = measured.reserved
    cells = {column: [row[column] for row in rows.values()] for column in next(iter(rows.values()))}
    result = schema.build_frame(cells, schema.MEASURE_COLUMNS)
    return sizing.annotate(result.set_axis(pd.Index(list(rows), name="pass")))
