"""The peaks of a layer frame, split by what is alive at that moment."""

from typing import Any

import pandas as pd

from nbsize.analysis.verdict import PASS_LABELS
from nbsize.records import schema
from nbsize.records.layer_columns import CUDA_COLUMNS, RANK_COLUMNS
from nbsize.records.units import parse_bytes
from nbsize.report.hierarchy import is_part_of_a_model
from nbsize.report.migration import family_of, migrated

_ALWAYS_READ = (
    "layer",
    "optimizer_bytes",
    "inference_peak_bytes",
    "inference_peak_activation_bytes",
    "inference_peak_temporary_bytes",
    "train_peak_bytes",
    "train_peak_activation_bytes",
    "train_peak_grad_bytes",
    "train_peak_temporary_bytes",
)


def required_columns(frame: pd.DataFrame) -> list[str]:
    """What ``peak`` reads. That depends on the device, and on whether the job has several ranks."""
    overheads = CUDA_COLUMNS if family_of(frame).allocator else {}
    return [*_ALWAYS_READ, *overheads, *(RANK_COLUMNS if _has_ranks(frame) else {})]


def has_columns(frame: pd.DataFrame) -> bool:
    return all(name in frame for name in required_columns(frame))


def known_peaks(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """By pass, the rows of ``peak`` that have a figure. A filtered frame has none."""
    if is_part_of_a_model(frame) or not has_columns(frame):
        return {}
    return {str(name): row for name, row in peak(frame).dropna(subset="peak_bytes").iterrows()}


def peak(frame: pd.DataFrame, cuda_context: int | str | None = None) -> pd.DataFrame:
    """A row each for ``train`` and ``inference``, with ``schema.PEAK_COLUMNS``.

    A filtered frame has no ``required_bytes``, since the model needs more than some layers hold.
    """
    frame = migrated(frame)
    is_part = is_part_of_a_model(frame)
    has_overhead = family_of(frame).allocator is not None
    context = _sum(frame, "context_bytes") if has_overhead else 0
    if cuda_context is not None:
        context = parse_bytes(cuda_context, "cuda_context")
    rows = [_split(frame, name) for name in PASS_LABELS]
    for name, row in zip(PASS_LABELS, rows, strict=True):
        required = row["peak_bytes"]
        if has_overhead:
            row["workspace_bytes"] = _sum(frame, f"{name}_workspace_bytes")
            least = required + row["workspace_bytes"] + _sum(frame, f"{name}_slack_bytes")
            row["reserved_bytes"] = least + _sum(frame, f"{name}_cached_bytes")
            row["context_bytes"] = pd.NA if required is pd.NA else context
            if "nccl_bytes" in frame:
                row["nccl_bytes"] = pd.NA if required is pd.NA else _sum(frame, "nccl_bytes")
            required = least + context + row.get("nccl_bytes", 0)
        row["required_bytes"] = pd.NA if is_part else required
    return pd.DataFrame(rows, index=pd.Index(list(PASS_LABELS), name="pass"), dtype="Int64")


def _has_ranks(frame: pd.DataFrame) -> bool:
    return any(column in frame for column in RANK_COLUMNS)


def _split(frame: pd.DataFrame, name: str) -> dict[str, Any]:
    peak_bytes = _sum(frame, f"{name}_peak_bytes")
    if peak_bytes is pd.NA:
        categories = schema.categories_in([schema.COMMUNICATION] if _has_ranks(frame) else [])
        return dict.fromkeys([*categories, "peak_bytes"], pd.NA)
    # What the parts leave over is the inputs on their row, and weights on every other.
    is_input = frame["layer"] == schema.INPUT
    held = {
        category: _sum(rows, f"{name}_peak_bytes") - sum(_parts(rows, name).values())
        for category, rows in (("weight_bytes", frame[~is_input]), ("input_bytes", frame[is_input]))
    }
    return {**held, **_parts(frame, name), "peak_bytes": peak_bytes}


def _parts(frame: pd.DataFrame, name: str) -> dict[str, Any]:
    training = name == "train"
    parts = {
        "activation_bytes": _sum(frame, f"{name}_peak_activation_bytes"),
        "grad_bytes": _sum(frame, "train_peak_grad_bytes") if training else 0,
        "optimizer_bytes": _sum(frame, "optimizer_bytes") if training else 0,
        "temporary_bytes": _sum(frame, f"{name}_peak_temporary_bytes"),
    }
    if _has_ranks(frame):
        parts[schema.COMMUNICATION] = _sum(frame, f"{name}_peak_communication_bytes")
    return parts


def _sum(frame: pd.DataFrame, column: str) -> Any:
    return frame[column].astype("Int64").sum(skipna=False)
