"""The words for each pass's verdict. The browser only shows them."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from nbsize.analysis.verdict import PASS_LABELS, Outcome, Verdict
from nbsize.hardware.card_names import parse_amount
from nbsize.records import notes
from nbsize.records.trace import PassName
from nbsize.records.units import format_bytes
from nbsize.report import fit, headline
from nbsize.report.wholeness import is_part_of_a_model
from nbsize.widget.header import Peak


@dataclass(frozen=True)
class WordedVerdict:
    name: PassName
    outcome: Outcome
    #: The bytes to draw after the bar, and the budget to draw across it.
    margin: int
    budget: int
    #: Whether a step that took less memory would fit.
    has_remedy: bool
    #: A few words beside the bar, and the same as a sentence.
    text: str
    sentence: str
    #: What must be read with it, unless the frame's notes say that already.
    caveat: str


def given_bytes(memory: Any) -> int | None:
    return None if memory is None or memory == "" else parse_amount(memory)


def budget_bytes(frame: pd.DataFrame, memory: Any) -> int | None:
    """``memory``, or else that of the frame's card."""
    given = given_bytes(memory)
    return headline.card_memory(frame) if given is None else given


def worded_verdicts(
    frame: pd.DataFrame, peaks: list[Peak], budget: int | None
) -> list[WordedVerdict]:
    """One for each of ``peaks``, if there is a budget."""
    if budget is None or not peaks:
        return []
    found = fit.verdicts(frame, f"{budget}B")
    return [_worded(frame, peak.name, found[peak.name]) for peak in peaks]


def few_words(outcome: str, room: int | None, spare: int | None) -> str:
    """``room`` is what the budget leaves before the margin, and ``spare`` after it."""
    if outcome == "fits" and spare is not None:
        return f"Fits, {format_bytes(spare)} spare{'' if spare == room else ' after margin'}"
    if outcome == "does not fit" and room is not None:
        return f"Does not fit, {format_bytes(-room)} over"
    if outcome == "may fit" and spare is not None:
        return f"May fit, {format_bytes(-spare)} short of the margin"
    return "Cannot tell" if outcome == "unknown" else outcome.capitalize()


def _worded(frame: pd.DataFrame, name: PassName, verdict: Verdict) -> WordedVerdict:
    text = few_words(verdict.outcome, verdict.room_bytes, verdict.spare_bytes)
    if verdict.steps_until_full is not None:
        text += f", out of memory in {verdict.steps_until_full:,} steps"
    explained_by_notes = {
        "unknown": bool(notes.reasons(frame)) and not is_part_of_a_model(frame),
        "leaks": bool(notes.assumptions(frame)),
    }
    is_narrow = verdict.outcome == "may fit" and verdict.need.margin is not None
    return WordedVerdict(
        name,
        verdict.outcome,
        verdict.need.margin or 0,
        verdict.budget,
        is_narrow or verdict.outcome == "does not fit",
        text,
        verdict.headline(PASS_LABELS[name]),
        "" if explained_by_notes.get(verdict.outcome) else verdict.caveat,
    )
