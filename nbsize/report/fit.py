"""Verdicts on frames: for a budget, for a card, or by default for a frame's own card."""

import dataclasses
from typing import Any

import pandas as pd

from nbsize.analysis.verdict import PASS_LABELS, Need, Verdict, host_doubt, judge
from nbsize.hardware import nccl
from nbsize.hardware.card_names import parse_budget
from nbsize.hardware.device import Hardware
from nbsize.records import notes, schema
from nbsize.records.errors import unknown_choice
from nbsize.records.trace import PassName
from nbsize.report import frames, needs, peak

Memory = float | str | None

_PASS_OF_MODE: dict[str, PassName] = {"train": "train", "eval": "inference"}
#: An allowance for the scratch memory of kernels, which differs from one card to another.
_ON_ANOTHER_CARD = 0.05


def verdicts(
    frame: pd.DataFrame, memory: Memory, cuda_context: Memory = None
) -> dict[PassName, Verdict]:
    """Of a layer frame. Only that kind has what it takes to judge it on another card."""
    budget = None if memory is None else parse_budget(memory)
    found = needs.of_layers(frame, cuda_context)
    if isinstance(budget, Hardware):
        for name, need in found.items():
            if need.required is not None and _has_alike_kernels(need.card, budget):
                found[name] = _moved(frame, name, need, budget, cuda_context)
    return {name: _verdict(need, budget) for name, need in found.items()}


def table(frame: pd.DataFrame, memory: Memory, cuda_context: Memory = None) -> pd.DataFrame:
    """``schema.VERDICT_COLUMNS``, for a layer, sweep, compare or timeline frame."""
    kind = frames.kind_of(frame)
    if kind == "layer":
        found = verdicts(frame, memory, cuda_context)
        return _table(list(found.items()), pd.Index(list(found), name="pass"))
    if cuda_context is not None:
        raise TypeError(f"cuda_context applies to a layer frame, not to a {kind} frame.")
    budget = None if memory is None else parse_budget(memory)
    if kind == "timeline":
        frames.require(frame, ["step", "live_bytes"], "verdict()")
        name = timeline_pass(frame)
        only = _verdict(needs.of_timeline(frame), budget)
        return _table([(name, only)], pd.Index([name], name="pass"))
    read = needs.of_comparison if kind == "compare" else needs.of_sweep
    keys, rows = [], []
    for key, of_one_job in read(frame):
        keys += [(key, name) for name in of_one_job]
        rows += [(name, _verdict(need, budget)) for name, need in of_one_job.items()]
    level = "model" if kind == "compare" else "row"
    return _table(rows, pd.MultiIndex.from_tuples(keys, names=[level, "pass"]))


def decide(frame: pd.DataFrame, memory: Memory, mode: str | None) -> tuple[Verdict, str]:
    """The verdict on the pass that was asked about, and its reason. Raises unless it is known."""
    frames.require(frame, peak.required_columns(frame), "A verdict")
    name, found = asked_pass(frame, mode), verdicts(frame, memory)
    reason = found[name].reason(PASS_LABELS[name])
    if found[name].outcome == "unknown":
        is_other_known = mode is None and found["inference"].outcome != "unknown"
        raise ValueError(reason + (' For inference, pass mode="eval".' if is_other_known else ""))
    return found[name], reason


def asked_pass(frame: pd.DataFrame, mode: str | None = None) -> PassName:
    """Training, unless the frame was only asked about inference."""
    if mode is not None:
        if mode not in _PASS_OF_MODE:
            raise unknown_choice("mode", mode, _PASS_OF_MODE)
        return _PASS_OF_MODE[mode]
    if frames.are_known(frame, ["main_pass"]):
        named = frame["main_pass"].dropna().str.strip()
        return "train" if named.eq("train").any() else "inference"
    facts = notes.facts(frame)
    return "inference" if facts.get("mode") == "eval" or facts.get("generate") else "train"


def timeline_pass(frame: pd.DataFrame) -> PassName:
    if "phase" not in frame:
        return asked_pass(frame)
    return "train" if frame["phase"].isin(["backward"]).any() else "inference"


def _verdict(need: Need, budget: int | Hardware | None) -> Verdict:
    if isinstance(budget, int):
        return judge(need, budget)
    card = budget or need.card
    if card is None or card.memory_bytes is None:
        if need.required is None:
            return judge(need, 0)
        raise TypeError('Pass a budget, such as "24GiB", or a GPU, such as "T4".')
    if need.required is not None and need.card != card:
        why = (
            f"The frame was sized for a device that runs other kernels than the {card.name}. Size "
            f'the model again with device="{card.name}".'
        )
        need = Need(None, None, why_unknown=why)
    return judge(need, card.memory_bytes)


def _has_alike_kernels(traced: Hardware | None, card: Hardware) -> bool:
    if traced is None or traced == card:
        return False
    both_are_recent = traced.is_ampere_or_later and card.is_ampere_or_later
    return both_are_recent or traced.capability == card.capability


def _moved(
    frame: pd.DataFrame, name: PassName, need: Need, card: Hardware, cuda_context: Memory
) -> Need:
    """Cards that choose the same kernels differ mainly in their context, workspaces and NCCL."""
    context = card.context_bytes if cuda_context is None else cuda_context
    required = int(peak.peak(frame, context)["required_bytes"][name])
    # One thread multiplies matrices in inference, and two in training.
    workspaces = card.cublas_workspace_bytes * (2 if name == "train" else 1)
    required += max(workspaces - int(frame[f"{name}_workspace_bytes"].sum()), 0)
    if "nccl_bytes" in frame:
        required += nccl.more_on(card, need.card, int(frame["nccl_bytes"].sum()))
    on_host = host_doubt(int(frame.get("host_peak_bytes", pd.Series()).sum()), card)
    margin = None
    if need.margin is not None and not on_host:
        margin = need.margin + int(required * _ON_ANOTHER_CARD)
    doubt = (
        f"The margin includes another {_ON_ANOTHER_CARD:.0%}, since the frame was sized for a "
        f'different GPU. To avoid that, size the model with device="{card.name}".'
    )
    doubts = " ".join(filter(None, [need.doubts, on_host or doubt]))
    return dataclasses.replace(need, required=required, margin=margin, doubts=doubts, card=card)


def _table(found: list[tuple[PassName, Verdict]], index: pd.Index) -> pd.DataFrame:
    cells: dict[str, list[Any]] = {
        "outcome": [item.outcome for _, item in found],
        "required_bytes": [item.need.required for _, item in found],
        "margin_bytes": [item.need.margin for _, item in found],
        "spare_bytes": [item.spare_bytes for _, item in found],
        "phase": [item.need.phase for _, item in found],
        "reason": [item.reason(PASS_LABELS[name]) for name, item in found],
    }
    return schema.build_frame(cells, schema.VERDICT_COLUMNS).set_axis(index)
