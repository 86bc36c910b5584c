"""The words for each pass's verdict. ``report/fit.py`` decides, and the browser only shows them."""

from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from nbsize.analysis.verdict import Verdict
from nbsize.hardware.card_names import parse_amount
from nbsize.records import notes
from nbsize.records.trace import PassName
from nbsize.records.units import format_bytes
from nbsize.report import fit, headline
from nbsize.report.wholeness import is_part_of_a_model
from nbsize.widget.header import Peak

_NO_REPLAY = (
    "{} is close enough to the budget to depend on the allocator giving memory back in time, "
    "which a frame cannot replay. nbsize.show(model, memory=...) does."
)


@dataclass(frozen=True)
class WordedVerdict:
    name: PassName
    #: "over" is for what less memory would cure, which a leak is not.
    outcome: Literal["fits", "over", "leaks", "unsure"]
    #: A few words beside the bar, and the same as a sentence.
    text: str
    sentence: str
    #: What must be read with it, unless the frame's notes say that already.
    caveat: str = ""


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
    if budget is None:
        return []
    return [_worded(frame, peak.name, fit.verdict(frame, peak.name, budget)) for peak in peaks]


def _worded(frame: pd.DataFrame, name: PassName, verdict: Verdict) -> WordedVerdict:
    sentence = verdict.describe(fit.PASS_LABELS[name])
    if verdict.spare_bytes is None:
        is_noted = notes.reasons(frame) and not is_part_of_a_model(frame)
        caveat = "" if is_noted else verdict.why_unknown
        return WordedVerdict(name, "unsure", "Cannot tell", sentence, caveat)
    difference = format_bytes(abs(verdict.spare_bytes))
    if verdict.steps_until_full is not None:
        text = f"Leaks, full in {verdict.steps_until_full:,} steps"
        return WordedVerdict(name, "leaks", text, sentence)
    if not verdict.fits:
        return WordedVerdict(name, "over", f"Does not fit, {difference} over", sentence)
    if headline.hangs_on_the_allocator(frame, verdict.budget, name):
        caveat = _NO_REPLAY.format(fit.PASS_LABELS[name])
        return WordedVerdict(name, "unsure", f"May fit, {difference} spare", sentence, caveat)
    return WordedVerdict(name, "fits", f"Fits, {difference} spare", sentence)
