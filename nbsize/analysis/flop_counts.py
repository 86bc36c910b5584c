"""Adds up the FLOPs of a trace's ops, for one step."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile

from nbsize.records.trace import OpRecord

_FORWARD_PHASES = ("forward", "decode")
_SKIPPED = "nbsize traced only the prompt and the last token, so the total FLOPs are unknown."


@dataclass(frozen=True)
class StepFlops:
    """The matrix products of the last optimizer step that was traced, and their FLOPs.

    A user's loop may accumulate gradients over several batches before the optimizer steps. The
    FLOPs are divided by that number of ``steps``, so a figure is always for one batch.
    """

    #: The ops whose FLOPs are above 0, or unknown.
    products: list[OpRecord] = field(default_factory=list)
    steps: int = 1
    #: False if a stretch of the run was skipped.
    is_whole: bool = True

    @classmethod
    def of(cls, ops: list[OpRecord], moments: list[str], is_whole: bool) -> "StepFlops":
        """``ops`` are those of the last round, and ``moments`` those of all the trace's marks."""
        last = list(takewhile(lambda moment: moment != "measuring", reversed(moments)))
        products = [op for op in ops if op.flops != 0] if "round_end" in last else []
        return cls(products, max(last.count("step"), 1), is_whole)

    def total(self) -> int | None:
        counts = [op.flops for op in self.products if op.flops is not None]
        if not self.is_whole or len(counts) < len(self.products):
            return None
        return round(sum(counts) / self.steps)

    def by_layer(self, layers: list[str], *, forward_only: bool) -> dict[str, float]:
        """It leaves out the layers whose figure is unknown."""
        if not self.is_whole:
            return {}
        ops = [op for op in self.products if not forward_only or op.phase in _FORWARD_PHASES]
        unknown = {op.layer for op in ops if op.flops is None}
        counts: Counter[str] = Counter()
        for op in ops:
            counts[op.layer] += op.flops or 0
        return {layer: counts[layer] / self.steps for layer in layers if layer not in unknown}


def why_uncounted(passes: list[StepFlops]) -> dict[str, str]:
    """The reason for the FLOPs that are ``<NA>``, under its topic, if any are."""
    if not all(item.is_whole for item in passes):
        return {"flops": _SKIPPED}
    ops = (op for item in passes for op in item.products if op.flops is None)
    if names := sorted({op.name.partition(".")[0].removeprefix("aten::") for op in ops}):
        return {
            "flops": f"nbsize has no formula for the FLOPs of {', '.join(names)} on these tensors. "
            "You can add one with torch.utils.flop_counter.register_flop_formula."
        }
    return {}
