"""The lines above and below a summary's table. They cover the whole frame, whatever is listed."""

from collections.abc import Iterable, Iterator

import pandas as pd
from rich.console import Group
from rich.text import Text

from nbsize.analysis.verdict import PASS_LABELS
from nbsize.records import schema
from nbsize.records.units import format_bytes, format_flops
from nbsize.report import aggregate, fit, headline, needs
from nbsize.report.names import printable
from nbsize.report.wholeness import is_part_of_a_model

#: Totals that could be taken for a requirement.
_CAVEATS = {"activation_bytes": " (summed over the forward pass, so not a peak)"}
#: These get a line each, unless they are 0 or unknown.
_AMOUNTS = ("other", "activation", "kv_cache", "saved", "grad", "optimizer", "growth")
_WORK = {"flops": "Forward pass", "train_flops": "Training step"}


def labelled(lines: Iterable[tuple[str, str]]) -> Group:
    return Group(*(Text.assemble((f"{label}: ", "bold"), printable(text)) for label, text in lines))


def totals_lines(frame: pd.DataFrame) -> Group:
    totals = {str(name): total for name, total in aggregate.totals(frame).dropna().items()}
    return labelled([*_parameters(frame, totals), *_weights(frame, totals), *_amounts(totals)])


def peak_lines(frame: pd.DataFrame) -> Iterator[tuple[str, str]]:
    if "train_peak_bytes" in frame and is_part_of_a_model(frame):
        yield "Peaks", "unknown, since the frame has only some of the model's layers"
    for label, figures in headline.known_peaks(frame).values():
        highest, required = figures["peak_bytes"], figures["required_bytes"]
        remarks = []
        if communication := figures.get(schema.COMMUNICATION):
            remarks.append(f"{format_bytes(communication)} of it for communication")
        if required is not pd.NA and required != highest:
            remarks.append(f"{format_bytes(required)} with the CUDA context and other overhead")
            if nccl := figures.get("nccl_bytes"):
                remarks[-1] += f", of which {format_bytes(nccl)} is for NCCL"
        yield label, format_bytes(highest) + (f" ({'; '.join(remarks)})" if remarks else "")
    card = needs.card_of(frame)
    if card and card.memory_bytes:
        name = fit.asked_pass(frame)
        yield f"On the {card.name}", fit.verdicts(frame, None)[name].headline(PASS_LABELS[name])


def _parameters(frame: pd.DataFrame, totals: dict[str, int]) -> Iterator[tuple[str, str]]:
    def counted(count: int | None, size: float | None, exact: bool = True) -> str:
        if count is None:
            return "unknown"
        if size is None:
            return f"{count:,}"
        return f"{count:,} ({'' if exact else 'about '}{format_bytes(size)})"

    params, trainable, size = map(totals.get, ("params", "trainable_params", "param_bytes"))
    frozen = trainable_size = frozen_size = None
    exact = True
    if params is not None and trainable is not None:
        frozen = params - trainable
        if size is not None:
            trainable_size, exact = _trainable_bytes(frame)
            frozen_size = size - trainable_size
    yield "Total params", counted(params, size)
    yield "Trainable params", counted(trainable, trainable_size, exact)
    yield "Non-trainable params", counted(frozen, frozen_size, exact)


def _trainable_bytes(frame: pd.DataFrame) -> tuple[float, bool]:
    """The bytes of the trainable parameters, and whether that figure is exact.

    A partly frozen layer's bytes are split by count, which is exact only if it has one width.
    """
    layers = frame[frame["params"] > 0]
    share = layers["trainable_params"] / layers["params"]
    partly = layers[(share > 0) & (share < 1)]
    exact = partly.empty or (
        "bits" in partly
        and (partly["params"] * partly["bits"] == 8 * partly["param_bytes"]).fillna(False).all()
    )
    return float((layers["param_bytes"] * share).sum()), bool(exact)


def _weights(frame: pd.DataFrame, totals: dict[str, int]) -> Iterator[tuple[str, str]]:
    if totals.get("buffer_bytes"):
        yield "Buffers", format_bytes(totals["buffer_bytes"])
    if "weight_bytes" not in totals:
        yield "Weights", "unknown"
        return
    sizes = headline.bytes_by_dtype(frame)
    parts = [f"{dtype} {format_bytes(size)}" for dtype, size in sizes.items()]
    split = schema.LIST_SEPARATOR.join(parts if len(parts) > 1 else sizes)
    yield "Weights", format_bytes(totals["weight_bytes"]) + (f" ({split})" if split else "")
    if totals.get("packed_bytes", totals["weight_bytes"]) != totals["weight_bytes"]:
        scales = totals.get("scale_bytes")
        remark = f" (scales and zero points {format_bytes(scales)})" if scales else ""
        yield "Packed", format_bytes(totals["packed_bytes"]) + remark


def _amounts(totals: dict[str, int]) -> Iterator[tuple[str, str]]:
    for column in (schema.LAYER_COLUMNS[f"{name}_bytes"] for name in _AMOUNTS):
        if total := totals.get(column.name):
            label = column.long_label or column.label
            yield label, format_bytes(total) + _CAVEATS.get(column.name, "")
    for name, label in _WORK.items():
        if totals.get(name):
            yield label, format_flops(totals[name])
