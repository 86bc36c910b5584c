"""The trace: everything that one pass did to memory, in order, as plain records without torch.

A trace is only ever appended to. What is learnt of an allocation afterwards, such as that it became
a gradient, is a further event, and ``analysis/classify.py`` works out what it all amounts to.
An allocation is known by its position among the events.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbsize.records.inventory import Shape

#: Only a job has ``setup``: its loading, converting and saving. That is the phase there too.
PassName = Literal["inference", "train", "setup"]
#: In generation, ``forward`` reads the prompt and ``decode`` makes the tokens after the first.
Phase = Literal["start", "forward", "decode", "loss", "backward", "optimizer", "end", "setup"]
#: What an allocation is known to serve as, beyond being the result of an op.
Use = Literal[
    "weight",  # a parameter or buffer
    "moved",  # a copy of a weight in another memory, which counts only while it is there
    "unregistered",  # held by a layer as a plain attribute, or read from outside the model
    "scratch",  # a kernel's working memory
    "saved",  # read by backward
    "input",  # made up for the loss, in place of a target
    "grad",
    "optimizer",
    "kv_cache",
    "communication",  # gathered weights, and the buffers of collectives
]


class Multiple(float):
    """What an assumption could add, as a multiple of the memory that a pass works in.

    That is its peak less what outlasts a step. It serves where the peak is not known yet.
    """


#: How much an assumption could add to a peak, when there is no telling. The pass never "fits".
UNBOUNDED = math.inf
#: For an assumption that says which job was sized, such as a made-up length. Nothing is missing
#: from that job, so it adds no margin, and each verdict repeats it.
PREMISE = Multiple(0)
#: Takes a sentence for the notes, and the bytes by which it could raise the peak.
Assume = Callable[[str, float], None]
#: A file's path and a line's number.
SourceLine = tuple[str, int]
#: The shape of the tensor that memory was made for, and the name of its dtype.
Form = tuple[Shape | None, str]


def is_premise(could_add: float) -> bool:
    """A plain 0 is equal to ``PREMISE``, but stands for a note that no verdict repeats."""
    return isinstance(could_add, Multiple) and not could_add


class OpRecord(NamedTuple):
    """An op that allocated or wrote. Ops that only make views are left out."""

    #: Such as ``aten::add.Tensor``. Memory that no op made has a plain word, such as ``weights``.
    name: str
    phase: Phase
    layer: str
    #: Whether a layer was being called. In backward, that means it was being recomputed.
    in_layer: bool = False
    #: The innermost line outside torch and nbsize. In backward, that of the op it differentiates.
    source: SourceLine | None = None
    #: As ``torch.utils.flop_counter`` counts them, or None where they are not known.
    flops: int | None = 0

    @property
    def short_name(self) -> str:
        """``add`` for ``aten::add.Tensor``."""
        return self.name.rpartition("::")[2].partition(".")[0]


class Allocation(NamedTuple):
    """New memory. Resizing a storage is an allocation and a free."""

    nbytes: int
    op: OpRecord
    layer: str
    use: Use | None = None
    #: None for memory that was made for no tensor, such as a kernel's scratch.
    form: Form | None = None


class Free(NamedTuple):
    allocation: int


class Held(NamedTuple):
    """An allocation was found in a place that tells its use, such as a parameter's ``grad``."""

    allocation: int
    use: Use
    #: The layer that it belongs to from now on, if not the one that allocated it.
    layer: str | None = None


class GradientSum(NamedTuple):
    """Autograd added a second gradient to ``first``, and the tracer allocated ``total`` for it."""

    first: int
    total: int


class Mark(NamedTuple):
    """A moment in a round.

    A round goes ``measuring``, then ``step`` at the start of each step, then ``round_end``. What
    the last step returned is then dropped, and ``settled`` shows what outlives the round.
    """

    moment: Literal["measuring", "step", "backward_start", "backward_end", "round_end", "settled"]


class Emptied(NamedTuple):
    """After the last round a layer drops what it holds, which the frees that follow show."""

    layer: str


class LayerCall(NamedTuple):
    layer: str
    #: The layers whose outputs it read.
    inputs: tuple[str, ...]
    output_shapes: tuple[Shape, ...]
    #: Both are 0 for a container, whose outputs are those of the layers in it.
    output_elements: int
    output_bytes: int


Event = OpRecord | Allocation | Free | Held | GradientSum | Mark | Emptied | LayerCall


@dataclass(frozen=True)
class Trace:
    events: list[Event] = field(default_factory=list)
    #: Layers whose calls cannot be seen, such as those inside a TorchScript module.
    hidden_layers: set[str] = field(default_factory=set)
    #: The allocations in the host memory of a GPU. The rest are in the memory that is being sized.
    on_host: set[int] = field(default_factory=set)
    #: Those of ``on_host`` that are really on another of the process's GPUs.
    on_other_cards: set[int] = field(default_factory=set)
    #: By allocation, the CUDA stream that made it, where that is not the default one, 0.
    streams: dict[int, int] = field(default_factory=dict)
    #: The events that only served to skip ahead in a long run, and are no part of it.
    skipped: set[int] = field(default_factory=set)
    #: What was made up or left out, with the bytes by which each could raise the peak.
    assumptions: dict[str, float] = field(default_factory=dict)

    def append(self, event: Event) -> int:
        """Returns the event's position."""
        self.events.append(event)
        return len(self.events) - 1

    def assume(self, assumption: str, could_add: float = 0) -> None:
        self.assumptions.setdefault(assumption, could_add)

    def calls(self) -> list[LayerCall]:
        """Those of the last round. Only the inputs are there unless the rest were asked for."""
        found = []
        for event in reversed(self.events):
            if type(event) is LayerCall:
                found.append(event)
            elif type(event) is Mark and event.moment == "measuring":
                break
        return found[::-1]

    def rounds(self) -> int:
        return [event.moment for event in self.events if type(event) is Mark].count("round_end")

    def op_names(self) -> list[str]:
        """Of torch's ops and other libraries', each once and sorted."""
        names = {event.name for event in self.events if type(event) is OpRecord}
        return sorted(name for name in names if "::" in name)
