"""A change that saves memory, such as checkpointing, and a combination of several changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nbsize.advice.trace_arrays import Remainder
from nbsize.advice.usage import Usage
from nbsize.advice.wording import EFFECTS

#: The kinds of change, in the order in which a script applies them.
KINDS = (
    *("allocator", "quantize", "kernels", "checkpointing", "loss", "lora", "precision", "gpus"),
    *("offload", "vae", "compile", "optimizer", "length", "tokens", "batch"),
)


@dataclass(frozen=True)
class Edit:
    """What to do to apply a change at one level: in words, as options of nbsize, and as code."""

    #: A clause, without a capital or a full stop.
    words: str
    options: dict[str, Any]
    #: Code that depends on the other changes is a function of all their options.
    code: str | Callable[[Mapping[str, Any]], str]
    #: The names of the blocks that it checkpoints.
    recomputed: Sequence[str] = ()
    #: The number of GPUs that it shards the model over, or 0.
    shards: int = 0
    #: The share of the sequence's length that it keeps.
    length_share: float = 1
    fuses_optimizer: bool = False
    #: What it is sure to leave of the job's memory. With that, the search may skip its trace.
    remainder: Remainder | None = None


@dataclass(frozen=True, eq=False)
class Change:
    """One technique. It may have several levels, such as how many blocks are checkpointed."""

    kind: str
    effect: Literal["none", "numerics", "training"]
    #: With several levels, a function of the level and the options that earlier kinds have set.
    edit: Edit | Callable[[int, Mapping[str, Any]], Edit]
    #: Whether it could lower this peak. If not, the search saves itself a trace.
    could_help: Callable[[Usage], bool] = lambda usage: True
    #: Level 1 saves the most memory, and level ``levels + 1`` means not making the change.
    levels: int = 1
    #: Set if the change lowers ``Usage.fixed_bytes``. Given the unchanged job, it returns a bound
    #: that those cannot fall below, even together with all cheaper changes.
    least_fixed_bytes: Callable[[Usage], float] | None = None
    #: A change that must be made too, as QLoRA's quantization needs LoRA.
    needs: "Change | None" = None
    #: Whether each trace with it takes so long that the search cannot build on it.
    is_slow: bool = False
    #: Whether it is tried only if no other change without effect has made the job fit.
    is_last_resort: bool = False

    @property
    def lowers_fixed_bytes(self) -> bool:
        return self.least_fixed_bytes is not None


#: Changes with their levels. It has at most one change of each kind.
Combination = Mapping[Change, int]


def no_bound(baseline: Usage) -> float:
    """The ``least_fixed_bytes`` of a change whose saving only a trace can tell."""
    return 0


def edits_of(changes: Combination) -> list[Edit]:
    edits: list[Edit] = []
    for change in sorted(changes, key=lambda change: KINDS.index(change.kind)):
        edit = change.edit
        edits.append(edit(changes[change], _merged(edits)) if callable(edit) else edit)
    return edits


def options_of(changes: Combination) -> dict[str, Any]:
    return _merged(edits_of(changes))


def code_of(changes: Combination) -> str:
    options, pieces = options_of(changes), (edit.code for edit in edits_of(changes))
    return "\n\n".join(code(options) if callable(code) else code for code in pieces)


def effect_of(changes: Combination) -> str:
    return max((change.effect for change in changes), key=EFFECTS.index, default="none")


def kinds_of(changes: Combination) -> set[str]:
    return {change.kind for change in changes}


def adding(changes: Combination, change: Change, level: int = 1) -> Combination:
    """The new change replaces any other of its kind."""
    kept = {other: value for other, value in changes.items() if other.kind != change.kind}
    return {**kept, **({change.needs: 1} if change.needs else {}), change: level}


def without(changes: Combination, change: Change) -> Combination:
    return {other: level for other, level in changes.items() if other is not change}


def _merged(edits: list[Edit]) -> dict[str, Any]:
    return {name: value for edit in edits for name, value in edit.options.items()}
