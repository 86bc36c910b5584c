"""``nbsize.measure``."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import pandas as pd
import torch

from nbsize.options.declared import OPTIONS, parse_options
from nbsize.options.keywords import documented
from nbsize.records import schema
from nbsize.records.errors import TraceError
from nbsize.records.trace import PassName
from nbsize.report.peak import peak
from nbsize.run.session import Session

_MODE = dataclasses.replace(
    OPTIONS["mode"],
    accepts='Literal["both", "train", "eval"]',
    meaning="Whether to run a training step, an inference pass, or both.",
)
_DEVICE = dataclasses.replace(
    OPTIONS["device"],
    meaning='`"cpu"`, or `"cuda"` or a GPU\'s name to run on this machine\'s GPU. It defaults to '
    'the model\'s device, and to `"cuda"` for a model on `meta`.',
)


@documented(OPTIONS | {"mode": _MODE, "device": _DEVICE})
def measure(
    model: object, /, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> pd.DataFrame:
    """Check a prediction: run a copy of the model for real, and compare the peaks.

    The result has a row each for `train` and `inference`, with `predicted_bytes`, `measured_bytes`
    and their `ratio`. This is the only function that allocates the model's memory, so the device
    needs room for the copy and for the step. On a GPU it empties the allocator's cache and resets
    its peak statistics.

    Example:
        >>> nbsize.measure(model, x, device="cpu")
    """
    parsed = parse_options(options)
    if parsed.mode == "weights":
        raise ValueError('measure runs the model, so mode cannot be "weights".')
    session = Session(model, inputs, kwargs)
    sizing = session.size(parsed)
    on_gpu = sizing.hardware.is_cuda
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
