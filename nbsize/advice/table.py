"""The frame of ``nbsize.advise``: a row for each plan, in rank."""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd

from nbsize.advice.outcomes import Outcome
from nbsize.advice.way import EFFECTS, Plan, Way, changes_of, effect_of, merged_options
from nbsize.analysis.verdict import PASS_LABELS
from nbsize.records import schema
from nbsize.records.units import format_bytes

Row = dict[str, Any]
#: Work that falls below this share has really changed.
_SAME_WORK = 0.995


def row_of(plan: Plan, outcome: Outcome, as_it_is: Outcome) -> Row:
    changes = changes_of(plan)
    demand, verdict = outcome.demand, outcome.verdict
    words = _sentence([change.words for change in changes])
    if any(way.kind == "offload" for way in plan):
        words += f" (each rank then needs {format_bytes(demand.host_bytes)} of CPU memory)"
    if not verdict.fits:
        lead = "Not sure to fit" if outcome.fits else "Nothing fits. The nearest miss"
        words = f"{lead}: {words or 'as it is'}"
    before, after = as_it_is.flops_per_sample, outcome.flops_per_sample
    mixes_samples = is_less_work(plan, outcome, as_it_is)
    return {
        "change": words[:1].upper() + words[1:] if words else "None: it fits as it is",
        "options": json.dumps(merged_options(changes)),
        "required_bytes": verdict.need.required,
        "margin_bytes": verdict.need.margin,
        "spare_bytes": verdict.spare_bytes,
        "outcome": verdict.outcome,
        "extra_flops": round(after / before - 1, 4) if before and after else None if plan else 0.0,
        "effect": "training" if mixes_samples else effect_of(plan),
        "code": "\n\n".join(change.code for change in changes),
        "reason": verdict.reason(PASS_LABELS[demand.name]),
    }


def is_less_work(plan: Plan, outcome: Outcome, as_it_is: Outcome) -> bool:
    """Whether a smaller batch made each sample cheaper, so that it computes something else."""
    before, after = as_it_is.flops_per_sample, outcome.flops_per_sample
    is_divided = "batch_size" in merged_options(changes_of(plan)) and effect_of(plan) != "training"
    return bool(is_divided and before and after and after < _SAME_WORK * before)


def rank_of(plan: Plan, row: Row, ways: Sequence[Way]) -> tuple[Any, ...]:
    """By effect, then one GPU before more, then by added work, then by the order of the ways."""
    kinds = {way.kind for way in plan}
    costs = sorted(map(ways.index, plan), reverse=True)
    added = max(row["extra_flops"] or 0, 0)
    return EFFECTS.index(row["effect"]), "gpus" in kinds, "offload" in kinds, added, costs


def advice_frame(rows: list[Row]) -> pd.DataFrame:
    cells = {name: [row[name] for row in rows] for name in schema.ADVICE_COLUMNS}
    return schema.build_frame(cells, schema.ADVICE_COLUMNS)


def _sentence(clauses: list[str]) -> str:
    *others, last = clauses or [""]
    return f"{', '.join(others)} and {last}" if others else last
