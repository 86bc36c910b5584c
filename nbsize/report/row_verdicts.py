"""Verdicts on timelines and sweeps, which hold a pass's needs in other columns than layers do."""

import pandas as pd

from nbsize.analysis.verdict import CPU_MARGIN, Verdict
from nbsize.records import notes
from nbsize.records.trace import PassName
from nbsize.report.headline import may_leak
from nbsize.report.hierarchy import optional_cells


def timeline_needs(frame: pd.DataFrame) -> int | None:
    """What a budget must hold, if the timeline is whole and has the overhead."""
    if _why_needs_are_unknown(frame):
        return None
    return int(frame["live_bytes"].max() + frame["overhead_bytes"].max())


def describe_timeline(frame: pd.DataFrame, budget: int, subject: str) -> str:
    needed = timeline_needs(frame)
    if needed is None:
        why, live = _why_needs_are_unknown(frame), int(frame["live_bytes"].max())
        if live > budget:
            return f"{Verdict(budget, live).describe(subject)} It may need more. {why}"
        return Verdict(budget, None, why_unknown=why).describe(subject)
    growth = max(filter(None, optional_cells(frame, "growth_bytes")), default=0)
    return Verdict(budget, needed, int(growth)).describe(subject)


def sweep_verdicts(frame: pd.DataFrame, name: PassName, budget: int) -> list[Verdict]:
    """One for each row."""
    leaks = may_leak(frame, name)
    columns = (f"{name}_required_bytes", f"{name}_margin_bytes", "growth_bytes")
    verdicts = []
    for required, margin, growth in zip(*(optional_cells(frame, c) for c in columns), strict=True):
        if required is None:
            verdicts.append(Verdict(budget, None))
            continue
        # A sweep without the column does not say whether it is for a CPU.
        needed = int(required + (required * CPU_MARGIN if margin is None else margin))
        verdicts.append(Verdict(budget, needed, int(growth or 0) if leaks else 0))
    return verdicts


def _why_needs_are_unknown(frame: pd.DataFrame) -> str:
    if _is_part_of_a_timeline(frame):
        return "The timeline has only some of its rows."
    if "overhead_bytes" not in frame or frame["overhead_bytes"].isna().all():
        return "The timeline does not say what the device needs beyond its tensors."
    if notes.facts(frame).get("leaks") and "growth_bytes" not in frame:
        return "The step leaks, and the timeline has lost growth_bytes."
    return ""


def _is_part_of_a_timeline(frame: pd.DataFrame) -> bool:
    """Steps count from 0, and a traced pass runs from the phase `start` to `end`."""
    if frame["live_bytes"].isna().any() or frame["step"].max() != len(frame) - 1:
        return True
    if "phase" not in frame:
        return False
    return bool(frame["phase"].eq("start").any() and not frame["phase"].eq("end").any())
