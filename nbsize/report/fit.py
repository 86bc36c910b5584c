"""Verdicts on a layer frame, from its columns and notes."""

import warnings

import pandas as pd

from nbsize.analysis.verdict import CPU_MARGIN, Verdict
from nbsize.hardware import nccl
from nbsize.hardware.card_names import parse_budget
from nbsize.hardware.cards import DEVICES
from nbsize.hardware.device import Hardware
from nbsize.records import notes
from nbsize.records.errors import AssumptionWarning, unknown_choice
from nbsize.records.trace import PassName
from nbsize.report import frames, headline, peak
from nbsize.report.wholeness import PART_OF_A_MODEL, can_tell_wholeness, is_part_of_a_model

PASS_LABELS: dict[PassName, str] = {"train": "Training", "inference": "Inference"}
_PASS_OF_MODE: dict[str, PassName] = {"train": "train", "eval": "inference"}
#: The topics of the reasons that explain why a pass has no figure.
_OTHER_TOPIC: dict[PassName, str] = {"train": "inference", "inference": "training"}


def needs(frame: pd.DataFrame, cuda_context: int | str | None = None) -> dict[PassName, int | None]:
    """What a budget must hold for each pass: ``required_bytes``, plus a CPU's margin."""
    if not peak.has_columns(frame):
        return dict.fromkeys(PASS_LABELS)
    required = peak.peak(frame, cuda_context)["required_bytes"]
    return {
        name: None if pd.isna(required[name]) else _with_margin(frame, name, int(required[name]))
        for name in PASS_LABELS
    }


def verdict(
    frame: pd.DataFrame, name: PassName, budget: int, cuda_context: int | str | None = None
) -> Verdict:
    needed = needs(frame, cuda_context)[name]
    if needed is None:
        return Verdict(budget, None, why_unknown=why_unknown(frame, name))
    return Verdict(budget, needed, headline.growth(frame, name))


def why_unknown(frame: pd.DataFrame, name: PassName) -> str:
    if is_part_of_a_model(frame):
        return PART_OF_A_MODEL
    if missing := [column for column in peak.required_columns(frame) if column not in frame]:
        return f"The frame lacks {', '.join(map(repr, missing))}."
    reasons = [text for topic, text in notes.reasons(frame).items() if topic != _OTHER_TOPIC[name]]
    return " ".join(dict.fromkeys(reasons)) or f"The frame has no figures for {_noun(name)}."


def asked_pass(frame: pd.DataFrame, mode: str | None = None) -> PassName:
    """Training, unless the frame was only asked about inference."""
    if mode is not None:
        if mode not in _PASS_OF_MODE:
            raise unknown_choice("mode", mode, _PASS_OF_MODE)
        return _PASS_OF_MODE[mode]
    facts = notes.facts(frame)
    return "inference" if facts.get("mode") == "eval" or facts.get("generate") else "train"


def decide(frame: pd.DataFrame, memory: int | str | None, mode: str | None) -> tuple[Verdict, str]:
    """The verdict for ``fits`` and ``assert_fits``, and its words. Raises unless it is known."""
    frames.require(frame, peak.required_columns(frame), "A verdict")
    name = asked_pass(frame, mode)
    budget, card = _budget(frame, memory)
    doubts = []
    if card is None:
        found = verdict(frame, name, budget)
    else:
        found = _on_another_card(frame, name, card)
        doubts.append(
            f'The frame was not traced for the {card.name}. Pass device="{card.name}" for its '
            "own kernels."
        )
    words = found.describe(PASS_LABELS[name])
    if found.needed is None:
        is_other_known = mode is None and needs(frame)["inference"] is not None
        raise ValueError(words + (' For inference, pass mode="eval".' if is_other_known else ""))
    if found.fits:
        is_close = budget - found.needed < notes.NOTABLE_CHANGE * found.needed
        doubts = [*doubts, *allocator_doubts(frame, name, budget)] if is_close else []
        if doubts := doubts + _assumptions_that_matter(frame, budget, found.needed):
            warnings.warn(" ".join(doubts), AssumptionWarning, stacklevel=3)
    return found, words


def _noun(name: PassName) -> str:
    return PASS_LABELS[name].lower()


def _with_margin(frame: pd.DataFrame, name: PassName, required: int) -> int:
    if peak.is_for_cuda(frame):
        return required
    column = f"{name}_margin_bytes"
    # A frame without the column does not say whether its scratch memory was estimated.
    return required + int(frame[column].sum() if column in frame else required * CPU_MARGIN)


def _budget(frame: pd.DataFrame, memory: int | str | None) -> tuple[int, Hardware | None]:
    """The bytes, and the card if ``memory`` names another than the frame's own."""
    if memory is None:
        if (own := headline.card_memory(frame)) is None:
            raise TypeError('Pass a budget, such as "24GiB", or a card, such as "T4".')
        return own, None
    budget = parse_budget(memory)
    if isinstance(budget, int):
        return budget, None
    assert budget.memory_bytes is not None
    return budget.memory_bytes, None if budget == headline.traced_for(frame) else budget


def _on_another_card(frame: pd.DataFrame, name: PassName, card: Hardware) -> Verdict:
    """Cards that choose the same kernels differ only in their context, workspaces and NCCL."""
    traced = headline.traced_for(frame) or DEVICES["cuda"]
    is_alike = traced.capability == card.capability or (
        traced.is_ampere_or_later and card.is_ampere_or_later
    )
    if not peak.is_for_cuda(frame) or not is_alike:
        raise ValueError(
            f"The frame was traced for other kernels than those of the {card.name}. Trace it "
            f'again with device="{card.name}".'
        )
    assert card.memory_bytes is not None
    # One thread multiplies matrices in inference, and two in training.
    workspaces = card.cublas_workspace_bytes * (2 if name == "train" else 1)
    more = max(workspaces - int(frame[f"{name}_workspace_bytes"].sum()), 0)
    if "nccl_bytes" in frame:
        more += nccl.more_on(card, headline.traced_for(frame), int(frame["nccl_bytes"].sum()))
    return verdict(frame, name, card.memory_bytes, card.context_bytes + more)


def allocator_doubts(frame: pd.DataFrame, name: PassName, budget: int) -> list[str]:
    if not headline.hangs_on_the_allocator(frame, budget, name):
        return []
    return [
        f"{PASS_LABELS[name]} fits only if the allocator gives memory back in time, which a frame "
        "cannot replay. nbsize.advise and the command's --memory do."
    ]


def _assumptions_that_matter(frame: pd.DataFrame, budget: int, needed: int) -> list[str]:
    enough_to_matter = max(notes.NOTABLE_CHANGE * needed, budget - needed)
    doubts = [text for text, nbytes in notes.doubts(frame).items() if nbytes > enough_to_matter]
    if not can_tell_wholeness(frame):
        doubts.append(
            "Without the column 'rows_inside', a frame may have lost rows unnoticed. If you have "
            "filtered it, size the model again."
        )
    facts = notes.facts(frame)
    if facts.get("batch_assumed"):
        doubts.append(f"The batch of {facts['batch_size']} was made up. Pass your own batch size.")
    if budget >= notes.SMALLEST_GPU and notes.CPU_BY_DEFAULT in notes.assumptions(frame):
        doubts.append(notes.CPU_BY_DEFAULT)
    return doubts
