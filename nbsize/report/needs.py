"""Reads the memory that each pass needs (a ``Need``) from a frame's columns.

A row of a sweep has it all in the cells of ``schema.NEED_COLUMNS``, and so has a model's first row
in a comparison. A layer frame and a timeline are first summed up into such cells.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import pandas as pd

from nbsize.analysis.verdict import PASS_LABELS, Need
from nbsize.hardware.cards import DEVICES
from nbsize.hardware.device import Hardware
from nbsize.records import notes, schema
from nbsize.records.trace import PassName
from nbsize.report import peak
from nbsize.report.frames import kind_of, listed, recorded_card
from nbsize.report.hierarchy import PART_OF_A_MODEL, is_part_of_a_model
from nbsize.report.migration import migrated

Cells = Mapping[Any, Any]

#: The topics of the reasons that explain why the other pass has no figure.
_OTHER_TOPIC: dict[PassName, str] = {"train": "inference", "inference": "training"}


def layer_cells(frame: pd.DataFrame, cuda_context: float | str | None = None) -> dict[str, Any]:
    """Of a layer frame. It lacks the cells whose columns the frame lacks."""
    frame = migrated(frame)
    cells = {
        name: frame[name].sum(skipna=False) if column.additive else _first(frame[name])
        for name, column in schema.LAYER_COLUMNS.items()
        if name in schema.NEED_COLUMNS and name in frame
    }
    if peak.has_columns(frame):
        required = peak.peak(frame, cuda_context)["required_bytes"]
        cells |= {f"{name}_required_bytes": required[name] for name in PASS_LABELS}
    return cells


def of_layers(frame: pd.DataFrame, cuda_context: float | str | None = None) -> dict[PassName, Need]:
    cells = layer_cells(frame, cuda_context)
    return {name: _of_cells(cells, name, _why_unknown(frame, name)) for name in PASS_LABELS}


def of_sweep(frame: pd.DataFrame) -> Iterator[tuple[Hashable, dict[PassName, Need]]]:
    """With each row's label."""
    for label, row in zip(frame.index, migrated(frame).to_dict("records"), strict=True):
        yield label, {name: _of_cells(row, name, _text(row, "reason")) for name in PASS_LABELS}


def of_comparison(frame: pd.DataFrame) -> Iterator[tuple[Hashable, dict[PassName, Need]]]:
    """With each model's name."""
    roots = {row["model"]: row for row in frame[frame["layer"] == schema.ROOT].to_dict("records")}
    for model in frame["model"].unique():
        yield model, {name: _of_cells(roots.get(model, {}), name) for name in PASS_LABELS}


def of_timeline(frame: pd.DataFrame) -> Need:
    frame = migrated(frame)
    cells = {name: _first(frame[name]) for name in schema.TIMELINE_COLUMNS if name in frame}
    if why := _why_a_timeline_cannot_tell(frame):
        return Need(None, None, card=_card(cells), why_unknown=why)
    margin = _number(cells, "margin_bytes")
    highest = frame["live_bytes"].idxmax()
    return Need(
        int(frame["live_bytes"].max() + cells["overhead_bytes"]) - (margin or 0),
        margin,
        _text(cells, "doubts"),
        _number(cells, "growth_bytes") or 0,
        _first(frame["phase"][frame.index == highest]) if "phase" in frame else None,
        _card(cells),
        schema.split_sentences(_text(cells, "premises")),
    )


def _of_cells(cells: Cells, name: PassName, why_unknown: str = "") -> Need:
    required = _number(cells, f"{name}_required_bytes")
    if required is None:
        why_unknown = why_unknown or f"The frame has no figures for {PASS_LABELS[name].lower()}."
        return Need(None, None, card=_card(cells), why_unknown=why_unknown)
    if missing := [column for column in (f"{name}_margin_bytes", "card") if column not in cells]:
        return Need(None, None, card=_card(cells), why_unknown=_lacks(missing))
    # Without the cell that says which pass leaks, both are taken to.
    leaks = name in (_text(cells, "leaks") or name)
    return Need(
        required,
        _number(cells, f"{name}_margin_bytes"),
        _text(cells, f"{name}_doubts"),
        (_number(cells, "growth_bytes") or 0) if leaks else 0,
        _text(cells, f"{name}_peak_phase") or None,
        _card(cells),
        schema.split_sentences(_text(cells, "premises")),
    )


def card_of(frame: pd.DataFrame) -> Hardware | None:
    """The device that a layer frame was traced for. Any other kind of frame has none."""
    return recorded_card(migrated(frame)) if kind_of(frame) == "layer" else None


def card_memory(frame: pd.DataFrame) -> int | None:
    card = card_of(frame)
    return card.memory_bytes if card else None


def _why_unknown(frame: pd.DataFrame, name: PassName) -> str:
    if is_part_of_a_model(frame):
        return PART_OF_A_MODEL
    if missing := [column for column in peak.required_columns(frame) if column not in frame]:
        return _lacks(missing)
    reasons = [text for topic, text in notes.reasons(frame).items() if topic != _OTHER_TOPIC[name]]
    return " ".join(dict.fromkeys(reasons))


def _why_a_timeline_cannot_tell(frame: pd.DataFrame) -> str:
    if _is_part_of_a_timeline(frame):
        return "The timeline has only some of its rows."
    if "overhead_bytes" not in frame or frame["overhead_bytes"].isna().all():
        return (
            "The timeline has no overhead_bytes, the memory that the job needs beyond its tensors."
        )
    if notes.facts(frame).get("leaks") and "growth_bytes" not in frame:
        return "The step leaks memory, but the timeline lacks the column 'growth_bytes'."
    missing = [column for column in ("margin_bytes", "card") if column not in frame]
    return _lacks(missing) if missing else ""


def _is_part_of_a_timeline(frame: pd.DataFrame) -> bool:
    """Steps count from 0, and a traced pass runs from the phase `start` to `end`."""
    if frame.empty or frame["live_bytes"].isna().any() or frame["step"].max() != len(frame) - 1:
        return True
    if "phase" not in frame:
        return False
    return bool(frame["phase"].eq("start").any() and not frame["phase"].eq("end").any())


def _lacks(columns: list[str]) -> str:
    return f"The frame lacks {listed(columns)}."


def _first(cells: pd.Series) -> Any:
    return next(iter(cells.dropna()), None)


def _number(cells: Cells, name: str) -> int | None:
    return None if pd.isna(cells.get(name)) else int(cells[name])


def _text(cells: Cells, name: str) -> str:
    return "" if pd.isna(cells.get(name)) else str(cells[name]).strip()


def _card(cells: Cells) -> Hardware | None:
    return DEVICES.get(_text(cells, "card"))
